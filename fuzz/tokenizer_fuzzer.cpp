// Four bytes of options, then: a line for each change to a small vocabulary, FF, a stop string, FF, text.
#include <algorithm>
#include <set>
#include <utility>

#include "core/ascii.h"
#include "core/utf8.h"
#include "fuzz/fuzzer.h"
#include "tests/text/vocabularies.h"
#include "text/text_stream.h"
#include "text/tokens/pre_tokenizer_table.h"

namespace moraine::fuzz {
namespace {

using test::TestVocabulary;

// Sets one byte of the charsmap, or with nothing to set it to, cuts the charsmap short there.
void damage_charsmap(TestVocabulary& vocabulary, Input line) {
  const auto key = vocabulary.keys.find("precompiled_charsmap");
  if (key == vocabulary.keys.end()) return;
  auto& bytes = std::get<std::vector<int64_t>>(key->second);
  if (bytes.empty()) return;
  const size_t high = line.pick(256), at = (high << 8 | line.pick(256)) % bytes.size();
  if (line.empty()) {
    bytes.resize(at);
  } else {
    bytes[at] = line.pick(256);
  }
}

// The first character says what to do with the others.
void change(TestVocabulary& vocabulary, Input line) {
  constexpr std::array kRoles = {"bos_token_id", "eos_token_id", "unknown_token_id", "eot_token_id", "eom_token_id"};
  constexpr std::array kFlags = {"add_bos_token", "add_eos_token", "add_space_prefix"};
  constexpr std::array kNormalizers = {"remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"};
  const int action = line.pick(256);
  if (action == 'm') {
    const std::string left(line.part(' '));
    vocabulary.merge(left, std::string(line.rest()));
  } else if (action == 'M') {
    vocabulary.merges.emplace_back(line.rest());
  } else if (action == 'r') {
    const char* role = kRoles[line.pick(kRoles.size())];
    vocabulary.keys[role] = int64_t{vocabulary.id(line.rest())};
  } else if (action == 'f') {
    const char* flag = kFlags[line.pick(kFlags.size())];
    vocabulary.keys[flag] = line.flip();
  } else if (action == 'g') {
    if (vocabulary.merges.empty())
      vocabulary.keys.insert_or_assign("model", std::string("gemma4"));  // Only byte-level ones begin with merges.
    vocabulary.merges.emplace_back(line.rest());
  } else if (action == 'W' || action == 'U') {
    vocabulary = action == 'W' ? TestVocabulary::wordpiece() : TestVocabulary::unigram();
  } else if (action == 'n') {
    const char* flag = kNormalizers[line.pick(kNormalizers.size())];
    vocabulary.keys[flag] = line.flip();
  } else if (action == 'c') {
    damage_charsmap(vocabulary, line);
  } else if (action == 'x') {
    const int byte = line.pick(std::min<size_t>(256, vocabulary.tokens.size()));
    vocabulary.tokens[byte] = line.rest();
  } else {
    const int score = line.pick(256);
    vocabulary.add(std::string(line.rest()), static_cast<test::TokenType>(action % 8), score);
  }
}

std::string without_spaces(std::string text) {
  std::erase(text, ' ');
  return text;
}

void check_streaming(const Tokenizer& tokenizer, std::span<const TokenId> tokens, const std::string& stop) {
  TextStream stream(tokenizer, {stop});
  std::string streamed, whole;
  bool met_marker = false;  // a control token that the stop string names
  for (const TokenId token : tokens) {
    const std::string piece = stream.push(token);
    require(piece == to_valid_utf8(piece), piece);
    streamed += piece;
    if (met_marker || tokenizer.is_end_of_text(token)) continue;
    const std::string_view text = tokenizer.piece(token);
    met_marker = tokenizer.is_control(token) && !text.empty() && text == ascii::trim(stop);
    if (!tokenizer.is_control(token)) whole += text;
  }
  streamed += stream.finish();
  whole = to_valid_utf8(whole);
  const size_t end = stop.empty() ? std::string::npos : whole.find(stop);
  require(streamed == whole.substr(0, end), streamed);
  require(stream.stopped().has_value() == (met_marker || end != std::string::npos));
}

// WordPiece and Unigram lose text, so there is no round trip. Of the control tokens, text makes only the unknown one.
void check_lossy(const Tokenizer& tokenizer, const std::string& text) {
  const std::vector<TokenId> tokens = tokenizer.encode(text);
  std::set<TokenId> controls;
  for (const TokenId token : tokens) {
    if (tokenizer.is_control(token)) controls.insert(token);
  }
  require(controls.size() <= 1);
  const TokenPair pair = tokenizer.join_pair(tokens, tokens);
  require(std::ranges::equal(std::span(pair.tokens).subspan(pair.second, tokens.size()), tokens));
}

}  // namespace

void try_input(Input input) {
  const bool byte_level = input.flip();
  const std::string pre_tokenizer(pre_tokenizers()[input.pick(pre_tokenizers().size())].names.front());
  const size_t plain_start = input.pick(256), plain_size = input.pick(256);
  const TestVocabulary base = byte_level ? TestVocabulary::byte_level(pre_tokenizer) : TestVocabulary::sentencepiece();
  TestVocabulary vocabulary = base;
  for (Input lines(input.part()); !lines.empty();) change(vocabulary, Input(lines.part('\n')));
  const std::string stop = to_valid_utf8(input.part());
  const std::string text(input.rest());

  const Tokenizer tokenizer = vocabulary.load();
  const std::vector<TokenId> marked = tokenizer.encode(text, {.add_special = true, .parse_control = true});
  require(std::ranges::all_of(marked, [&](TokenId token) { return token >= 0 && token < tokenizer.size(); }));
  check_streaming(tokenizer, marked, stop);

  if (const auto& model = std::get<std::string>(vocabulary.keys.at("model")); model == "bert" || model == "t5") {
    return check_lossy(tokenizer, text);
  }
  // What follows needs a token for every byte.
  if (vocabulary.tokens.size() < base.tokens.size()) return;
  if (!std::equal(base.tokens.begin(), base.tokens.end(), vocabulary.tokens.begin())) return;
  const ByteRange plain{std::min(plain_start, text.size()), std::min(plain_start + plain_size + 1, text.size())};
  const std::vector<TokenId> guarded = tokenizer.encode(text, {.parse_control = true, .plain = {&plain, 1}});
  const std::vector<TokenId> ordinary = tokenizer.encode(text);
  require(std::ranges::none_of(ordinary, [&](TokenId token) { return tokenizer.is_control(token); }));
  if (byte_level) {
    require(tokenizer.decode(ordinary) == text && tokenizer.decode(guarded) == text);
    size_t at = 0;
    for (const TokenId token : guarded) {
      const size_t start = std::exchange(at, at + tokenizer.piece(token).size());
      require(!tokenizer.is_control(token) || at <= plain.begin || start >= plain.end);
    }
  } else if (text.find("▁") == std::string::npos) {
    // SentencePiece reads that character as a space, and adds a space after a special token.
    require(without_spaces(tokenizer.decode(guarded)) == without_spaces(text));
  }
}

}  // namespace moraine::fuzz
