#include "experts/misses/miss_model.h"

#include <gmock/gmock.h>

namespace moraine::test::miss_model_test {
namespace {

// A layer of Qwen3-30B-A3B in Q4_K, beside a server's CPU and PCIe 5.
class Misses : public testing::Test {
 protected:
  static constexpr int kExperts = 128, kPerToken = 8;
  static constexpr uint64_t kMatrixBytes = 2048 * 768 * 9 / 16, kExpertBytes = 3 * kMatrixBytes;
  static constexpr ExpertPaces kPaces{
      .link = 55e9, .cpu_bytes = 100e9, .cpu_products = 1.7e12, .device_products = 50e12, .dense_products = 19e6};

  // The experts that it streams, or 0.
  int streamed(const MissModel& model, int rows, int fetchable = kExperts) const {
    const MissModel::Load load{layer, rows, kPerToken, kExperts};
    const MissModel::Stream best = model.best_stream(load);
    return MissModel::is_clearly_faster(best.seconds, model.dispatched_seconds(load, fetchable)) ? best.count : 0;
  }

  // Of one token's experts.
  static int fetched(const MissModel& model) {
    int taken = 0;
    while (taken < kPerToken && model.costs().link_takes(taken + 1, taken + 1, kPerToken - taken, kPerToken - taken)) {
      ++taken;
    }
    return taken;
  }

  GgufTensor tensor{.bytes = kExperts * kMatrixBytes};
  ExpertLayer layer{{.count = kExperts, .width = 2048, .hidden = 768}, {{{&tensor}, {&tensor}, {&tensor}}}};
};

TEST_F(Misses, ShortChunksAreClaimedMediumOnesSharedAndLongOnesStreamedWhole) {
  const MissModel model(kPaces, layer, true);
  EXPECT_EQ(streamed(model, 2), 0);
  EXPECT_EQ(streamed(model, 32), 0);
  EXPECT_THAT(streamed(model, 512), testing::AllOf(testing::Gt(kExperts / 2), testing::Lt(kExperts)));
  EXPECT_EQ(streamed(model, 4096), kExperts);
}

TEST_F(Misses, ForALongChunkOfUnpinnedExpertsManyCoresCopyAndFewCompute) {
  EXPECT_EQ(streamed(MissModel(kPaces, layer, false), 4096, 0), kExperts);
  ExpertPaces few = kPaces;
  few.cpu_bytes = 15e9;
  EXPECT_LT(streamed(MissModel(few, layer, false), 4096, 0), kExperts);
}

TEST_F(Misses, ASlowLinkOrDiskKeepsWorkOnTheCpu) {
  ExpertPaces slow = kPaces;
  slow.link = 3e9;
  EXPECT_EQ(fetched(MissModel(kPaces, layer, true)), 2);
  EXPECT_EQ(fetched(MissModel(slow, layer, true)), 0);
  EXPECT_LT(streamed(MissModel(slow, layer, false), 512, 0), kExperts / 4);

  slow = kPaces;
  slow.disk_seconds = 1 / 2e9;
  EXPECT_GT(streamed(MissModel(kPaces, layer, false), 512, 0), 0);
  EXPECT_EQ(streamed(MissModel(slow, layer, false), 512, 0), 0);
}

TEST_F(Misses, CostsFollowWhatIsMeasuredButNotOneStall) {
  MissModel model(kPaces, layer, true);
  model.observe_cpu(kExpertBytes, 6, 6, 1.0);
  EXPECT_LT(model.costs().cpu, 1.1 / kPaces.cpu_bytes);

  const auto run = [&](double cpu_bytes, double token_bytes, double link) {
    for (int layers = 0; layers < 300; ++layers) {
      model.observe_cpu(kExpertBytes, 6, 6, 6 * kExpertBytes / cpu_bytes);
      model.observe_cpu(kExpertBytes, 10, 100, kExpertBytes * (10 / cpu_bytes + 90 / token_bytes));
      model.observe_fetch(kExpertBytes, kExpertBytes / link);
    }
    EXPECT_NEAR(model.costs().cpu * cpu_bytes, 1, 0.01);
    EXPECT_NEAR(model.costs().cpu_token * token_bytes, 1, 0.01);
    EXPECT_NEAR(model.costs().link * link, 1, 0.01);
  };
  run(20e9, 300e9, 50e9);
  EXPECT_EQ(fetched(model), 6);
  run(100e9, 900e9, 5e9);
  EXPECT_EQ(fetched(model), 0);

  // The link is now never measured, and yet gets another try.
  for (int step = 0; step < 200; ++step) model.relax();
  EXPECT_GT(fetched(model), 0);
}

}  // namespace
}  // namespace moraine::test::miss_model_test
