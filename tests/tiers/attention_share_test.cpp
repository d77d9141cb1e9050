#include "tiers/attention_share.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace moraine::attention_share_test {
namespace {

double between(std::mt19937& random, double low, double high) {
  return low * std::pow(high / low, std::uniform_real_distribution(0.0, 1.0)(random));
}

double best_seconds(const AttentionShare& share, AttentionShare::Load load) {
  double best = INFINITY;
  for (load.cpu_blocks = 0; load.cpu_blocks <= load.host_blocks; ++load.cpu_blocks)
    best = std::min(best, share.seconds(load));
  return best;
}

TEST(AttentionShare, NoOtherSplitIsFasterByMoreThanOneBlock) {
  std::mt19937 random(19);
  for (int trial = 0; trial < 2000; ++trial) {
    const AttentionPaces paces{1e-6, between(random, 1e-6, 1e-3), between(random, 1e-6, 1e-3),
                               between(random, 1e-6, 1e-2)};
    const AttentionShare share(paces);
    AttentionShare::Load load{1 + trial % 8, static_cast<int>(random() % 500), 1 + static_cast<int>(random() % 500)};
    const double alone = share.seconds(load);
    load.cpu_blocks = share.choose(load, load.host_blocks);
    ASSERT_LE(load.cpu_blocks, load.host_blocks);
    ASSERT_LE(share.seconds(load), alone);
    ASSERT_LE(share.seconds(load), best_seconds(share, load) + std::max(paces.link, load.rows * paces.cpu)) << trial;
  }
}

TEST(AttentionShare, MeasurementsCorrectAPlanThatIsFourTimesOff) {
  std::mt19937 random(19);
  for (int trial = 0; trial < 300; ++trial) {
    const AttentionPaces real{1e-6, between(random, 2e-5, 2e-4), between(random, 1e-5, 1e-4), 1e-4};
    const auto wrong = [&](double pace) { return pace * between(random, 0.25, 4); };
    AttentionShare share({wrong(real.vram), wrong(real.link), wrong(real.cpu), real.handoff});
    AttentionShare::Load load{.vram_blocks = 100, .host_blocks = 900};
    for (int step = 0; step < 40; ++step) {
      share.relax();
      load.cpu_blocks = share.choose(load, load.host_blocks);
      const double gpu = load.vram_blocks * real.vram + (load.host_blocks - load.cpu_blocks) * real.link;
      share.observe(load, gpu * between(random, 0.97, 1.03), load.cpu_blocks * real.cpu * between(random, 0.97, 1.03));
    }
    const AttentionShare truth(real);
    ASSERT_LE(truth.seconds(load), 1.1 * best_seconds(truth, load)) << trial;
  }
}

}  // namespace
}  // namespace moraine::attention_share_test
