// Three bytes of options, then: a JSON Schema, FF, and bytes that choose among the tokens that its grammar allows.
#include <algorithm>

#include "engine/generation.h"
#include "fuzz/fuzzer.h"
#include "io/json.h"
#include "tests/text/replies.h"
#include "tests/text/schemas.h"
#include "tests/text/vocabularies.h"
#include "text/grammar/constraint.h"
#include "text/reply/syntax_table.h"

namespace moraine::fuzz {
namespace {

constexpr size_t kLongestReply = 160;

// Every byte, pieces that span JSON's punctuation or split a character, and the markers that end things.
const Tokenizer& tokenizer() {
  static const Tokenizer loaded = [] {
    test::TestVocabulary vocabulary = test::TestVocabulary::byte_level();
    for (const char* piece :
         {"{\"", "\": ", "\", \"", "\"}", "[]", "true", "null", "10", ".5", "\\u", "é", "\xF0\x9F"}) {
      vocabulary.add(piece, test::kUserDefined);
    }
    for (const ReplySyntax& syntax : reply_syntaxes()) {
      for (const std::string_view marker : {syntax.key_close, syntax.value_close, syntax.call_close}) {
        if (!marker.empty()) vocabulary.add(std::string(marker), test::kUserDefined);
      }
    }
    return vocabulary.load();
  }();
  return loaded;
}

// Once the choices are used up, it takes what is most likely to end the reply. Empty if that does not come.
std::vector<TokenId> generate(TokenFilter& filter, Input choices) {
  const auto ending = [](TokenId token) {
    if (tokenizer().is_end_of_text(token)) return size_t{1000};
    const std::string_view piece = tokenizer().piece(token);
    if (piece.find_first_not_of(" \n\t\r") == std::string_view::npos) return size_t{0};
    return piece == "}" || piece == "]" ? 4
           : piece == "\""              ? 3
           : piece.size() > 7           ? piece.size()
           : piece == ","               ? 2
                                        : 1;
  };
  std::vector<TokenId> tokens, allowed;
  while (tokens.size() < kLongestReply) {
    allowed.clear();
    for (TokenId token = 0; token < tokenizer().size(); ++token) {
      if (filter.allows(token)) allowed.push_back(token);
    }
    require(!allowed.empty());
    const bool is_free = allowed.size() > 1 && !choices.empty();
    tokens.push_back(is_free ? allowed[choices.pick(allowed.size())] : std::ranges::max(allowed, {}, ending));
    if (tokenizer().is_end_of_text(tokens.back())) return tokens;
    filter.accept(tokens.back());
  }
  return {};
}

// The tests' validator lacks some keywords, follows references without end, and reads patterns as PCRE2 does.
bool validator_objects(const Json& value, const Json& schema) {
  const std::string text = schema.dump();
  for (const char* unknown : {"$ref", "nullable", "additionalItems", "\"items\":[", "multipleOf", "\\", "[]", "[^]"}) {
    if (text.find(unknown) != std::string::npos) return false;
  }
  try {
    return !test::fits(value, schema);
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void try_input(Input input) {
  const ReplySyntax& syntax = reply_syntaxes()[input.pick(reply_syntaxes().size())];
  const bool strict = input.flip(), is_tool = input.flip();
  const Json schema = parse_json_object(input.part(), "the schema");
  const Json tools = Json::array({{{"function", {{"name", "f"}, {"parameters", schema}, {"strict", strict}}}}});
  ReplyDemands demands{.schema = &schema, .strict = strict, .may_reason = false};
  if (is_tool)
    demands = {.tools = &tools, .calls = ReplyDemands::Calls::kRequired, .named_tool = "f", .may_reason = false};

  static const Constrainer constrainer(tokenizer());
  const std::vector<TokenId> tokens = generate(*constrainer.compile(syntax, demands).make_filter(), input);
  if (tokens.empty()) return;
  const std::string said = tokenizer().decode(tokens);
  const test::Reply reply = test::parse_tokens(
      tokenizer(), syntax, {.tools = demands.tools, .is_json = !is_tool, .is_constrained = true}, tokens);
  if (reply.repeated_key) return;  // No grammar keeps unlisted keys apart.
  require(!is_tool || (reply.calls.size() == 1 && reply.calls[0].is_complete), said);
  const Json value = Json::parse(is_tool ? reply.calls[0].arguments : reply.content, nullptr, false);
  require(!value.is_discarded(), said);
  require(!strict || !validator_objects(value, schema), said);
}

}  // namespace moraine::fuzz
