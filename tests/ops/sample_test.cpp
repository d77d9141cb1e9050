#include "tests/ops/harness.h"

namespace moraine::test::sample_test {
namespace {

class Sample : public OpTest {
 protected:
  // A draw for each row.
  void check(const std::vector<float>& logits, std::vector<Draw> draws) {
    const size_t width = logits.size() / draws.size();
    std::vector<TokenId> expected;
    for (size_t row = 0; row < draws.size(); ++row) {
      draws[row].key = random();
      expected.push_back(draw_token(std::span(&logits[row * width], width), draws[row]));
    }
    const Array input = on_device(logits);
    const Array on_draws = on_device(draws);
    const Array tokens = on_device(std::vector<TokenId>(draws.size(), -1));
    backend().run(ops::Sample{tokens.data(), input.rows(static_cast<int>(width)), on_draws.data()});
    EXPECT_EQ(tokens.read(), expected) << "of " << width;
  }

  const std::vector<Draw> settings = {
      {0},       {1},           {0.7F, 40},      {5, 1},       {5, 3},     {3, 0, 0.3F}, {1, 0, 0.95F},
      {2, 0, 0}, {2, 20, 0.5F}, {4, 0, 1, 0.6F}, {1, 0, 1, 1}, {1e-6F, 5}, {1, 1 << 30}, {100, 9, 0.8F, 0.99F}};
};
MORAINE_OP_SUITE(Sample);

TEST_P(Sample, DrawsWhatTheHostDraws) {
  for (const int width : {1, 2, 37, 37, 37, 1000, 1000, 4099, 151936})
    check(normals(settings.size() * width), settings);
}

// A GPU lists the logits that may be among the top-k. Ties overfill that list, and a mask leaves it short.
TEST_P(Sample, TopKOfAWideRowWithManyTiesOrFewTokensLeft) {
  constexpr int kWidth = 70000;
  std::vector<float> logits = normals(3 * kWidth);
  for (int i = 0; i < kWidth; i += 9) logits[i] = 7;
  for (int i = kWidth; i < 2 * kWidth; ++i) logits[i] = i % 9001 == 0 ? logits[i] : -INFINITY;
  check(logits, {{1, 20}, {1, 40, 0.9F}, {50, 64, 0.9F}});
}

TEST_P(Sample, AMaskAndEditsChangeOnlyTheirOwnRowsAndTokens) {
  for (const int width : {1, 100, 40000}) {
    const Buffer host = backend().allocate_mapped(sizeof(uint64_t) * width + sizeof(LogitEdit) * width);
    const std::span mask(reinterpret_cast<uint64_t*>(host.get()), ceil_div(width, 64));
    std::ranges::generate(mask, [&] { return random() % 3 == 0 ? 0 : uint64_t{random()} << 32 | random(); });
    const std::span edits(reinterpret_cast<LogitEdit*>(mask.data() + width), ceil_div(width, 3));
    for (TokenId token = 0; LogitEdit & edit : edits) edit = {std::exchange(token, token + 3), 2, -0.5F};
    const auto count = static_cast<int>(edits.size());
    const Array adjustments =
        on_device<Adjustment>({{mask.data(), edits.data(), count}, {}, {mask.data()}, {nullptr, edits.data(), count}});

    std::vector<float> expected = normals(4 * size_t{1} * width);
    const Array logits = on_device(expected);
    backend().run(ops::AdjustLogits{logits.rows(width), adjustments.data()});
    for (int i = 0; i < 4 * width; ++i) {
      const int row = i / width, token = i % width;
      if (row % 3 == 0 && token % 3 == 0) expected[i] = expected[i] * (expected[i] > 0 ? 0.5F : 2) - 0.5F;
      if (row % 2 == 0 && (mask[token / 64] >> (token % 64)) % 2 == 0) expected[i] = -INFINITY;
    }
    EXPECT_TRUE(logits.read() == expected) << width;
  }
}

TEST_P(Sample, LikelihoodIsTheSoftmaxAtEachRowsToken) {
  for (const int width : {1, 40, 4100, 151936}) {
    std::vector<float> logits = normals(3 * size_t{1} * width);
    for (float& logit : logits) logit = 4 * logit + 200;  // too large to exponentiate
    const std::vector<TokenId> tokens = {0, width / 2, width - 1};
    std::vector<Near> expected;
    for (size_t row = 0; row < tokens.size(); ++row) {
      double sum = 0;
      for (int i = 0; i < width; ++i)
        sum += std::exp(double{logits[row * width + i]} - logits[row * width + tokens[row]]);
      expected.push_back({1 / sum, (64 + kSigmas * std::sqrt(width)) * kFloatRounding / sum});
    }
    const Array input = on_device(logits), out = poisoned(tokens.size());
    const Array on_tokens = on_device(tokens);
    backend().run(ops::Likelihood{out.data(), input.rows(width), on_tokens.data()});
    EXPECT_TRUE(all_near(out.read(), expected)) << "of " << width;
  }
}

TEST_P(Sample, KeepsTiesWithAThreshold) {
  for (const int width : {12, 12, 12, 300, 300, 5000}) {
    std::vector<float> logits = normals(settings.size() * width);
    for (float& logit : logits) logit = std::round(logit) - (width == 12 ? 1.0F : 0.0F);
    check(logits, settings);
  }
}

TEST_P(Sample, TellsNeighbouringFloatsApart) {
  for (const float sign : {1.0F, -1.0F}) {
    std::vector<float> logits(settings.size() * 200);
    for (float& logit : logits) logit = sign * (1 + 0x1p-23F * static_cast<float>(random() % 3000));
    check(logits, settings);
  }
}

TEST_P(Sample, LogitsThatAreNotFinite) {
  for (const float odd : {NAN, -INFINITY, INFINITY}) {
    std::vector<float> logits = normals(settings.size() * 50);
    for (size_t i = 0; i < logits.size(); i += 3) logits[i] = odd;
    check(logits, settings);
    check(std::vector<float>(logits.size(), odd), settings);
  }
}

}  // namespace
}  // namespace moraine::test::sample_test
