#include "engine/sampler.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "engine/candidates.h"
#include "engine/logprobs.h"

namespace moraine::sampler_test {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::FloatEq;

std::vector<float> adjusted(Sampling settings, size_t prompt_tokens, const std::vector<TokenId>& sequence) {
  std::vector<float> logits = {4, -4, 2, 1};
  Sampler(std::move(settings), prompt_tokens).choose(logits, sequence, {});
  return logits;
}

TEST(SamplerTest, FrequencyAndPresenceCountGeneratedTokensOnly) {
  EXPECT_THAT(adjusted({.frequency_penalty = 0.5, .presence_penalty = 1}, 1, {3, 0, 0, 2}), ElementsAre(2, -4, 0.5, 1));
}

TEST(SamplerTest, RepeatPenaltyShrinksEachTokenInItsWindowOnce) {
  EXPECT_THAT(adjusted({.repeat_penalty = 2, .repeat_window = 3}, 4, {2, 0, 0, 1}), ElementsAre(2, -8, 2, 1));
  EXPECT_THAT(adjusted({.repeat_penalty = 2, .repeat_window = -1}, 4, {2, 0, 0, 1}), ElementsAre(2, -8, 1, 1));
}

TEST(SamplerTest, BiasDecidesAGreedyChoice) {
  std::vector<float> logits = {4, -4, 2};
  Sampler sampler({.temperature = 0, .logit_bias = {{1, 100}}}, 1);
  EXPECT_TRUE(sampler.adjusts_logits());
  EXPECT_EQ(sampler.choose(logits, std::vector{0}, {}), 1);
}

TEST(SamplerTest, ASeedFixesEachDrawAndDrawsDiffer) {
  const auto key = [](std::optional<uint64_t> seed, size_t length) {
    return Sampler({.seed = seed}, 1).next_draw(std::vector<TokenId>(length)).key;
  };
  EXPECT_EQ(key(7, 3), key(7, 3));
  EXPECT_NE(key(7, 3), key(7, 4));
  EXPECT_NE(key(7, 3), key(8, 3));
  EXPECT_NE(key(std::nullopt, 3), key(std::nullopt, 3));
}

std::vector<float> logits_of(std::vector<float> probabilities) {
  for (float& value : probabilities) value = 7 + std::log(value);
  return probabilities;
}

// The tokens that 500 draws give.
std::set<TokenId> drawn(Sampling settings, const std::vector<float>& row, Sampler::Restrictions restrictions = {}) {
  std::set<TokenId> tokens;
  for (uint64_t seed = 0; seed < 500; ++seed) {
    settings.seed = seed;
    Sampler sampler(settings, 1);
    EXPECT_TRUE(sampler.adjusts_logits() || sampler.needs_host());
    std::vector<float> logits = row;
    tokens.insert(sampler.choose(logits, std::vector{0}, restrictions));
  }
  return tokens;
}

TEST(SamplerTest, BansGiveWayOnlyWhenNoTokenWouldBeLeft) {
  EXPECT_THAT(drawn({.banned_tokens = {0}}, {0, 0, 0}), ElementsAre(1, 2));
  EXPECT_THAT(drawn({.banned_tokens = {0}, .allowed_tokens = {0, 2}}, {0, 0, 0}), ElementsAre(2));
  const std::array<uint64_t, 1> second = {0b010};
  EXPECT_THAT(drawn({.banned_tokens = {1}}, {0, 0, 0}, {second}), ElementsAre(1));
  EXPECT_THAT(drawn({.allowed_tokens = {2}}, {0, 0, 0}, {second}), ElementsAre(1));
  EXPECT_THAT(drawn({.banned_tokens = {0, 1, 2}}, {0, 0, 0}), ElementsAre(0, 1, 2));
}

// The entropy is 1.28, and the surprises are 0.92, 1.20, 1.61 and 2.30.
TEST(SamplerTest, TypicalSamplingTakesTokensByNearnessToTheEntropy) {
  const std::vector<float> row = logits_of({0.4, 0.3, 0.2, 0.1});
  EXPECT_THAT(drawn({.typical_p = 0.25}, row), ElementsAre(1));
  EXPECT_THAT(drawn({.typical_p = 0.45}, row), ElementsAre(1, 2));
  EXPECT_THAT(drawn({.typical_p = 0.55}, row), ElementsAre(0, 1, 2));
  EXPECT_THAT(drawn({.temperature = 0, .typical_p = 0.45}, row), ElementsAre(1));
}

// The standard deviation of the finite logits is 1.118.
TEST(SamplerTest, TopNSigmaIgnoresMaskedTokensAndTheTemperature) {
  const std::vector<float> row = {3, 2, 1, 0, -INFINITY};
  EXPECT_THAT(drawn({.top_n_sigma = 0.85}, row), ElementsAre(0));
  EXPECT_THAT(drawn({.temperature = 50, .top_n_sigma = 0.95}, row), ElementsAre(0, 1));
  EXPECT_THAT(drawn({.top_n_sigma = 1.8}, row), ElementsAre(0, 1, 2));
}

TEST(SamplerTest, XtcLeavesTheLeastLikelyOfTheTopChoices) {
  const std::vector<float> row = logits_of({0.4, 0.3, 0.2, 0.1});
  EXPECT_THAT(drawn({.xtc = {1, 0.15}}, row), ElementsAre(2, 3));
  EXPECT_THAT(drawn({.xtc = {1, 0.35}}, row), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(drawn({.top_k = 2, .xtc = {1, 0.35}}, row), ElementsAre(1));
  EXPECT_THAT(drawn({.temperature = 0, .xtc = {0.5, 0.15}}, row), ElementsAre(0, 2));
}

TEST(SamplerTest, TheHostsCutsAgreeWithADraws) {
  std::mt19937 random(1);
  for (uint64_t seed = 0; seed < 300; ++seed) {
    std::vector<float> logits(200);
    for (float& logit : logits) logit = std::normal_distribution<float>(0, 2)(random);
    // An XTC threshold above a half removes nothing, and still takes the host's path.
    Sampler sampler({.temperature = 1.5, .top_k = 50, .top_p = 0.8, .min_p = 0.1, .seed = seed, .xtc = {1, 0.9}}, 1);
    const TokenId expected = draw_token(logits, sampler.next_draw(std::vector{0}));
    EXPECT_EQ(sampler.choose(logits, std::vector{0}, {}), expected);
  }
}

std::vector<float> zipf(int size, double exponent) {
  std::vector<float> logits(size);
  for (int i = 0; i < size; ++i) logits[i] = static_cast<float>(-exponent * std::log(i + 1));
  return logits;
}

// With an exponent of 2, k is the square root of 2^bits / (1 - 1/1000).
TEST(CandidatesTest, MirostatsFirstVersionTakesKFromZipfsLaw) {
  std::vector<float> logits = zipf(1000, 2);
  Candidates candidates(logits);
  candidates.keep_by_zipf(9, 1);
  candidates.mask(logits);
  EXPECT_EQ(std::ranges::count_if(logits, [](float logit) { return std::isfinite(logit); }), 22);
}

TEST(SamplerTest, MirostatHoldsTheMeanSurpriseAtItsTarget) {
  constexpr int kTokens = 1000;
  for (const int version : {1, 2}) {
    for (const float tau : {2.0F, 4.0F}) {
      Sampler sampler({.seed = 1, .mirostat = {version, tau}}, 1);
      std::vector<TokenId> sequence = {0};
      double bits = 0;
      while (sequence.size() <= kTokens) {
        std::vector<float> logits = zipf(500, 1.1);
        sequence.push_back(sampler.choose(logits, sequence, {}));
        bits -= Logprobs(logits).of(sequence.back()).logprob / std::log(2.0);
      }
      // The errors sum to the change in mu over eta, and mu moves by a few bits.
      EXPECT_NEAR(bits / kTokens, tau, 0.05) << version;
    }
  }
}

// What each of the tokens a, b, c, d and ':' loses after `text`.
std::vector<float> dry_penalties(std::string_view text, const Sampling::Dry& settings) {
  constexpr std::string_view kLetters = "abcd:";
  std::vector<TokenId> sequence;
  for (const char letter : text) sequence.push_back(static_cast<TokenId>(kLetters.find(letter)));
  std::vector<float> logits(kLetters.size());
  Sampler sampler({.dry = settings}, sequence.size(), [&](TokenId token) { return kLetters.substr(token, 1); });
  sampler.choose(logits, sequence, {});
  for (float& logit : logits) logit = -logit;
  return logits;
}

TEST(SamplerTest, DryPenalisesTheTokenThatWouldExtendARepeat) {
  EXPECT_THAT(dry_penalties("abcdabc", {.multiplier = 3, .base = 2}), ElementsAre(0, 0, 0, 6, 0));
  EXPECT_THAT(dry_penalties("abcdabc", {.multiplier = 3, .allowed_length = 4}), ElementsAre(0, 0, 0, 0, 0));
  EXPECT_THAT(dry_penalties("abcdabc", {.multiplier = 3, .window = 6}), ElementsAre(0, 0, 0, 3, 0));
  EXPECT_THAT(dry_penalties("a:bcda:bc", {.multiplier = 3}), ElementsAre(0, 0, 0, 3, 0));
  EXPECT_THAT(dry_penalties("abccdabcc", {.multiplier = 3, .breakers = {"ab"}}), ElementsAre(0, 0, 0, 3, 0));
  EXPECT_THAT(dry_penalties("abc:abc", {.multiplier = 3}), ElementsAre(0, 0, 0, 0, 0));
}

TEST(SamplerTest, DryAgreesWithASearchOfEveryPlace) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::string text(1 + random() % 30, 'a');
    for (char& letter : text) letter = static_cast<char>('a' + random() % 2);
    std::vector<float> expected(5);
    for (size_t next = 1; next < text.size(); ++next) {
      size_t length = 0;
      while (length < next && text[next - 1 - length] == text[text.size() - 1 - length]) ++length;
      float& penalty = expected[text[next] - 'a'];
      if (length >= 2) penalty = std::max(penalty, static_cast<float>(std::pow(1.25, length - 2)));
    }
    EXPECT_EQ(dry_penalties(text, {.multiplier = 1, .base = 1.25}), expected) << text;
  }
}

TEST(LogprobsTest, AreTheLogSoftmaxBestFirst) {
  const std::vector<float> logits = {100 + std::log(0.25F), -INFINITY, 100 + std::log(0.5F), 100 + std::log(0.25F)};
  const Logprobs logprobs(logits);
  EXPECT_NEAR(logprobs.of(2).logprob, std::log(0.5), 1e-4);
  EXPECT_THAT(logprobs.of(1).logprob, FloatEq(-9999));
  const auto id = [](TokenId token) { return Field(&TokenLogprob::id, token); };
  EXPECT_THAT(logprobs.top(2), ElementsAre(id(2), id(0)));
  EXPECT_THAT(logprobs.top(9), ElementsAre(id(2), id(0), id(3), id(1)));
  EXPECT_THAT(logprobs.top(0), ElementsAre());
}

}  // namespace
}  // namespace moraine::sampler_test
