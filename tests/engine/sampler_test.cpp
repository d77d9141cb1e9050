#include "engine/sampler.h"

#include <gmock/gmock.h>

#include "engine/logprobs.h"

namespace moraine {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::FloatEq;

std::vector<float> adjusted(Sampling settings, size_t prompt_tokens, const std::vector<TokenId>& sequence) {
  std::vector<float> logits = {4, -4, 2, 1};
  Sampler(std::move(settings), prompt_tokens).choose(logits, sequence);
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
  EXPECT_EQ(sampler.choose(logits, std::vector{0}), 1);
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
}  // namespace moraine
