#pragma once

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "core/error.h"
#include "tests/text/replies.h"
#include "tests/text/vocabularies.h"
#include "text/grammar/constraint.h"
#include "text/reply/syntax_table.h"
#include "text/token_filter.h"

// A vocabulary, tools and stand-ins for a model, with which constraints are tested.
namespace moraine::test::constraint_test {

using Json = nlohmann::ordered_json;
using Calls = ReplyDemands::Calls;
using Texts = std::vector<std::string>;

// Every byte, tokens that span JSON's punctuation or split a character, and markers as real vocabularies have them.
inline const Tokenizer& tokenizer() {
  static const Tokenizer loaded = [] {
    TestVocabulary vocabulary = TestVocabulary::byte_level();
    vocabulary.tokens[vocabulary.id("<s>")] = "<bos>";  // <s> is a tag in MiniMax M3's sample.
    for (const char* piece : {"{\"",
                              "\":",
                              "\": \"",
                              "\", \"",
                              "\"}",
                              "\"]}",
                              "},",
                              "}}",
                              "[]",
                              "\n    ",
                              "ab",
                              "true",
                              "null",
                              "10",
                              "007",
                              ".5",
                              "\\n",
                              "\\u",
                              "é",
                              "\xF0\x9F",
                              "\x98\x80",
                              "\xA9\"",
                              "<th",
                              "</",
                              ">\n",
                              ">x",
                              "</think>",
                              "<tool_call>",
                              "</tool_call>",
                              "</arg_value>",
                              "\n</parameter>\n",
                              "</parameter>",
                              "</｜DSML｜parameter>"}) {
      vocabulary.add(piece, kUserDefined);
    }
    for (const char* piece : {"<|channel|>",
                              "<|message|>",
                              "<|end|>",
                              "<|start|>",
                              "<|return|>",
                              "｜DSML｜",
                              "<｜tool▁calls▁begin｜>",
                              "<｜tool▁sep｜>",
                              "<|tool_call_end|>",
                              "[TOOL_CALLS]",
                              "[CALL_ID]",
                              "[THINK]",
                              "[/THINK]",
                              "<|tool_call|>",
                              "<|python_tag|>",
                              "]<]minimax[>[",
                              "<|tool_call>",
                              "<|\"|>",
                              "<|open|>",
                              "<|close|>",
                              "<|sep|>",
                              "<|message_model|>",
                              "<|content_invoke_tool_json|>",
                              "<|end_message|>"}) {
      vocabulary.add(piece, kControl);
    }
    return vocabulary.load();
  }();
  return loaded;
}

using Constraint = Constrainer::Constraint;

inline Constraint compile(const ReplySyntax& syntax, const ReplyDemands& demands) {
  static const Constrainer constrainer(tokenizer());
  return constrainer.compile(syntax, demands);
}

inline Constraint compile(std::string_view syntax, const ReplyDemands& demands) {
  return compile(syntax_named(syntax), demands);
}

inline Constraint for_schema(const Json& schema, bool strict = true) {
  return compile("plain", {.schema = &schema, .strict = strict, .start = ReplyStart::kContent});
}

std::string refusal(const auto& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.fault(), Fault::kBadInput);
    return error.what();
  }
  return "not refused";
}

inline std::vector<TokenId> allowed(TokenFilter& filter) {
  const int width = tokenizer().size() + (filter.restricts() ? 70 : 0);  // a model's may be wider than its vocabulary
  std::vector<TokenId> tokens;
  for (TokenId token = 0; token < width; ++token) {
    if (filter.allows(token)) tokens.push_back(token);
  }
  return tokens;
}

inline std::vector<TokenId> encode(std::string_view text) { return tokenizer().encode(text, {.parse_control = true}); }

// Whether a model could say `text` and end there.
inline bool says(const Constraint& constraint, std::string_view text) {
  const std::shared_ptr<TokenFilter> filter = constraint.make_filter();
  std::vector<TokenId> tokens = encode(text);
  tokens.push_back(*tokenizer().eos());
  return std::ranges::all_of(tokens, [&](TokenId token) {
    const bool is_allowed = std::ranges::binary_search(allowed(*filter), token);
    filter->accept(token);
    return is_allowed;
  });
}

// A model that says anything, and in time tends to close what is open. Nothing, if it goes on for too long.
// `closers` are the pieces that close something in its syntax only.
inline std::optional<std::vector<TokenId>> wander(TokenFilter& filter, std::mt19937& random,
                                                  const Texts& closers = {}) {
  std::vector<TokenId> tokens;
  while (tokens.size() < 1500) {
    const std::vector<TokenId> options = allowed(filter);
    if (options.empty()) throw std::logic_error("no token after " + tokenizer().decode(tokens));
    std::vector<double> weights;
    for (const TokenId token : options) {
      const std::string_view piece = tokenizer().piece(token);
      const bool closes = piece == "\"" || piece == "}" || piece == "]" || tokenizer().is_end_of_text(token) ||
                          (piece.size() > 7 && piece.find("</") < 2) || piece == "<|end|>" || piece == "[/THINK]" ||
                          std::ranges::count(closers, piece) > 0;
      weights.push_back(closes ? 2 + static_cast<double>(tokens.size()) / 2 : piece.size() > 1 ? 3 : 1);
    }
    tokens.push_back(options[std::discrete_distribution<size_t>(weights.begin(), weights.end())(random)]);
    if (tokenizer().is_end_of_text(tokens.back())) return tokens;
    filter.accept(tokens.back());
  }
  return std::nullopt;
}

inline Json tool(const std::string& name, const Json& parameters, bool strict = true) {
  return {{"type", "function"}, {"function", {{"name", name}, {"parameters", parameters}, {"strict", strict}}}};
}

inline const Json& tools() {
  static const Json list = {tool("f", Json::parse(R"({"type": "object", "required": ["s", "n"], "properties": {
      "s": {"type": "string", "maxLength": 9}, "n": {"type": "integer", "minimum": 1, "maximum": 50},
      "mode": {"enum": ["fast", "10", 3, null]}, "mixed": {"type": ["string", "integer", "array"], "minimum": 5, "maxItems": 0},
      "on": {"type": "boolean"}, "tree": {"$ref": "#/$defs/Tree"}},
      "$defs": {"Tree": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 2}}})")),
                            tool("fg", Json::parse(R"({"additionalProperties": {"type": "number"}})")),
                            tool("g", Json::parse(R"({"properties": {}, "additionalProperties": false})"))};
  return list;
}

}  // namespace moraine::test::constraint_test
