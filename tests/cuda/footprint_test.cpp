#include "cuda/footprint.h"

#include <gtest/gtest.h>

#include <random>

#include "cuda/loader.h"
#include "tests/cuda/simulated.h"

namespace moraine::test::footprint_test {
namespace {

TEST(Footprint, ThePlannersBoundCoversTheWorkspace) {
  const auto gpu = open_cuda_backend(0, simulated_module());
  std::mt19937 random(6);
  // Small and large values are equally likely.
  const auto up_to = [&](int most) {
    return static_cast<int>(std::pow(most + 1, std::uniform_real_distribution(0.0, 1.0)(random)));
  };
  for (int trial = 0; trial < 20000; ++trial) {
    OpLimits limits{.rows = up_to(16384),
                    .context = up_to(1 << 24),
                    .width = 8 * up_to(2048),
                    .heads = up_to(256),
                    .head_size = 8 * up_to(KvLayout::kMaxLatentSize / 8),
                    .vocabulary = up_to(1 << 18),
                    .experts = up_to(Routes::kMaxExperts),
                    .experts_per_token = up_to(Routes::kMaxPerToken),
                    .expert_hidden = 8 * up_to(2048),
                    .indexer_count = up_to(IndexerTopK::kMaxCount)};
    limits.sequences = up_to(std::min(limits.rows, 256));
    limits.input_cols = std::max({limits.width, limits.expert_hidden, 8 * up_to(8192)});
    limits.pass_rows = trial % 3 == 0 ? up_to(1 << 16) : 0;
    limits.head_inputs = trial % 5 < 2 ? limits.heads * limits.head_size : 0;
    limits.indexer_keys = trial % 2 == 0 ? limits.context : 0;
    ASSERT_LE(gpu->workspace_bytes(limits), cuda::workspace_bound(limits)) << "trial " << trial;
  }
}

}  // namespace
}  // namespace moraine::test::footprint_test
