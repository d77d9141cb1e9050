#include <cmath>

#include "tests/support/errors.h"
#include "tests/text/vocabularies.h"
#include "text/tokens/pre_tokenizer.h"

namespace moraine::test::tokenizer_test {
namespace {

using Strings = std::vector<std::string>;

Strings cut(const TestVocabulary& vocabulary, std::string_view text, const EncodeOptions& options = {}) {
  const Tokenizer tokenizer = vocabulary.load();
  return pieces(tokenizer, tokenizer.encode(text, options));
}

// The words, with a bar after each.
std::string words(const std::string& pre_tokenizer, std::string_view text) {
  std::string result;
  PreTokenizer(TestVocabulary::byte_level(pre_tokenizer).metadata()).split(text, [&](std::string_view word) {
    result.append(word).append("|");
  });
  return result;
}

std::vector<Tokenizer> every_kind() {
  std::vector<Tokenizer> tokenizers;
  for (const PreTokenizerRules& rules : pre_tokenizers()) {
    tokenizers.push_back(TestVocabulary::byte_level(std::string(rules.names[0])).load());
  }
  tokenizers.push_back(TestVocabulary::sentencepiece().load());
  return tokenizers;
}

TEST(PreTokenizer, EachFamilyCutsItsOwnWay) {
  const std::string text = "I'M fooBar  12345.\n\n";
  EXPECT_EQ(words("gpt-2", text), "I|'|M| fooBar| | 12345|.|\n\n|");
  EXPECT_EQ(words("refact", text), "I|'|M| fooBar|  |1|2|3|4|5|.|\n\n|");
  EXPECT_EQ(words("qwen2", text), "I|'M| fooBar| | |1|2|3|4|5|.\n\n|");
  EXPECT_EQ(words("llama-bpe", text), "I|'M| fooBar| | |123|45|.\n\n|");
  EXPECT_EQ(words("tekken", text), "I|'M| foo|Bar| | |1|2|3|4|5|.\n\n|");
  EXPECT_EQ(words("gpt-4o", text), "I'M| foo|Bar| | |123|45|.\n\n|");
  EXPECT_EQ(words("kimi-k2", "I'M foo中文Bar 中。"), "I'M| foo|中文|Bar| |中|。|");
  EXPECT_EQ(words("deepseek-llm", text), "I|'|M| fooBar|  |12345|.|\n|\n|");
  EXPECT_EQ(words("deepseek-v3", text), "I|'M| fooBar|  |123|45|.\n\n|");
}

TEST(PreTokenizer, PixtralIsTekken) {
  EXPECT_EQ(words("pixtral", "//\n// हिन्दी 12"), "//\n//| हिन्दी| |1|2|");
  EXPECT_EQ(words("llama-bpe", "//\n// हिन्दी 12"), "//\n|//| ह|िन|्द|ी| |12|");
}

TEST(PreTokenizer, AFileThatNamesNoneIsKnownByItsVocabulary) {
  TestVocabulary llama3 = TestVocabulary::byte_level("default");
  while (llama3.tokens.size() < 128'000) llama3.add("", kUnused);
  llama3.tokens[9906] = "Hello";
  llama3.tokens[1917] = "Ġworld";
  EXPECT_THAT([&] { llama3.load(); }, IsRefused("ggml.pre", "is 'default'", "--pre-tokenizer"));  // This may be cl100k.
  llama3.tokens[127'999] = "éĶ¦";
  EXPECT_EQ(PreTokenizer(llama3.metadata()).rules().names[0], "llama-bpe");
  llama3.keys.erase("pre");
  EXPECT_EQ(PreTokenizer(llama3.metadata()).rules().names[0], "llama-bpe");
  llama3.keys["pre"] = "smaug-bpe";
  EXPECT_FALSE(PreTokenizer(llama3.metadata()).rules().whole_words);
}

TEST(PreTokenizer, InvalidBytesAreAWordOfTheirOwn) {
  EXPECT_EQ(words("qwen2", "hi\xFF\xE2\x82 you"), "hi|\xFF\xE2\x82| you|");
}

TEST(ByteLevelBpe, MergesByRankAndThenFromTheLeft) {
  TestVocabulary vocabulary = TestVocabulary::byte_level();
  vocabulary.merge("y", "z");
  vocabulary.merge("x", "y");
  EXPECT_EQ(cut(vocabulary, "hello hello"), (Strings{"hell", "o", " hell", "o"}));
  EXPECT_EQ(cut(vocabulary, "xyz"), (Strings{"x", "yz"}));
  EXPECT_EQ(cut(vocabulary, "aaaaaaa"), (Strings{"aaaa", "aa", "a"}));
}

TEST(ByteLevelBpe, Llama3TakesAWholeWordThatNoMergeMakes) {
  TestVocabulary vocabulary = TestVocabulary::byte_level("llama-bpe");
  vocabulary.add("xyz");
  EXPECT_EQ(cut(vocabulary, "xyz"), Strings{"xyz"});
  vocabulary.keys["pre"] = "qwen2";
  EXPECT_EQ(cut(vocabulary, "xyz"), (Strings{"x", "y", "z"}));
}

TEST(ByteLevelBpe, NeitherAMergeNorAWholeWordMakesAControlToken) {
  TestVocabulary vocabulary = TestVocabulary::byte_level("llama-bpe");
  vocabulary.merge("x", "y");
  vocabulary.types.back() = kControl;
  EXPECT_EQ(cut(vocabulary, "xy"), (Strings{"x", "y"}));
}

// Command R has U+200D both as itself and as its three bytes, and its own tokenizer reaches only the second.
TEST(ByteLevelBpe, NoTextIsEncodedToATokenThatIsNotSpelledInBytes) {
  for (const char* name : {"command-r", "llama-bpe"}) {
    TestVocabulary vocabulary = TestVocabulary::byte_level(name);
    const TokenId raw = vocabulary.add("\u200D");
    vocabulary.add("\u203C");
    vocabulary.merge("â", "Ģ");
    vocabulary.merge("âĢ", "į");
    const Tokenizer tokenizer = vocabulary.load();
    EXPECT_EQ(tokenizer.encode("\u200D"), std::vector{vocabulary.id("âĢį")});
    EXPECT_EQ(tokenizer.encode("\u203C"), (std::vector{vocabulary.id("âĢ"), 0xBC}));
    EXPECT_EQ(tokenizer.piece(raw), "\u200D");
  }
}

TEST(SentencePiece, FollowsMetaspacesPrependScheme) {
  TestVocabulary vocabulary = TestVocabulary::sentencepiece();
  const auto cut_with = [&](const char* scheme, std::string_view text) {
    vocabulary.keys["metaspace.prepend_scheme"] = scheme;
    return cut(vocabulary, text, {.parse_control = true});
  };
  EXPECT_EQ(cut_with("always", "a</s>a"), (Strings{" a", "</s>", " a"}));
  EXPECT_EQ(cut_with("first", "a</s>a"), (Strings{" a", "</s>", "a"}));
  EXPECT_EQ(cut_with("first", "<s>a"), (Strings{"<s>", "a"}));
  EXPECT_EQ(cut_with("first", " a"), Strings{" a"});
  EXPECT_EQ(cut_with("never", "a</s>a"), (Strings{"a", "</s>", "a"}));
  EXPECT_THAT([&] { cut_with("twice", "a"); }, IsRefused("prepend_scheme", "'twice'", "'first'"));
}

TEST(Tokenizer, ComposesTextIfTheFileAsksForNfc) {
  TestVocabulary vocabulary = TestVocabulary::byte_level();
  const auto normalized = [&](std::string_view text) {
    const Tokenizer tokenizer = vocabulary.load();
    return tokenizer.decode(tokenizer.encode(text, {.parse_control = true}));
  };
  EXPECT_EQ(normalized("e\u0301"), "e\u0301");
  vocabulary.keys["normalizer.nfc"] = true;
  EXPECT_EQ(normalized("e\u0301\xFF\u1112\u1161\u11AB"), "\u00E9\xFF\uD55C");
  EXPECT_EQ(normalized("<s>\u0338>\u0338"), "<s>\u0338\u226F");  // A special token is found first.
  // Sorted as one run, these marks would take minutes.
  const std::string marks = repeated("\u0301\u0316", 500'000);
  EXPECT_EQ(normalized(marks).size(), marks.size());
}

TEST(Tokenizer, RefusesAKeyThatAsksForOtherTokens) {
  using Keys = std::map<std::string, std::pair<Metadata::Value, Metadata::Value>>;
  const std::vector<int64_t> none, some = {7};
  for (const auto& [key, values] : Keys{{"remove_extra_whitespaces", {false, true}},
                                        {"normalizer.lowercase", {false, true}},
                                        {"normalizer.strip_accents", {false, true}},
                                        {"add_sep_token", {false, true}},
                                        {"precompiled_charsmap", {none, some}},
                                        {"metaspace.prepend_scheme", {"never", "first"}}}) {
    TestVocabulary vocabulary = TestVocabulary::byte_level();
    vocabulary.keys[key] = values.first;
    EXPECT_EQ(cut(vocabulary, "hell"), Strings{"hell"});
    vocabulary.keys[key] = values.second;
    EXPECT_THAT([&] { vocabulary.load(); }, IsRefused("tokenizer.ggml." + key, "expected"));
  }
}

TEST(Tokenizer, ListsTheTokensThatItsFileSuppresses) {
  TestVocabulary vocabulary = TestVocabulary::byte_level();
  vocabulary.keys["suppress_tokens"] = std::vector<int64_t>{7, 9};
  const Tokenizer tokenizer = vocabulary.load();
  EXPECT_TRUE(std::ranges::equal(tokenizer.suppressed(), std::array{7, 9}));
  vocabulary.keys["suppress_tokens"] = std::vector<int64_t>{1000};
  EXPECT_THAT([&] { vocabulary.load(); }, IsRefused("tokenizer.ggml.suppress_tokens", "expected"));
}

TEST(Tokenizer, KnowsTheEndsOfTurnsThatAFileDoesNotName) {
  for (const char* marker :
       {"<turn|>", "<|tool_response>", "[e~[", "<|end_of_msg|>", "<|content_model_end_sampling|>"}) {
    TestVocabulary vocabulary = TestVocabulary::byte_level();
    const TokenId token = vocabulary.add(marker, kUserDefined);
    const Tokenizer tokenizer = vocabulary.load();
    EXPECT_TRUE(tokenizer.is_end_of_text(token) && tokenizer.is_control(token)) << marker;
  }
}

TEST(CharacterBpe, JoinsOnlyListedPairsByRankAndFallsBackToBytes) {
  TestVocabulary vocabulary = TestVocabulary::sentencepiece();
  vocabulary.keys = {{"model", "gemma4"}, {"add_bos_token", false}};
  vocabulary.merges = {"a b", "b c", "▁ a"};
  EXPECT_EQ(cut(vocabulary, "abc aaü"), (Strings{"ab", "c", " a", "a", "\xC3", "\xBC"}));
  EXPECT_TRUE(vocabulary.load().adds_bos());
  vocabulary.merges.emplace_back("c c");
  EXPECT_THAT([&] { vocabulary.load(); }, IsRefused("tokenizer.ggml.merges", "not in the vocabulary"));
}

TEST(SentencePiece, MergesByScoreAfterADummySpace) {
  TestVocabulary vocabulary = TestVocabulary::sentencepiece();
  EXPECT_EQ(cut(vocabulary, "abc ab"), (Strings{" a", "bc", " ", "ab"}));
  EXPECT_EQ(cut(vocabulary, " é"), (Strings{"  ", "é"}));
  EXPECT_EQ(cut(vocabulary, ""), Strings{});
  vocabulary.keys["add_space_prefix"] = false;
  EXPECT_EQ(cut(vocabulary, "abc"), (Strings{"a", "bc"}));
}

TEST(SentencePiece, APieceMaySpanASpace) {
  TestVocabulary vocabulary = TestVocabulary::sentencepiece();
  vocabulary.add("c▁a");
  EXPECT_EQ(cut(vocabulary, "c a"), (Strings{" ", "c a"}));
}

TEST(SentencePiece, FallsBackToBytesAndThenToUnknown) {
  TestVocabulary vocabulary = TestVocabulary::sentencepiece();
  EXPECT_EQ(cut(vocabulary, "ü"), (Strings{" ", "\xC3", "\xBC"}));
  vocabulary.tokens[0xBC] = "other";
  EXPECT_EQ(cut(vocabulary, "ü"), (Strings{" ", "<unk>"}));
}

TEST(SentencePiece, TextAfterAControlTokenStartsWithOneSpace) {
  EXPECT_EQ(cut(TestVocabulary::sentencepiece(), "<s>a</s> a", {.parse_control = true}),
            (Strings{"<s>", " a", "</s>", " a"}));
}

TEST(Tokenizer, MatchesUserDefinedTokensAlwaysAndControlTokensOnRequest) {
  TestVocabulary vocabulary = TestVocabulary::byte_level();
  vocabulary.add("<think>x", kUserDefined);
  EXPECT_EQ(cut(vocabulary, "<s><think><think>x"), (Strings{"<", "s", ">", "<think>", "<think>x"}));
  EXPECT_EQ(cut(vocabulary, "<<s><think>", {.parse_control = true}), (Strings{"<", "<s>", "<think>"}));
}

TEST(Tokenizer, OnePlainByteSpoilsAControlToken) {
  const std::vector<ByteRange> plain = {{5, 6}};
  EXPECT_EQ(cut(TestVocabulary::byte_level(), "<s><s><s>", {.parse_control = true, .plain = plain}),
            (Strings{"<s>", "<", "s", ">", "<s>"}));
}

TEST(Tokenizer, AddsBosAndEosAsTheFileSays) {
  TestVocabulary vocabulary = TestVocabulary::byte_level();
  EXPECT_EQ(cut(vocabulary, "a", {.add_special = true}), (Strings{"<s>", "a"}));
  EXPECT_EQ(cut(vocabulary, "<s>a", {.add_special = true, .parse_control = true}), (Strings{"<s>", "a"}));
  EXPECT_EQ(cut(vocabulary, "\n<s>", {.add_special = true, .parse_control = true}), (Strings{"\n", "<s>"}));
  vocabulary.keys.erase("add_bos_token");
  vocabulary.keys["add_eos_token"] = true;
  EXPECT_EQ(cut(vocabulary, "a", {.add_special = true}), (Strings{"a", "<|im_end|>"}));
  EXPECT_EQ(cut(TestVocabulary::sentencepiece(), "a", {.add_special = true}), (Strings{"<s>", " a"}));
}

TEST(Tokenizer, KnowsWhatEndsText) {
  TestVocabulary vocabulary = TestVocabulary::byte_level();
  const TokenId mistyped = vocabulary.add("<|eot_id|>", kUserDefined);
  const TokenId html = vocabulary.add("</s>");
  const TokenId end = vocabulary.add("<|end|>", kControl);
  vocabulary.keys["eot_token_id"] = int64_t{vocabulary.id("<|user|>")};
  const Tokenizer tokenizer = vocabulary.load();
  for (const TokenId token : {*tokenizer.eos(), mistyped, end, vocabulary.id("<|user|>")}) {
    EXPECT_TRUE(tokenizer.is_end_of_text(token) && tokenizer.is_control(token)) << token;
  }
  for (const TokenId token : {*tokenizer.bos(), html, 0}) EXPECT_FALSE(tokenizer.is_end_of_text(token)) << token;
  vocabulary.add("<|return|>", kControl);
  EXPECT_FALSE(vocabulary.load().is_end_of_text(end));
}

TEST(Tokenizer, KnowsEachFamilysEndsOfTurn) {
  using Markers = std::map<std::string, bool>;
  for (const Markers& family : {Markers{{"<|return|>", true}, {"<|call|>", true}, {"<|end|>", false}},
                                Markers{{"[gMASK]", false}, {"<|user|>", true}, {"<|observation|>", true}},
                                Markers{{"<|user|>", false}, {"<|observation|>", false}},
                                Markers{{"[EOS]", true}, {"[EOT]", true}, {"<|tool_call_end|>", false}},
                                Markers{{"<end_of_turn>", true}, {"<eos>", true}, {"<start_of_turn>", false}},
                                Markers{{"<｜end▁of▁sentence｜>", true}, {"<｜tool▁calls▁end｜>", false}}}) {
    TestVocabulary vocabulary = TestVocabulary::byte_level();
    for (const auto& [marker, ends] : family) vocabulary.add(marker, kControl);
    const Tokenizer tokenizer = vocabulary.load();
    for (const auto& [marker, ends] : family)
      EXPECT_EQ(tokenizer.is_end_of_text(vocabulary.id(marker)), ends) << marker;
  }
}

TEST(Tokenizer, PaddingAndIdsOutsideTheVocabularyAreNothing) {
  TestVocabulary vocabulary = TestVocabulary::byte_level();
  const TokenId padding = vocabulary.add("[PAD0]", kUnused);
  const Tokenizer tokenizer = vocabulary.load();
  for (const TokenId token : {padding, tokenizer.size(), -1}) {
    EXPECT_EQ(tokenizer.piece(token), "");
    EXPECT_FALSE(tokenizer.is_control(token) || tokenizer.is_end_of_text(token));
  }
}

TEST(Tokenizer, RefusesADamagedVocabulary) {
  const auto damaged = [](const auto& change, TestVocabulary vocabulary = TestVocabulary::byte_level()) {
    change(vocabulary);
    return [vocabulary] { vocabulary.load(); };
  };
  EXPECT_THAT(damaged([](auto& v) { v.keys["model"] = "rwkv"; }), IsRefused("test.gguf", "ggml.model", "'rwkv'"));
  EXPECT_THAT(damaged([](auto& v) { v.keys["pre"] = "novel"; }), IsRefused("ggml.pre", "'novel'", "qwen2, "));
  EXPECT_THAT(damaged([](auto& v) { v.keys.erase("pre"); }), IsRefused("ggml.pre", "missing", "qwen2, "));
  EXPECT_THAT(damaged([](auto& v) { v.tokens.clear(); }), IsRefused("ggml.tokens", "0 tokens"));
  EXPECT_THAT(damaged([](auto& v) { v.types.resize(3); }), IsRefused("token_type", "3 entries"));
  EXPECT_THAT(damaged([](auto& v) { v.types[7] = 99; }), IsRefused("token_type", "token 7", "99"));
  EXPECT_THAT(damaged([](auto& v) { v.keys["eos_token_id"] = int64_t{9999}; }), IsRefused("eos_token_id", "9999"));
  EXPECT_THAT(damaged([](auto& v) { v.merges[1] = "ll"; }), IsRefused("merges", "'ll' at index 1"));
  EXPECT_THAT(damaged([](auto& v) { v.merges[1] = "q q"; }), IsRefused("merges", "not in the vocabulary"));
  const TestVocabulary scored = TestVocabulary::sentencepiece();
  EXPECT_THAT(damaged([](auto& v) { v.scores.resize(3); }, scored), IsRefused("scores", "3 entries"));
  EXPECT_THAT(damaged([](auto& v) { v.scores[0] = std::nan(""); }, scored), IsRefused("scores", "NaN"));
}

TEST(Tokenizer, AnyBytesRoundTripWithoutControlTokens) {
  const Strings parts = {"a", "bc", "hell", "X",  " ",    "\n",       "\r\n",         "7",   "'s",
                         ".", "é",  "中",   "😀", "\xFF", "\xE2\x82", "\xED\xA0\x80", "<s>", std::string(1, '\0')};
  std::mt19937 random(1);
  for (const Tokenizer& tokenizer : every_kind()) {
    for (int round = 0; round < 300; ++round) {
      const std::string text = random_text(parts, 30, random);
      const std::vector<TokenId> tokens = tokenizer.encode(text);
      ASSERT_EQ(tokenizer.decode(tokens), text);
      for (const TokenId token : tokens) ASSERT_FALSE(tokenizer.is_control(token));
    }
  }
}

// Quadratic work on these would pass the test's time limit, and recursion would overflow the stack.
TEST(Tokenizer, HugeRunsRoundTrip) {
  for (const Tokenizer& tokenizer : every_kind()) {
    for (const char* part : {"a", "A", "7", " ", "\n", "<", "中", "\xFF"}) {
      const std::string text = repeated(part, 131'072) + "x";
      ASSERT_TRUE(tokenizer.decode(tokenizer.encode(text)) == text) << part;
    }
  }
}

}  // namespace
}  // namespace moraine::test::tokenizer_test
