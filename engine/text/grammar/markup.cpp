#include "engine/text/grammar/markup.h"

#include "core/ascii.h"
#include "engine/text/grammar/token_index.h"

namespace moraine::grammar {
namespace {

std::u32string as_chars(std::string_view bytes) {
  std::u32string chars;
  for (const char byte : bytes) chars += static_cast<unsigned char>(byte);
  return chars;
}

CharAutomaton bytes_free_of(std::span<const std::string_view> markers) {
  std::vector<std::u32string> banned = {as_chars({&kOpenerMark, 1})};
  for (const std::string_view text : markers) {
    if (!text.empty()) banned.push_back(as_chars(ascii::trim(text)));
  }
  return free_of(banned, as_chars({&kControlMark, 1}));
}

}  // namespace

Expr gap(Grammar& grammar) {
  return grammar.repeat(grammar.either({grammar.literal(" "), grammar.literal("\n")}), 0, 4);
}

Expr marker(Grammar& grammar, std::string_view text) {
  const size_t first = std::min(text.find_first_not_of('\n'), text.size());
  const std::string_view core = text.substr(first, text.find_last_not_of('\n') + 1 - first);
  const Expr control = grammar.optional(grammar.range(kControlMark, kControlMark));
  Expr rest = text.ends_with('\n') && !core.empty() ? gap(grammar) : kEmpty;
  for (size_t i = core.size(); i-- > 0;) rest = grammar.sequence({control, grammar.literal(core.substr(i, 1)), rest});
  return grammar.sequence({first > 0 ? gap(grammar) : kEmpty, rest});
}

Expr free_text(Speller& speller, std::span<const std::string_view> markers) {
  const CharAutomaton free = bytes_free_of(markers);
  return speller.strings(std::array{&free}, 0, kUnbounded, Spelling::kBytes);
}

Expr free_answer(Speller& speller, std::span<const std::string_view> markers, std::span<const std::string> starts) {
  const std::u32string unseen = U" \t\r\n" + as_chars({&kControlMark, 1});
  std::vector<std::u32string> words;
  for (const std::string& start : starts) {
    std::erase_if(words.emplace_back(as_chars(start)), [&](char32_t code) { return unseen.find(code) != unseen.npos; });
  }
  const CharAutomaton free = bytes_free_of(markers);
  const CharAutomaton begun = starting_otherwise(words, unseen, speller.grammar().budget());
  return speller.strings(std::array{&free, &begun}, 0, kUnbounded, Spelling::kBytes);
}

}  // namespace moraine::grammar
