#include "engine/divergence.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

namespace moraine {
namespace {

std::vector<double> softmax(const std::vector<float>& logits) {
  std::vector<double> shares(logits.begin(), logits.end());
  for (double& share : shares) share = std::exp(share);
  const double sum = std::reduce(shares.begin(), shares.end());
  for (double& share : shares) share /= sum;
  return shares;
}

// With a spread of 6, most tokens are too unlikely to be kept.
TEST(Divergence, IsTheSumOverTheWholeVocabulary) {
  constexpr int kVocabulary = 5000, kPositions = 20;
  for (const float spread : {1.0F, 6.0F}) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    Divergence divergence(testing::TempDir(), kVocabulary);
    std::vector<std::vector<float>> rows;
    double expected = 0;
    for (int position = 0; position < kPositions; ++position) {
      std::vector<float> reference(kVocabulary);
      for (float& logit : reference) logit = spread * normal(random);
      divergence.add_reference(reference);
      for (float& logit : rows.emplace_back(reference)) logit += 0.3F * normal(random);
      const std::vector<double> p = softmax(reference), q = softmax(rows.back());
      for (int token = 0; token < kVocabulary; ++token)
        expected += p[token] * std::log(p[token] / q[token]) / kPositions;
    }
    divergence.rewind();
    for (const std::vector<float>& row : rows) divergence.compare(row);
    EXPECT_NEAR(divergence.mean(), expected, expected / 1000);
  }
}

}  // namespace
}  // namespace moraine
