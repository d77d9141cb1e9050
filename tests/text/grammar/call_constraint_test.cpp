// Tool calls and reasoning that are held to each family's syntax.
#include "tests/text/grammar/constrained_replies.h"
#include "tests/text/replies.h"
#include "tests/text/schemas.h"

namespace moraine::test::constraint_test {
namespace {

using testing::HasSubstr;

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

}  // namespace
}  // namespace moraine::test::constraint_test
