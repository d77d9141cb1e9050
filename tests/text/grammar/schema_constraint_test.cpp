// Replies that are held to a JSON schema.
#include <regex>

#include "tests/text/grammar/constrained_replies.h"
#include "tests/text/schemas.h"

namespace moraine::test::constraint_test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

void expect_texts(std::string_view schema, const Texts& good, const Texts& bad) {
  const Constraint constraint = for_schema(Json::parse(schema));
  for (const std::string& text : good) EXPECT_TRUE(says(constraint, text)) << schema << " " << text;
  for (const std::string& text : bad) EXPECT_FALSE(says(constraint, text)) << schema << " " << text;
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
