#include "text/grammar/constraint.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <regex>

#include "core/error.h"
#include "tests/text/replies.h"
#include "tests/text/schemas.h"
#include "tests/text/vocabularies.h"
#include "text/grammar/grammar_filter.h"
#include "text/grammar/schema_grammar.h"
#include "text/reply/syntax_table.h"

namespace moraine::test::constraint_test {
namespace {

using Json = nlohmann::ordered_json;
using Calls = ReplyDemands::Calls;
using Texts = std::vector<std::string>;
using testing::AllOf;
using testing::HasSubstr;

// Every byte, tokens that span JSON's punctuation or split a character, and markers as real vocabularies have them.
const Tokenizer& tokenizer() {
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

Constraint compile(const ReplySyntax& syntax, const ReplyDemands& demands) {
  static const Constrainer constrainer(tokenizer());
  return constrainer.compile(syntax, demands);
}

Constraint compile(std::string_view syntax, const ReplyDemands& demands) {
  return compile(syntax_named(syntax), demands);
}

Constraint for_schema(const Json& schema, bool strict = true) {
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

std::vector<TokenId> allowed(TokenFilter& filter) {
  const int width = tokenizer().size() + (filter.restricts() ? 70 : 0);  // a model's may be wider than its vocabulary
  std::vector<TokenId> tokens;
  for (TokenId token = 0; token < width; ++token) {
    if (filter.allows(token)) tokens.push_back(token);
  }
  return tokens;
}

std::vector<TokenId> encode(std::string_view text) { return tokenizer().encode(text, {.parse_control = true}); }

// Whether a model could say `text` and end there.
bool says(const Constraint& constraint, std::string_view text) {
  const std::shared_ptr<TokenFilter> filter = constraint.make_filter();
  std::vector<TokenId> tokens = encode(text);
  tokens.push_back(*tokenizer().eos());
  return std::ranges::all_of(tokens, [&](TokenId token) {
    const bool is_allowed = std::ranges::binary_search(allowed(*filter), token);
    filter->accept(token);
    return is_allowed;
  });
}

void expect_texts(std::string_view schema, const Texts& good, const Texts& bad) {
  const Constraint constraint = for_schema(Json::parse(schema));
  for (const std::string& text : good) EXPECT_TRUE(says(constraint, text)) << schema << " " << text;
  for (const std::string& text : bad) EXPECT_FALSE(says(constraint, text)) << schema << " " << text;
}

// A model that says anything, and in time tends to close what is open. Nothing, if it goes on for too long.
// `closers` are the pieces that close something in its syntax only.
std::optional<std::vector<TokenId>> wander(TokenFilter& filter, std::mt19937& random, const Texts& closers = {}) {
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

Json tool(const std::string& name, const Json& parameters, bool strict = true) {
  return {{"type", "function"}, {"function", {{"name", name}, {"parameters", parameters}, {"strict", strict}}}};
}

const Json& tools() {
  static const Json list = {tool("f", Json::parse(R"({"type": "object", "required": ["s", "n"], "properties": {
      "s": {"type": "string", "maxLength": 9}, "n": {"type": "integer", "minimum": 1, "maximum": 50},
      "mode": {"enum": ["fast", "10", 3, null]}, "mixed": {"type": ["string", "integer", "array"], "minimum": 5, "maxItems": 0},
      "on": {"type": "boolean"}, "tree": {"$ref": "#/$defs/Tree"}},
      "$defs": {"Tree": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 2}}})")),
                            tool("fg", Json::parse(R"({"additionalProperties": {"type": "number"}})")),
                            tool("g", Json::parse(R"({"properties": {}, "additionalProperties": false})"))};
  return list;
}

TEST(Constraint, NothingDemandedIsNoFilter) {
  const Json loose = Json::array({tool("f", {{"type", "object"}}, false)});
  EXPECT_EQ(compile("qwen3", ReplyDemands{}).make_filter(), nullptr);
  EXPECT_EQ(compile("qwen3", {.tools = &loose, .calls = Calls::kOptional}).make_filter(), nullptr);
}

TEST(Constraint, ALongIntegerMayGoOnWhereNoBoundStopsIt) {
  const std::string digits = repeated("1234567890", 3);
  expect_texts(R"({"type": "integer"})", {digits, "-" + digits}, {repeated("1", 101)});
  expect_texts(R"({"allOf": [{"type": "integer"}, {"minimum": 0}]})", {digits}, {"-" + digits});
  expect_texts(R"({"type": "integer", "maximum": 0})", {"-" + digits}, {digits});
  expect_texts(R"({"allOf": [{"type": "integer", "minimum": 0}, {"maximum": 1e20}]})", {"7"}, {digits});
  expect_texts(R"({"type": "integer", "maximum": 1e20})", {"7"}, {digits});
  expect_texts(R"({"type": "number"})", {"1e100"}, {"1e999"});
}

TEST(Constraint, AnyJson) {
  expect_texts("{}",
               {"null", "-0.5e+10", R"("\u00e9\ud83d\ude00\/é")", "{\n  \"a\": [\n    1,\n    {}\n  ]\n}", "[1, 2]",
                repeated("[", 64) + repeated("]", 64)},
               {"", "01", "1.", "[1,]", "{a:1}", "\"\n\"", R"("\ud83d")", R"("\ude00")", R"("\x")", "\"\xC3\"",
                "\"\xED\xA0\x80\"", "\"\xC0\x80\"", "\"\xFF\"", "\"<|im_start|>\"", "1 2",
                repeated("[", 65) + repeated("]", 65)});
}

TEST(Constraint, WhiteSpaceAndDigitsRunOut) {
  for (const char* start : {"", "{", "{\"a\":", "[1,", "[1", "[]"}) {
    for (const char byte : std::string_view(" \n\t\r0")) {
      const auto filter = for_schema(Json::object()).make_filter();
      for (const TokenId token : encode(start)) filter->accept(token);
      int count = 0;
      for (; count < 200 && std::ranges::binary_search(allowed(*filter), byte); ++count) filter->accept(byte);
      EXPECT_LT(count, byte == '0' ? 100 : 20) << start << int{byte};
    }
  }
}

TEST(Constraint, NumbersKeepTheirBoundsAsAReaderSeesThem) {
  expect_texts(R"({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1})", {"0.5", "0.000001", "0.9999"},
               {"0", "0.0", "-0", "1", "1.0", "0.99999999999999999", "5e1"});
  expect_texts(R"({"type": "number", "minimum": 0.1, "maximum": 0.3})", {"0.1", "0.30"}, {"0.09", "0.301"});
  expect_texts(R"({"type": "integer", "minimum": -9007199254740991, "exclusiveMaximum": 18446744073709551})",
               {"-9007199254740991", "0", "18446744073709550"}, {"-9007199254740992", "18446744073709551", "1.5"});
  expect_texts(R"({"type": "number", "minimum": -1e308, "multipleOf": 0.01})", {"-12.34", "7"}, {"0.001"});
  expect_texts(R"({"type": "integer", "multipleOf": 1024})", {"0", "-3072"}, {"1000"});
  expect_texts(R"({"type": "integer", "minimum": 1, "exclusiveMinimum": true})", {"2"}, {"1"});
}

TEST(Constraint, PatternsAgreeWithAnotherEngine) {
  const Texts parts = {"a", "b", "ab", "0", "-", " ", "é", "😀", "\"", "\\", "{"};
  std::mt19937 random(5);
  for (const char* pattern : {"ab", "^a|b$", "^(a|ab)+$", "^(a*)*b?$", "^[^a\\d]{2,3}$", "^\\w\\W?.$", "(^a|0)(b$|-)",
                              "^(?:é|[😀-😎]){1,}", "^[\\\\\"-]+?$", "a{,|^\\s*$", "^(?<n>\\x61{2}){0,1}$", "$^"}) {
    const Json schema = {{"pattern", pattern}, {"maxLength", 4}};
    const Constraint constraint = for_schema(schema);
    for (int round = 0; round < 150; ++round) {
      const Json text = random_text(parts, 4, random);
      EXPECT_EQ(says(constraint, text.dump()), fits(text, schema)) << pattern << " " << text;
    }
  }
  expect_texts(R"({"pattern": "^\\u00e9\\u{1F600}$"})", {R"("é😀")", R"("\u00E9\ud83d\ude00")"}, {R"("\u00e8😀")"});
}

TEST(Constraint, Formats) {
  const std::vector<std::array<std::string, 3>> cases = {{"date", "2024-02-29", "2100-02-29"},
                                                         {"time", "23:59:59.5+01:00", "24:00:00Z"},
                                                         {"date-time", "2000-02-29T00:00:00Z", "2000-04-31T00:00:00Z"},
                                                         {"duration", "P1Y2MT3S", "P"},
                                                         {"email", "a.b+c@example.org", "a@"},
                                                         {"hostname", "a-b.example", "-a"},
                                                         {"ipv4", "192.0.2.255", "192.0.2.256"},
                                                         {"ipv6", "2001:db8::1", "1::2::3"},
                                                         {"uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"},
                                                         {"uri", "https://example.org:80/a%20b?q=1#top", "a b"}};
  for (const auto& [format, good, bad] : cases) {
    expect_texts(Json{{"format", format}}.dump(), {Json(good).dump()}, {Json(bad).dump()});
  }
}

TEST(Constraint, ALongCountIsExact) {
  for (const char* more : {"", R"(, "pattern": "^a+$")"}) {
    const auto text = [](size_t size) { return Json(repeated("a", size)).dump(); };
    expect_texts(fmt::format(R"({{"minLength": 150, "maxLength": 301{}}})", more), {text(150), text(301)},
                 {text(149), text(302)});
  }
}

TEST(Constraint, ObjectsHaveOthersOnlyWhenTheSchemaMentionsThem) {
  expect_texts(R"({"properties": {"a": {}, "b": {}}})", {"{}", R"({"b": 1})"}, {R"({"c": 1})", R"({"b": 1, "a": 1})"});
  expect_texts(R"({"properties": {"é": {"type": "null"}}, "additionalProperties": true})", {R"({"é": null, "éé": 1})"},
               {R"({"é": 1})", R"({"\u00e9": 1})"});
}

TEST(Constraint, RecursionThatCannotEndIsLeftOut) {
  const std::string endless =
      R"({"type": "object", "properties": {"next": {"$ref": "#/$defs/E"}}, "required": ["next"]})";
  const Json schema =
      Json::parse(R"({"anyOf": [{"$ref": "#/$defs/E"}, {"type": "null"}], "$defs": {"E": )" + endless + "}}");
  EXPECT_THAT(allowed(*for_schema(schema).make_filter()),
              AllOf(testing::Contains('n'), testing::Not(testing::Contains('{'))));
}

TEST(Constraint, ATaggedUnionMayBeRecursive) {
  expect_texts(R"({"type": "object", "required": ["is"], "oneOf": [{"properties": {"is": {"const": "leaf"}}},
                   {"properties": {"is": {"const": "pair"}, "of": {"$ref": "#"}}, "required": ["of"]}]})",
               {R"({"is": "pair", "of": {"is": "leaf"}})"}, {R"({"is": "pair"})"});
}

TEST(Constraint, AStrictSchemaIsRefusedByKeywordAndALooseOneIsNot) {
  const Json cases = Json::parse(R"json([{"not": {}}, {"uniqueItems": true}, {"if": {}}, {"contains": {}},
    {"patternProperties": {}}, {"dependentRequired": {}}, {"oneOf": [{"type": "number"}, {"type": "integer"}]},
    {"pattern": "(?=a)"}, {"pattern": "(a)\\1"}, {"pattern": "["}, {"pattern": "(a{999}){999}"}, {"format": "iri"},
    {"$ref": "#/nowhere"}, {"$ref": "other.json"}, {"minimum": "1"}, {"maxItems": -1}, {"multipleOf": 0},
    {"multipleOf": 1234567}, {"type": "text"}, {"required": "a"}, {"enum": 1}, {"minProperties": 3}])json");
  for (const Json& part : cases) {
    const Json schema = {{"properties", {{"x", part}}}};
    EXPECT_THAT(refusal([&] { for_schema(schema); }),
                AllOf(HasSubstr(fmt::format("keyword '{}'", part.begin().key())), HasSubstr("#/properties/x")));
    EXPECT_TRUE(says(for_schema(schema, false), R"({"x": 1})")) << part;
  }
  EXPECT_THAT(refusal([] { for_schema({{"$ref", "#"}}); }), HasSubstr("'$ref'"));
  EXPECT_THAT(refusal([] { for_schema({{"type", "integer"}, {"minimum", 0.2}, {"maximum", 0.8}}); }),
              HasSubstr("no value"));
}

TEST(Constraint, ASchemaPastALimitIsRefusedUnlessItIsALooseTools) {
  Json doubling = {{"$ref", "#/$defs/0"}}, chain = doubling, wide;
  for (int i = 0; i < 100; ++i) {
    const Json next = {{"$ref", fmt::format("#/$defs/{}", i + 1)}};
    if (i < 25) doubling["$defs"][std::to_string(i)] = {{"anyOf", {next, next, next}}};
    chain["$defs"][std::to_string(i)] = next;
  }
  doubling["$defs"]["25"] = true;
  for (int i = 0; i <= 1000; ++i) wide["properties"][std::to_string(i)] = true;
  for (const Json& schema : {doubling, chain, wide}) {
    EXPECT_THAT(refusal([&] { for_schema(schema); }), HasSubstr("schema: the schema is too large"));
    const Json loose = Json::array({tool("f", schema, false)});
    EXPECT_TRUE(
        says(compile("mistral", {.tools = &loose, .calls = Calls::kRequired}), R"([TOOL_CALLS]f[ARGS]{"z": 1})"));
  }
  wide["properties"].erase("0");
  EXPECT_TRUE(says(for_schema(wide), R"({"7": 1, "1000": 2})"));
}

TEST(Constraint, RandomSchemasAllowExactlyTheValuesThatFit) {
  std::mt19937 random(11);
  int fitting = 0, finished = 0, walks = 0;
  for (int round = 0; round < 400; ++round) {
    const Json schema = random_schema(random, 3);
    std::optional<Constraint> constraint;
    const std::string error = refusal([&] { constraint = for_schema(schema); });
    if (error.find("'oneOf'") != std::string::npos) continue;
    ASSERT_TRUE(constraint || error.find("no value") != std::string::npos) << schema << error;
    for (int i = 0; i < 25; ++i) {
      const Json value = random_value(random, 2);
      ASSERT_EQ(constraint && says(*constraint, value.dump(i % 2 ? 2 : -1)), fits(value, schema)) << schema << value;
      fitting += fits(value, schema);
    }
    for (int i = 0; i < 4 && constraint; ++i, ++walks) {
      const auto tokens = wander(*constraint->make_filter(), random);
      if (!tokens) continue;
      const std::string text = tokenizer().decode(std::span(*tokens).first(tokens->size() - 1));
      ASSERT_TRUE(Json::accept(text) && fits(Json::parse(text), schema)) << schema << text;
      ++finished;
    }
  }
  EXPECT_GT(fitting, 2000);
  EXPECT_GT(finished, walks * 9 / 10);
}

Texts closers_of(std::string_view syntax) {
  if (syntax == "minimax-m3") return {"]<]minimax[>[", "/", ">"};
  if (syntax == "gemma-4") return {"<|\"|>", ":"};
  if (syntax == "kimi-k3") return {"<|close|>"};
  return syntax == "inkling" ? Texts{"<|end_message|>"} : Texts{};
}

std::vector<const ReplySyntax*> distinct_syntaxes() {
  std::vector<const ReplySyntax*> syntaxes = {&detect_syntax("[THINK] [ARGS]")};
  for (const ReplySyntax& syntax : reply_syntaxes()) {
    // These differ from qwen3 and deepseek-v4 only in name, or in the names of markers.
    const bool is_alike = syntax.name == "plain" || syntax.name == "deepseek-v3.2" || syntax.name == "deepseek-v4.1";
    if (!is_alike) syntaxes.push_back(&syntax);
  }
  return syntaxes;
}

class ConstrainedSyntax : public testing::TestWithParam<const ReplySyntax*> {};

INSTANTIATE_TEST_SUITE_P(Rows, ConstrainedSyntax, testing::ValuesIn(distinct_syntaxes()), [](const auto& each) {
  std::string name = fmt::format("{}_{}", each.index, each.param->name);
  std::ranges::replace_if(name, [](char letter) { return letter == '-' || letter == '.'; }, '_');
  return name;
});

TEST_P(ConstrainedSyntax, WhateverIsAllowedIsReadAsWhatWasDemanded) {
  const Json schema = Json::parse(R"({"type": "array", "items": {"type": "string", "maxLength": 3}})");
  std::mt19937 random(13);
  const ReplySyntax& syntax = *GetParam();
  int calls = 0, finished = 0, repeating = 0;
  for (int round = 0; round < 72; ++round) {
    ReplyDemands demands{.schema = round % 4 == 3 ? &schema : nullptr,
                         .tools = &tools(),
                         .calls = round % 4 < 2 ? Calls::kRequired : Calls::kOptional,
                         .parallel_calls = round % 8 < 4,
                         .start = static_cast<ReplyStart>(round % 3)};
    if (round % 4 == 0) demands.named_tool = "f";
    const auto tokens = wander(*compile(syntax, demands).make_filter(), random, closers_of(syntax.name));
    if (!tokens) continue;
    const ReplyParser::Options options{
        .start = demands.start, .tools = &tools(), .is_json = demands.schema != nullptr, .is_constrained = true};
    const Reply reply = parse_tokens(tokenizer(), syntax, options, *tokens);
    ++finished;
    if (reply.repeated_key) {  // No grammar keeps unlisted keys apart.
      ASSERT_FALSE(reply.content.empty()) << reply;
      ASSERT_LT(++repeating, 15);
      continue;
    }
    SCOPED_TRACE(tokenizer().decode(*tokens));
    if (demands.calls == Calls::kRequired) {
      ASSERT_TRUE(!reply.calls.empty() && reply.content.empty()) << reply;
    } else if (demands.schema && reply.calls.empty()) {
      ASSERT_TRUE(fits(Json::parse(reply.content), schema)) << reply;
    }
    ASSERT_TRUE(reply.calls.size() <= 1 || (demands.parallel_calls && !demands.named_tool)) << reply;
    for (const Call& call : reply.calls) {
      const Json& function = tools()[call.name == "f" ? 0 : call.name == "fg" ? 1 : 2]["function"];
      ASSERT_EQ(call.name, demands.named_tool.value_or(function["name"].get<std::string>()));
      ASSERT_TRUE(call.is_complete && fits(Json::parse(call.arguments), function["parameters"])) << reply;
      ++calls;
    }
  }
  EXPECT_GT(finished, 60) << syntax.name;
  EXPECT_GT(calls, 30) << syntax.name;
}

TEST(Constraint, EachFamilyMayWriteItsCallsAsItWasTaught) {
  for (auto [syntax, text] : sample_replies()) {
    if (syntax == "harmony") text.erase(text.find("<|call|>"));
    EXPECT_TRUE(says(compile(syntax, {.tools = &tools(), .calls = Calls::kOptional}), text)) << syntax;
    const Constraint required = compile(syntax, {.tools = &tools(), .calls = Calls::kRequired});
    EXPECT_FALSE(says(required, text)) << syntax;
    std::string_view content = "Hi";
    if (syntax == "harmony") content = "<|channel|>commentary<|message|>Hi<|end|><|start|>assistant";
    if (syntax == "inkling") content = "<|content_text|>Hi<|end_message|><|message_model|>";
    text.erase(text.find(content), content.size());
    EXPECT_TRUE(says(required, text)) << syntax;
    EXPECT_FALSE(says(required, text.replace(text.find("10"), 2, "51"))) << syntax;
  }
}

TEST(Constraint, AStringOfJsonContentMaySpellAnyMarker) {
  const Json schema = {{"type", "array"}};
  for (const auto& [syntax, sample] : sample_replies()) {
    const std::string json = Json::array({sample, {{sample, "\\"}}, sample}).dump();
    const ReplyDemands demands{.schema = &schema, .tools = &tools(), .calls = Calls::kOptional};
    std::string header;
    if (syntax == "harmony") header = "<|channel|>final<|message|>";
    if (syntax == "inkling") header = "<|message_model|><|content_text|>";
    std::vector<TokenId> tokens = encode(header);
    std::ranges::copy(tokenizer().encode(json), std::back_inserter(tokens));
    const auto filter = compile(syntax, demands).make_filter();
    for (const TokenId token : tokens) {
      ASSERT_TRUE(std::ranges::binary_search(allowed(*filter), token)) << syntax;
      filter->accept(token);
    }
    EXPECT_EQ(parse_tokens(tokenizer(), syntax_named(syntax), {.tools = &tools(), .is_json = true}, tokens),
              (Reply{"", json}));
  }
}

TEST(Constraint, JsonInAnElementCannotSpellTheElementsEnd) {
  const Json listed = Json::array({tool("f", Json::parse(R"({"properties": {"o": {"type": "object"}}})"))});
  const Constraint constraint = compile("glm-4.7", {.tools = &listed, .calls = Calls::kRequired});
  const auto call = [](const Json& value) {
    return "<tool_call>f<arg_key>o</arg_key><arg_value>" + value.dump() + "</arg_value></tool_call>";
  };
  EXPECT_TRUE(says(constraint, call({{"</b>", "</tool_call>"}})));
  EXPECT_FALSE(says(constraint, call({{"a", "</arg_value></tool_call>"}})));
  EXPECT_FALSE(says(constraint, call({{"</arg_value></tool_call>", 1}})));
  EXPECT_FALSE(says(constraint, call({{"a", "<arg_value>"}})));
}

TEST(Constraint, ACallMayHaveAnyArgumentsThatFitInAnyOrder) {
  std::mt19937 random(19);
  int fitting = 0;
  for (int round = 0; round < 400; ++round) {
    const Json schema = random_schema(random, 2);
    const Json listed = Json::array({tool("f", schema)});
    std::optional<Constraint> constraint;
    const std::string error =
        refusal([&] { constraint = compile("mistral", {.tools = &listed, .calls = Calls::kRequired}); });
    if (error.find("'oneOf'") != std::string::npos) continue;
    for (int i = 0; i < 12; ++i) {
      std::string keys = "abc";
      std::ranges::shuffle(keys, random);
      Json value = Json::object();
      for (const char key : keys.substr(random() % 4)) value[std::string(1, key)] = random_value(random, 1);
      ASSERT_EQ(constraint && says(*constraint, "[TOOL_CALLS]f[ARGS]" + value.dump()), fits(value, schema))
          << schema << value;
      fitting += fits(value, schema);
    }
  }
  EXPECT_GT(fitting, 500);
}

TEST(Constraint, NestedArgumentsAreHeldToTheirSchemaInEachNotation) {
  const Json listed =
      Json::array({tool("f", Json::parse(R"({"required": ["a:b"], "properties": {"a:b": {"type": "array",
    "items": {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer", "maximum": 7}}}}}})"))});
  const std::map<std::string_view, std::string> calls = {
      {"gemma-4", R"(<|tool_call>call:f{<|"|>a:b<|"|>:[{n:7}]}<tool_call|>)"},
      {"minimax-m3", with_minimax_token(R"(@<tool_call>@<invoke name="f">@<a:b>@<item>@<n>7@</n>@</item>@</a:b>)"
                                        "@</invoke>@</tool_call>")}};
  for (auto [syntax, text] : calls) {
    const Constraint required = compile(syntax, {.tools = &listed, .calls = Calls::kRequired});
    EXPECT_TRUE(says(required, text)) << syntax;
    EXPECT_EQ(parse_tokens(tokenizer(), syntax_named(syntax), {.tools = &listed}, encode(text + "<|im_end|>")),
              (Reply{"", "", {{"f", R"({"a:b": [{"n": 7}]})"}}}));
    EXPECT_FALSE(says(required, text.replace(text.find('7'), 1, "8"))) << syntax;
  }
}

TEST(Constraint, NestedArgumentsOfRandomSchemasAreReadAsValuesThatFit) {
  std::mt19937 random(29);
  for (const char* syntax : {"minimax-m3", "gemma-4"}) {
    int finished = 0;
    for (int round = 0; round < 240; ++round) {
      const Json inner = random_schema(random, 3);
      if (inner.dump().find("$ref") != std::string::npos) continue;  // It would point into the outer schema.
      const Json schema = {{"properties", {{"v", inner}}}, {"required", {"v"}}, {"additionalProperties", false}};
      const Json listed = Json::array({tool("f", schema)});
      std::optional<Constraint> constraint;
      refusal([&] {
        constraint = compile(
            syntax, {.tools = &listed, .calls = Calls::kRequired, .named_tool = "f", .start = ReplyStart::kContent});
      });
      const auto tokens = constraint ? wander(*constraint->make_filter(), random, closers_of(syntax)) : std::nullopt;
      if (!tokens) continue;
      const Reply reply =
          parse_tokens(tokenizer(), syntax_named(syntax), {.tools = &listed, .is_constrained = true}, *tokens);
      if (reply.repeated_key) continue;
      ASSERT_EQ(reply.calls.size(), 1) << reply;
      ASSERT_TRUE(fits(Json::parse(reply.calls[0].arguments), schema)) << schema << reply;
      ++finished;
    }
    EXPECT_GT(finished, 30) << syntax;
  }
}

TEST(Constraint, JsonContentMayStandInItsFamilysMarkup) {
  const Json schema = {{"type", "array"}};
  const std::map<std::string, std::string> replies = {
      {"<|open|> <|sep|>",
       "<|open|>think<|sep|>a<|close|>think<|sep|><|open|>response<|sep|>[1]"
       "<|close|>response<|sep|><|close|>message<|sep|>"},
      {"]<]minimax[>[ <mm:think>", "</mm:think>[1]"},
      {"<|content_invoke_tool_json|>", "<|message_model|><|content_text|>[1]<|end_message|>"}};
  for (const auto& [signs, text] : replies) {
    const ReplySyntax& syntax = detect_syntax(signs);
    EXPECT_TRUE(says(compile(syntax, {.schema = &schema}), text)) << text;
    EXPECT_EQ(parse_tokens(tokenizer(), syntax, {.is_json = true}, encode(text + "<|im_end|>")).content, "[1]");
  }
}

TEST(Constraint, AWideCallHasEachMemberOnceAndNoRequiredOneMissing) {
  Json schema = {{"additionalProperties", false}}, backwards;
  for (int i = 0; i < 40; ++i) {
    schema["properties"][fmt::format("p{}", i)] = {{"type", "number"}, {"minimum", 0}};
    schema["required"].push_back(fmt::format("p{}", i));
    backwards[fmt::format("p{}", 39 - i)] = 1e-5;
  }
  const Json listed = Json::array({tool("f", schema, false)});
  const Constraint named = compile("mistral", {.tools = &listed, .calls = Calls::kRequired, .named_tool = "f"});
  EXPECT_TRUE(says(named, "[TOOL_CALLS]f[ARGS]" + backwards.dump()));
  EXPECT_FALSE(says(named, R"([TOOL_CALLS]f[ARGS]{"p3":1,)" + backwards.dump().substr(1)));
  backwards.erase("p7");
  EXPECT_FALSE(says(named, "[TOOL_CALLS]f[ARGS]" + backwards.dump()));
}

TEST(Constraint, ABareStringMayLookLikeJsonAndLackItsClosingTag) {
  const std::string text =
      "<tool_call>\n<function=f>\n<parameter=mode>\n10\n</parameter>\n<parameter=n>\n1\n<parameter=s>\na\n</function>\n"
      "</tool_call>";
  EXPECT_TRUE(says(compile("qwen3-coder", {.tools = &tools(), .calls = Calls::kRequired}), text));
  EXPECT_EQ(parse_tokens(tokenizer(), syntax_named("qwen3-coder"), {.tools = &tools(), .is_constrained = true},
                         encode(text + "<|im_end|>")),
            (Reply{"", "", {{"f", R"({"mode": "10", "n": 1, "s": "a"})"}}}));
}

TEST(Constraint, AClosingTagMayBeMissingBeforeAKeyThatIsNotListed) {
  const Json listed = Json::array({tool("f", Json::parse(R"({"properties": {"s": {"type": "string"}}})"))});
  for (const ReplySyntax& syntax : reply_syntaxes()) {
    if (syntax.body != ReplySyntax::Body::kElements || syntax.has_control_tags) continue;
    const std::string_view pad = syntax.pads_values ? "\n" : "";
    const auto unclosed = [&](std::string_view key) {
      return fmt::format("{}{}{}{}{}a{}", syntax.key_open, key, syntax.key_close, syntax.value_open, pad, pad);
    };
    const Constraint required = compile(syntax, {.tools = &listed, .calls = Calls::kRequired});
    for (const std::string& key : Texts{"other", repeated("語", 100)}) {
      const std::string text =
          fmt::format("{}{}f{}{}{}{}{}{}", syntax.section_open, syntax.call_open, syntax.name_close, unclosed("s"),
                      unclosed(key), syntax.value_close, syntax.call_close, syntax.section_close);
      EXPECT_TRUE(says(required, text)) << text;
      EXPECT_EQ(
          parse_tokens(tokenizer(), syntax, {.tools = &listed, .is_constrained = true}, encode(text + "<|im_end|>")),
          (Reply{"", "", {{"f", fmt::format(R"({{"s": "a", "{}": "a"}})", key)}}}));
    }
  }
}

TEST(Constraint, ALimitOnCallsLeavesASlipToTheParser) {
  const Json loose = Json::array({tool("f", {{"type", "object"}}, false)});
  const ReplyDemands one_call{.tools = &loose, .calls = Calls::kOptional, .parallel_calls = false};
  EXPECT_TRUE(
      says(compile("qwen3-coder", one_call), "<tool_call>\n<function=f>\n<parameter=s>\na\n</function>\n</tool_call>"));
  EXPECT_TRUE(says(compile("glm-4.7", one_call), "<tool_call>f<arg_key>s</arg_key><arg_value>a</tool_call>"));
}

TEST(Constraint, AMarkersImitationIsTextAndItsTokenIsNot) {
  const auto takes_bytes = [](Calls calls, std::string_view text) {
    const auto filter = compile("qwen3", {.tools = &tools(), .calls = calls}).make_filter();
    return std::ranges::all_of(text, [&](char byte) {
      const bool is_allowed = std::ranges::binary_search(allowed(*filter), byte);
      filter->accept(byte);
      return is_allowed;
    });
  };
  EXPECT_TRUE(takes_bytes(Calls::kOptional, "Say <tool_call> to call."));
  EXPECT_FALSE(takes_bytes(Calls::kRequired, "<"));
  EXPECT_FALSE(says(compile("qwen3", {.tools = &tools(), .calls = Calls::kOptional}), "Say <tool_call> to call."));
}

TEST(Constraint, ReasoningIsFreeButMustEnd) {
  const Json schema = {{"type", "null"}};
  const Constraint open = compile("qwen3", {.schema = &schema});
  EXPECT_TRUE(says(open, "null"));
  EXPECT_TRUE(says(open, "<think>\xFF {</thin</think>\n\nnull"));
  EXPECT_FALSE(says(open, "<think>null"));
  EXPECT_FALSE(says(open, "<think></think>x</think>null"));
  EXPECT_THAT(allowed(*open.make_filter()), testing::Not(testing::Contains('<')));
  EXPECT_FALSE(says(compile("qwen3", {.schema = &schema, .may_reason = false}), "<think></think>null"));
}

TEST(Constraint, ReasoningIsInTheTemplatesMarkers) {
  const ReplySyntax& syntax = detect_syntax("[THINK] [ARGS]");
  const Json schema = {{"type", "array"}};
  const Constraint json = compile(syntax, {.schema = &schema});
  EXPECT_TRUE(says(json, "[THINK]a</think>b[/THINK][1]"));
  EXPECT_TRUE(says(json, "[1]"));
  EXPECT_FALSE(says(json, "<think>a</think>[1]"));
  const Constraint optional = compile(syntax, {.tools = &tools(), .calls = Calls::kOptional});
  EXPECT_TRUE(says(optional, "[THINK]a[/THINK][TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}"));
  EXPECT_TRUE(says(optional, "[1] is a list."));
  EXPECT_FALSE(says(optional, "[THINK]never closed"));
}

TEST(Constraint, ABareCallIsHeldToItsSchemaAndOtherJsonIsFree) {
  const Constraint optional = compile("llama-3.1", {.tools = &tools(), .calls = Calls::kOptional});
  EXPECT_TRUE(says(optional, R"({"name": "f", "parameters": {"s": "a", "n": 1}})"));
  EXPECT_TRUE(says(optional, R"({"parameters": {"s": "a", "n": 1}, "name": "f"})"));
  EXPECT_FALSE(says(optional, R"({"parameters": {"s": "a", "n": 51}, "name": "f"})"));
  EXPECT_TRUE(says(optional, R"({"name": "fjord", "km": 3})"));
  EXPECT_FALSE(says(optional, R"({"name": "f", "parameters": {"s": "a", "n": 51}})"));
  EXPECT_FALSE(says(optional, R"( {  "type" : "function", "name" : "f", "parameters": {}})"));
}

TEST(Constraint, GraniteMayOpenItsListEitherWay) {
  const Constraint optional = compile("granite-3", {.tools = &tools(), .calls = Calls::kOptional});
  EXPECT_TRUE(says(optional, R"(<tool_call>[{"arguments": {"s": "a", "n": 1}, "name": "f"}])"));
  EXPECT_FALSE(says(optional, R"(<tool_call>[{"arguments": {"s": "a", "n": 1}, "name": "g"}])"));
}

TEST(Constraint, FreeTextBeforeAStrictCallIsNotMasked) {
  const auto filter = compile("qwen3", {.tools = &tools(), .calls = Calls::kOptional}).make_filter();
  for (const TokenId token : encode("Let me see.")) filter->accept(token);
  EXPECT_FALSE(filter->restricts());
  for (const TokenId token : encode("<tool_call>")) filter->accept(token);
  EXPECT_TRUE(filter->restricts());
}

TEST(Constraint, AContinuedMessageNeedsNoHeader) {
  const ReplyDemands demands{.tools = &tools(), .calls = Calls::kOptional, .start = ReplyStart::kContinued};
  EXPECT_TRUE(says(compile("harmony", demands), " to=be"));
  EXPECT_EQ(parse_tokens(tokenizer(), syntax_named("harmony"), {demands.start}, encode(" to=be")).content, " to=be");
}

TEST(Constraint, ARequiredCallNeedsItsTool) {
  EXPECT_THAT(refusal([] { compile("qwen3", {.calls = Calls::kRequired}); }), HasSubstr("'tools' is empty"));
  EXPECT_THAT(refusal([] { compile("qwen3", {.tools = &tools(), .calls = Calls::kRequired, .named_tool = "h"}); }),
              HasSubstr("'h'"));
}

// One grammar under the given limits. All of its filters share an automaton.
class Filters {
 public:
  Filters(const Json& schema, grammar::MaskWorkers::Limits limits)
      : workers_(std::make_shared<grammar::MaskWorkers>(limits)) {
    const auto rules = std::make_shared<grammar::Grammar>();
    grammar::Speller speller(*rules);
    grammar::SchemaGrammar values(speller, schema, "schema", true);
    reply_ = values.finish(values.value({{&schema}}), 64);
    automaton_ = workers_->automaton(std::make_shared<grammar::TokenIndex>(tokenizer(), syntax_named("plain")), rules);
  }

  std::unique_ptr<TokenFilter> make() const {
    return std::make_unique<grammar::GrammarFilter>(workers_, automaton_, reply_);
  }
  size_t learnt() const { return automaton_->size(); }

 private:
  std::shared_ptr<grammar::MaskWorkers> workers_;
  std::shared_ptr<grammar::MaskAutomaton> automaton_;
  grammar::Expr reply_ = grammar::kNothing;
};

// A filter allows the same with no room to keep anything, and on whichever thread its masks are found. With no time it
// still allows every single byte.
TEST(GrammarFilter, ItsLimitsCostOnlySpeed) {
  const Json& schema = tools()[0]["function"]["parameters"];
  const Filters usual(schema, {}), forgetful(schema, {.kept = 0}), interrupted(schema, {.caller = 40, .quick = 90}),
      hurried(schema, {.one_mask = 0});
  std::mt19937 random(17);
  for (int round = 0; round < 10; ++round) {
    const std::vector<TokenId> tokens = wander(*usual.make(), random).value();
    const std::array alike{usual.make(), forgetful.make(), forgetful.make(), interrupted.make(), interrupted.make()};
    const std::unique_ptr<TokenFilter> rough = hurried.make();
    for (const TokenId token : tokens) {
      std::vector<TokenId> expected = allowed(*alike[0]);
      for (const auto& filter : alike) {
        ASSERT_EQ(allowed(*filter), expected);
        filter->accept(token);
      }
      ASSERT_TRUE(std::ranges::includes(expected, allowed(*rough)));
      std::erase_if(expected, [](TokenId other) { return other > 255; });
      ASSERT_TRUE(std::ranges::includes(allowed(*rough), expected));
      rough->accept(token);
    }
  }
}

// Feeds `text` to a new filter, and returns how many of its masks were left to another thread.
int masks_handed_over(const Filters& filters, std::string_view text) {
  const std::unique_ptr<TokenFilter> filter = filters.make();
  int handed_over = 0;
  for (const TokenId token : encode(text)) {
    handed_over += static_cast<int>(!filter->wait_until(Clock::now()));
    EXPECT_THAT(allowed(*filter), testing::Contains(token));
    filter->accept(token);
  }
  allowed(*filter);
  return handed_over;
}

TEST(GrammarFilter, ALaterReplyFindsItsMasksMade) {
  const Json schema = {{"type", "string"}, {"pattern", "^(.?){30}.{30}$"}};
  const Filters filters(schema, {});
  const std::string text = '"' + std::string(40, 'x') + '"';
  masks_handed_over(filters, text);
  const size_t learnt = filters.learnt();
  EXPECT_EQ(masks_handed_over(filters, text), 0);
  EXPECT_LT(filters.learnt() - learnt, learnt / 20);
}

// The pattern can split a run of letters into words in every way, and only the way with the fewest words is followed.
TEST(GrammarFilter, ALongWordNeedsNoNewMasks) {
  const Json schema = {{"type", "string"}, {"pattern", R"(^(\S+\s*){1,50}$)"}};
  const Filters short_word(schema, {}), long_word(schema, {});
  masks_handed_over(short_word, '"' + std::string(5, 'x'));
  masks_handed_over(long_word, '"' + std::string(50, 'x'));
  EXPECT_LT(long_word.learnt(), 3 * short_word.learnt() / 2);
}

TEST(Constraint, CountedRepeatsMatchAsStdRegexDoes) {
  std::mt19937 random(23);
  const auto repeat = [&](const std::string& part) {
    const size_t least = random() % 3;
    return fmt::format("({}){{{},{}}}", part, least, least + random() % 4);
  };
  const std::array<std::string, 6> parts = {"a+b?", "a|ab", "[ab]b?", "a?b", "b+a*", "a|b|aab"};
  const auto any_part = [&] { return parts[random() % parts.size()]; };
  for (int round = 0; round < 60; ++round) {
    std::string pattern = repeat(any_part());
    if (round % 2 == 0) pattern = repeat(pattern.append("b"));
    pattern = fmt::format("^{}{}$", pattern, repeat(any_part()));
    const Constraint constraint = for_schema({{"type", "string"}, {"pattern", pattern}, {"maxLength", 20 + round % 2}});
    const std::regex reference(pattern);
    for (int trial = 0; trial < 25; ++trial) {
      std::string text(random() % 9, 'a');
      for (char& letter : text) letter = random() % 2 == 0 ? 'a' : 'b';
      ASSERT_EQ(says(constraint, '"' + text + '"'), std::regex_match(text, reference)) << pattern << " " << text;
    }
  }
}

}  // namespace
}  // namespace moraine::test::constraint_test
