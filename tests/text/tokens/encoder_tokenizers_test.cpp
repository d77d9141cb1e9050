// WordPiece and Unigram. tests/e2e/test_tokenizer_encoders.py compares both with Hugging Face's tokenizers.
#include <fstream>
#include <nlohmann/json.hpp>

#include "io/gguf/gguf.h"
#include "tests/support/errors.h"
#include "tests/support/paths.h"
#include "tests/support/supervisor.h"
#include "tests/text/vocabularies.h"
#include "text/token_limit.h"

namespace moraine::test::encoder_tokenizers_test {
namespace {

using Bytes = std::vector<int64_t>;

// The pieces, with a bar after each.
std::string joined(const Tokenizer& tokenizer, std::span<const TokenId> tokens) {
  std::string result;
  for (const std::string& piece : pieces(tokenizer, tokens)) result.append(piece).append("|");
  return result;
}

std::string cut(const TestVocabulary& vocabulary, std::string_view text, const EncodeOptions& options = {}) {
  const Tokenizer tokenizer = vocabulary.load();
  return joined(tokenizer, tokenizer.encode(text, options));
}

TEST(EncoderFixtures, GiveTheTokensOfTransformers) {
  for (const std::string name : {"bert-mean", "bert-cls", "bert-rerank", "nomic-bert"}) {
    const Tokenizer tokenizer(read_gguf(fixture("encoders/" + name + ".gguf")).metadata);
    const auto expected = nlohmann::json::parse(std::ifstream(fixture("encoders/" + name + ".expected.json")));
    ASSERT_FALSE(expected.at("cases").empty());
    for (const auto& test : expected.at("cases")) {
      const auto encode = [&](const char* key, const EncodeOptions& options = {}) {
        return tokenizer.encode(test.at(key).get<std::string>(), options);
      };
      const std::vector<TokenId> tokens = test.contains("text")
                                              ? encode("text", {.add_special = true})
                                              : tokenizer.join_pair(encode("query"), encode("document")).tokens;
      EXPECT_EQ(tokens, test.at("tokens").get<std::vector<TokenId>>()) << name;
    }
  }
}

TEST(WordPiece, TakesTheLongestPiecesOrGivesUpTheWholeWord) {
  const TestVocabulary vocabulary = TestVocabulary::wordpiece();
  EXPECT_EQ(cut(vocabulary, "abc aab,b"), " ab|c| a|ab| ,| b|");
  EXPECT_EQ(cut(vocabulary, "abz c a中a"), "[UNK]|[UNK]| a| 中| a|");
  EXPECT_EQ(cut(vocabulary, repeated("a", 100)), " a|" + repeated("a|", 99));
  EXPECT_EQ(cut(vocabulary, repeated("a", 101) + " b"), "[UNK]| b|");
}

TEST(WordPiece, DropsControlsAndInvalidBytesWithoutEndingTheWord) {
  EXPECT_EQ(cut(TestVocabulary::wordpiece(), "a\u200B\x01\xFF\xE2\x82\uFFFDb\ta\u00A0b"), " ab| a| b|");
}

TEST(WordPiece, CaseAndAccentsFollowTheirKeys) {
  TestVocabulary vocabulary = TestVocabulary::wordpiece();
  EXPECT_EQ(cut(vocabulary, "Á"), " a|");
  vocabulary.keys["normalizer.strip_accents"] = false;
  EXPECT_EQ(cut(vocabulary, "Á"), " á|");
  vocabulary.keys["normalizer.lowercase"] = false;
  vocabulary.keys["normalizer.strip_accents"] = true;
  EXPECT_EQ(cut(vocabulary, "Á"), " A|");
  vocabulary.keys.erase("normalizer.strip_accents");
  EXPECT_EQ(cut(vocabulary, "Á á"), "[UNK]| á|");
}

TEST(WordPiece, FramesATextWhateverKeysAnOldFileHas) {
  TestVocabulary vocabulary = TestVocabulary::wordpiece();
  EXPECT_TRUE(vocabulary.load().adds_eos());
  EXPECT_EQ(cut(vocabulary, "", {.add_special = true}), "[CLS]|[SEP]|");
  vocabulary.keys["cls_token_id"] = int64_t{vocabulary.id("[CLS]")};
  vocabulary.keys["seperator_token_id"] = int64_t{vocabulary.id("[SEP]")};
  vocabulary.keys["bos_token_id"] = vocabulary.keys["eos_token_id"] = int64_t{0};
  vocabulary.keys["add_bos_token"] = vocabulary.keys["add_eos_token"] = false;
  vocabulary.keys["add_sep_token"] = true;
  EXPECT_EQ(cut(vocabulary, "a", {.add_special = true}), "[CLS]| a|[SEP]|");
}

TEST(WordPiece, MatchesAUserDefinedTokenAnywhere) {
  TestVocabulary vocabulary = TestVocabulary::wordpiece();
  vocabulary.add("▁<e>", kUserDefined);
  EXPECT_EQ(cut(vocabulary, "a<e>b"), " a|<e>| b|");
}

TEST(Unigram, TakesTheBestSumAndFusesUnknownCharacters) {
  const TestVocabulary vocabulary = TestVocabulary::unigram();
  EXPECT_EQ(cut(vocabulary, "abc"), " a|bc|");  // though " ab" is longer
  EXPECT_EQ(cut(vocabulary, "ab xyza z"), " ab| |<unk>|a| |<unk>|");
}

TEST(Unigram, SpacesFollowTheirKeys) {
  TestVocabulary vocabulary = TestVocabulary::unigram();
  EXPECT_EQ(cut(vocabulary, "  a \t b "), " a| |b|");
  EXPECT_EQ(cut(vocabulary, " \n "), "");
  vocabulary.keys["metaspace.prepend_scheme"] = "first";
  EXPECT_EQ(cut(vocabulary, "a</s>a", {.parse_control = true}), " a|</s>|a|");
  vocabulary.keys["add_space_prefix"] = false;
  EXPECT_EQ(cut(vocabulary, " a  a"), "a| a|");
  vocabulary.keys["remove_extra_whitespaces"] = false;
  EXPECT_EQ(cut(vocabulary, "a  a "), "a| | a| |");
}

TEST(Unigram, AppliesItsCharsmapToEachCluster) {
  const TestVocabulary vocabulary = TestVocabulary::unigram();
  EXPECT_EQ(cut(vocabulary,
                "ａ\x01\u3000e\u0301\xFF"
                "a"),
            " a| |é| a|");
  EXPECT_EQ(cut(vocabulary, "ａ\u0301"), " a|");  // The rule for its first character replaces a short cluster.
  EXPECT_EQ(cut(vocabulary, "ａ\u0301\u0301"), " a|<unk>|");
}

TEST(Unigram, ReadsACharsmapOfSignedBytes) {
  TestVocabulary vocabulary = TestVocabulary::unigram();
  for (int64_t& byte : std::get<Bytes>(vocabulary.keys["precompiled_charsmap"])) byte -= byte > 127 ? 256 : 0;
  EXPECT_EQ(cut(vocabulary, "ａ"), " a|");
}

TEST(Unigram, RefusesWhatIsDamaged) {
  const auto loading = [](const Bytes& charsmap) {
    TestVocabulary vocabulary = TestVocabulary::unigram();
    vocabulary.keys["precompiled_charsmap"] = charsmap;
    return [vocabulary] { vocabulary.load(); };
  };
  EXPECT_THAT(loading({4, 0}), IsRefused("precompiled_charsmap", "only 2 bytes"));
  EXPECT_THAT(loading({4, 0, 0, 256}), IsRefused("256 is not a byte"));
  EXPECT_THAT(loading({8, 0, 0, 0, 0, 0, 0, 0}), IsRefused("trie has 8 bytes"));
  EXPECT_THAT(loading({4, 0, 0, 0, 0, 4, 0, 0}), IsRefused("outside the trie"));
  EXPECT_THAT(loading(charsmap_of({{"a", "\xFF"}})), IsRefused("not UTF-8"));
  EXPECT_THAT(loading(charsmap_of({{"a", repeated("b", 257)}})), IsRefused("does not end"));
  Bytes cut_short = charsmap_of({{"a", "b"}});
  cut_short.pop_back();
  EXPECT_THAT(loading(cut_short), IsRefused("does not end"));
  cut_short.pop_back();
  EXPECT_THAT(loading(cut_short), IsRefused("no replacement"));

  for (const auto& [piece, problem] :
       {std::pair<std::string, const char*>{"\xC3", "not UTF-8"}, {repeated("a", 1025), "1024"}}) {
    TestVocabulary vocabulary = TestVocabulary::unigram();
    vocabulary.add(piece);
    EXPECT_THAT([&] { vocabulary.load(); }, IsRefused("ggml.tokens", problem));
  }
}

TEST(Unigram, AWordOfManyWindowsLosesNothing) {
  const Tokenizer tokenizer = TestVocabulary::unigram().load();
  EXPECT_EQ(joined(tokenizer, tokenizer.encode(repeated("abc", 30'000))), " " + repeated("a|bc|", 30'000));
  EXPECT_EQ(joined(tokenizer, tokenizer.encode(repeated("z", 90'000))), " |<unk>|");
  const std::string seamless = repeated("a", 90'001);  // "aa" spans every point
  EXPECT_EQ(tokenizer.decode(tokenizer.encode(seamless)), seamless);
}

TEST(EncoderTokenizers, OnlyTheCallerMakesASeparator) {
  EXPECT_EQ(cut(TestVocabulary::wordpiece(), "a[SEP]"), " a|[UNK]|[UNK]|[UNK]|");
  EXPECT_EQ(cut(TestVocabulary::wordpiece(), "a[SEP]", {.parse_control = true}), " a|[SEP]|");
  EXPECT_EQ(cut(TestVocabulary::unigram(), "a</s>a", {.add_special = true}), "<s>| a|<unk>|a|</s>|");
  EXPECT_EQ(cut(TestVocabulary::unigram(), "a</s>a", {.parse_control = true}), " a|</s>| a|");
}

TEST(EncoderTokenizers, JoinAPairEachInItsOwnWay) {
  const auto join = [](const TestVocabulary& vocabulary, std::string_view second) {
    const Tokenizer tokenizer = vocabulary.load();
    const TokenPair pair = tokenizer.join_pair(tokenizer.encode("a"), tokenizer.encode(second));
    return joined(tokenizer, pair.tokens) + std::to_string(pair.second);
  };
  EXPECT_EQ(join(TestVocabulary::wordpiece(), "ab"), "[CLS]| a|[SEP]| ab|[SEP]|3");
  EXPECT_EQ(join(TestVocabulary::wordpiece(), ""), "[CLS]| a|[SEP]|[SEP]|3");
  EXPECT_EQ(join(TestVocabulary::unigram(), "ab"), "<s>| a|</s>|</s>| ab|</s>|4");
  EXPECT_EQ(join(TestVocabulary::unigram(), ""), "<s>| a|</s>|</s>|</s>|4");
}

TEST(EncoderTokenizers, CanBeStoppedInTextThatGivesNoTokens) {
  for (const TestVocabulary& vocabulary : {TestVocabulary::wordpiece(), TestVocabulary::unigram()}) {
    const Tokenizer tokenizer = vocabulary.load();
    for (const char* part : {" ", "z", "\u0301", "\xFF"}) {
      TestSupervisor supervisor;
      supervisor.most_polls = 4;
      EXPECT_THROW(tokenizer.encode(repeated(part, 200'000)), TestSupervisor::Stopped) << part;
    }
  }
}

TEST(EncoderTokenizers, GiveUpOnATextFarBeyondTheContext) {
  const TokenLimit limit(512);
  EXPECT_THROW(TestVocabulary::wordpiece().load().encode(repeated(",", 4'000'000)), TooManyTokens);
  const Tokenizer unigram = TestVocabulary::unigram().load();
  TestSupervisor supervisor;
  supervisor.most_bytes = 3'000'000;
  EXPECT_THROW(unigram.encode(repeated("a", 4'000'000)), TooManyTokens);
}

}  // namespace
}  // namespace moraine::test::encoder_tokenizers_test
