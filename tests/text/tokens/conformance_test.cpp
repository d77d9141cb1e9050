#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "io/gguf/gguf.h"
#include "tests/support/paths.h"
#include "tests/text/replies.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"
#include "text/tokens/known_vocabularies.h"

namespace moraine::test::conformance_test {
namespace {

std::string contents(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

class TokenizerConformance : public testing::TestWithParam<const char*> {};

// MORAINE_LLAMA_CPP may name a checkout of llama.cpp, which has more vocabularies than the shared data.
std::string vocabulary_path(const std::string& name) {
  const char* checkout = std::getenv("MORAINE_LLAMA_CPP");
  const auto folder = checkout ? std::filesystem::path(checkout) / "models" : shared_data("conformance/tokenizers");
  return folder / ("ggml-vocab-" + name + ".gguf");
}

TEST_P(TokenizerConformance, EveryTextGivesItsTokens) {
  const std::string path = vocabulary_path(GetParam());
  if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " is absent";
  const Tokenizer tokenizer(read_gguf(path).metadata);
  constexpr std::string_view kSeparator = "\n__ggml_vocab_test__\n";
  const std::string texts = contents(path + ".inp");
  std::ifstream expected(path + ".out");
  size_t at = 0;
  for (std::string line; std::getline(expected, line);) {
    const std::string text = texts.substr(at, texts.find(kSeparator, at) - at);
    at += text.size() + kSeparator.size();
    std::istringstream ids(line);
    const std::vector<TokenId> tokens(std::istream_iterator<TokenId>(ids), {});
    EXPECT_EQ(tokenizer.encode(text), tokens) << text;
    EXPECT_EQ(tokenizer.decode(tokens), text);
  }
  EXPECT_GT(at, 0);
  EXPECT_GE(at, texts.size());  // The last text may lack its separator.
}

INSTANTIATE_TEST_SUITE_P(Vocabularies, TokenizerConformance,
                         testing::Values("gpt-2", "llama-spm", "deepseek-llm", "deepseek-coder", "command-r",
                                         "llama-bpe", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder",
                                         "gemma-4"),
                         [](const auto& test) { return std::to_string(test.index); });

TEST(VocabularyConformance, APublishedVocabularyIsRecognizedAsItsOwn) {
  const std::map<std::string, std::string_view> expected = {
      {"deepseek-llm", "deepseek-llm"}, {"gpt-2", ""},      {"deepseek-coder", "deepseek-coder"},
      {"llama-bpe", "llama-bpe"},       {"qwen2", "qwen2"}, {"refact", ""}};
  int checked = 0;
  for (const auto& [name, pre_tokenizer] : expected) {
    if (!std::filesystem::exists(vocabulary_path(name))) continue;
    const Metadata metadata = read_gguf(vocabulary_path(name)).metadata;
    const KnownVocabulary* known =
        recognize_vocabulary(metadata.get<std::vector<std::string>>("tokenizer.ggml.tokens"));
    EXPECT_EQ(known ? known->pre_tokenizer : "", pre_tokenizer) << name;
    ++checked;
  }
  if (checked == 0) GTEST_SKIP() << "the vocabularies are absent";
}

// The converter's own files: an old one of BERT's vocabulary, and one of XLM-RoBERTa's with its charsmap.
TEST(VocabularyConformance, AnEncodersTextGetsTheTokensOfTransformers) {
  const std::map<std::string, std::vector<TokenId>> expected = {
      {"bert-bge", {101, 100, 1010, 2088, 1092, 1746, 1861, 100, 102}},
      {"nomic-bert-moe", {0, 88064, 9284, 4, 148, 7118, 7344, 78660, 6, 32095, 6, 3, 2}}};
  for (const auto& [name, tokens] : expected) {
    const std::string path = vocabulary_path(name);
    if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " is absent";
    const Tokenizer tokenizer(read_gguf(path).metadata);
    EXPECT_EQ(tokenizer.encode(" Ｈéllo,\t wörld ½ 中文 🫠 ", {.add_special = true}), tokens) << name;
  }
}

TEST(VocabularyConformance, AReplyIsReadInGemmasOwnTokens) {
  const std::string path = vocabulary_path("gemma-4");
  if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " is absent";
  const Metadata metadata = read_gguf(path).metadata;
  const Tokenizer tokenizer(metadata);
  const auto tools = nlohmann::ordered_json::parse(R"([{"function": {"name": "f"}}])");
  const std::vector<TokenId> tokens = tokenizer.encode(
      R"(<|channel>thought Plan.<channel|>Hi</s><|tool_call>call:f{s:<|"|>a b<|"|>}<tool_call|><|tool_response>)",
      {.parse_control = true});
  const ReplySyntax& syntax = detect_syntax(metadata.get<std::string>("tokenizer.chat_template"));
  EXPECT_EQ(parse_tokens(tokenizer, syntax, {.tools = &tools}, tokens),
            (Reply{"Plan.", "Hi</s>", {{"f", R"({"s": "a b"})"}}}));
  EXPECT_TRUE(tokenizer.is_end_of_text(tokens.back()));
  // llama.cpp takes a run of line breaks whole if it is a token. The merges must come to the same.
  for (size_t count = 1; count <= 31; ++count) EXPECT_EQ(tokenizer.encode(std::string(count, '\n')).size(), 1) << count;
}

TEST(TemplateConformance, EveryCaseRendersExactly) {
  const std::filesystem::path folder = shared_data("conformance/templates");
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << folder << " is absent";
  const auto suite = nlohmann::ordered_json::parse(contents(folder / "cases.json"));
  const std::tm now = parse_iso_time(suite.at("now").get<std::string>());
  ASSERT_FALSE(suite.at("cases").empty());
  for (const auto& test : suite.at("cases")) {
    const auto name = test.at("template").get<std::string>();
    EXPECT_EQ(render_template(contents(folder / name), name, test.at("context"), now),
              test.at("expected").get<std::string>())
        << name << ", " << test.at("name").get<std::string>();
  }
}

}  // namespace
}  // namespace moraine::test::conformance_test
