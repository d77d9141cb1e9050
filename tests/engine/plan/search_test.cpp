// What the planner's search promises of speed.
#include <fmt/ranges.h>

#include "engine/plan/prediction.h"
#include "engine/plan/scratch.h"
#include "tests/engine/plan/random_plans.h"

namespace moraine::test::plan_test {
namespace {

constexpr uint32_t kSeeds = 300 / kSeedDivisor, kPart = std::min(kSeeds, 50U);

// Calls `check` for random models, machines and contexts that fit with every size on "auto".
void for_each_automatic_plan(uint32_t first, uint32_t count, const std::function<void(Case&, const Plan&)>& check) {
  uint32_t plans = 0;
  for (uint32_t seed = first; seed < first + count; ++seed) {
    Case c(seed);
    c.config = {};
    if (c.dice.one_in(2)) c.config.model.context = static_cast<int>(c.dice.between(1000, 300'000));
    for (Machine::Gpu& gpu : c.machine.gpus) {
      if (seed % 3 == 0) name_gpu(gpu, c.dice.pick({"RTX 3060", "RTX 4090", "H100"}), {});
    }
    SCOPED_TRACE(fmt::format("seed {}", seed));
    if (const std::optional<Plan> plan = c.plan_if_it_fits()) {
      ++plans;
      check(c, *plan);
    }
  }
  EXPECT_GT(plans, count / 2);
}

// Each instance takes a part of the seeds, so that they can run side by side.
class Search : public testing::TestWithParam<uint32_t> {};
INSTANTIATE_TEST_SUITE_P(Seeds, Search, testing::Range(0U, kSeeds, kPart));

std::string summary(const Plan& plan) {
  return fmt::format("\n{}\n{} sequences of {}", fmt::join(describe(plan), "\n"), plan.kv.slots, plan.kv.context);
}

// Sizes of every magnitude, and those that take all that "auto" left.
Settings sizes_by_hand(Case& c, const Plan& automatic) {
  const Plan::Budget gpu = automatic.has_gpu() ? automatic.gpus.front() : Plan::Budget{};
  const Plan::Budget& host = automatic.host;
  const uint64_t unused = host.left() + automatic.spare_for_requests;
  const auto any = [&](uint64_t most) { return c.dice.between(1e5, static_cast<double>(most + kMiB)); };
  Settings settings = {"kv.vram=0",
                       fmt::format("kv.vram={}", any(gpu.capacity)),
                       fmt::format("experts.vram={}", any(gpu.capacity)),
                       fmt::format("experts.vram={}", gpu.capacity - gpu.dense - gpu.scratch / 2),
                       fmt::format("gpu.dense={}", any(gpu.capacity)),
                       "kv.host=0",
                       fmt::format("kv.host={}", any(host.capacity)),
                       fmt::format("experts.host={}", host.capacity / 100 * c.dice.pick({50, 80, 90})),
                       fmt::format("kv.host={}", host.kv + unused),
                       fmt::format("experts.host={}", host.experts + unused),
                       "kv.disk=0",
                       "server.parallel=1"};
  const int layers = c.model.outline.shape.layers;
  if (c.machine.gpus.size() == 2) {
    const auto first = static_cast<int>(c.dice.between(1, layers + 1));
    settings.push_back(fmt::format("gpu.layers=[{},{}]", layers - first, first));
  }
  return settings;
}

// Returns whether the setting fits.
bool expect_no_faster_by_hand(Case& c, const Plan& automatic, const std::string& setting) {
  const std::optional<Plan> by_hand = c.plan_if_it_fits({setting});
  if (!by_hand) return false;
  SCOPED_TRACE(setting + summary(*by_hand) + summary(automatic));
  EXPECT_LE(by_hand->predicted.overall, 1.05 * automatic.predicted.overall);
  EXPECT_LE(by_hand->predicted.mean_decode, 1.05 * automatic.predicted.mean_decode);
  return true;
}

TEST_P(Search, NoHandSetSizeIsFasterThanAuto) {
  uint32_t compared = 0;
  for_each_automatic_plan(GetParam(), kPart, [&](Case& c, const Plan& automatic) {
    for (const std::string& setting : sizes_by_hand(c, automatic)) {
      if (expect_no_faster_by_hand(c, automatic, setting)) ++compared;
    }
  });
  EXPECT_GT(compared, 4 * kPart);
}

// The first two need experts in VRAM ahead of dense weights, and the last a long chunk with little KV beside it.
TEST(HardSizes, AreNoFasterThanAuto) {
  for (const auto& known : {std::pair(12257U, "experts.vram=628754786"), std::pair(42674U, "gpu.dense=3350122"),
                            std::pair(12277U, "kv.vram=173866949")}) {
    for_each_automatic_plan(known.first, 1, [&](Case& c, const Plan& automatic) {
      EXPECT_TRUE(expect_no_faster_by_hand(c, automatic, known.second));
    });
  }
}

// The overall speed is compared to three digits, which is as many as a plan shows.
void expect_no_slower_with_more_memory(Case& c, const Plan& first) {
  Plan before = first;
  const auto grow = [&](uint64_t& bytes) { bytes += c.dice.between(1e7, 1e7 + static_cast<double>(bytes)); };
  for (const std::string_view memory : {"RAM", "VRAM", "disk"}) {
    if (memory == "RAM") grow(c.machine.host.memory);
    if (memory == "VRAM" && !c.machine.gpus.empty()) grow(c.machine.gpus.back().memory);
    if (memory == "disk") grow(c.machine.disk.free);
    const std::optional<Plan> after = c.plan_if_it_fits();
    ASSERT_TRUE(after.has_value()) << "with more " << memory;
    SCOPED_TRACE(fmt::format("with more {}{}\nthan{}", memory, summary(*after), summary(before)));
    EXPECT_GE(after->predicted.overall, 0.999 * before.predicted.overall);
    EXPECT_GE(after->predicted.mean_decode, 0.96 * before.predicted.mean_decode);
    before = *after;
  }
}

TEST_P(Search, MoreMemoryNeverMakesAPlanSlower) {
  for_each_automatic_plan(GetParam(), kPart, expect_no_slower_with_more_memory);
}

// Their best plans have a split far from the even one, cards that are not the fastest or the largest, or passes where
// the leanest plan has no use for them. Others must forgo buffers for prompts, or keep RAM for the disk tier's index.
// The last two must leave a small second card unused.
class HardSearch : public testing::TestWithParam<uint32_t> {};
INSTANTIATE_TEST_SUITE_P(Seeds, HardSearch, testing::Values(650, 3699, 5859, 6987, 6819, 10731, 21611, 40134, 40906));

TEST_P(HardSearch, IsNoSlowerWithMoreMemory) {
  for_each_automatic_plan(GetParam(), 1, expect_no_slower_with_more_memory);
}

TEST(AutomaticKv, DoesNotGoToDiskWhileRamIsIdle) {
  uint32_t spilling = 0;
  // Few seeds spill, so a sanitizer's share is a range in which some do.
  const auto [first, count] = kSeedDivisor == 1 ? std::pair(0U, 400U) : std::pair(50U, 50U);
  for_each_automatic_plan(first, count, [&](const Case&, const Plan& plan) {
    if (plan.kv.device_blocks() + plan.kv.host_blocks >= plan.format.blocks_for(plan.kv.context)) return;
    ++spilling;
    EXPECT_LE(plan.host.left(), plan.host.capacity / 16 + plan.format.bytes() + 128 * kMiB) << summary(plan);
  });
  EXPECT_GT(spilling, 10 / kSeedDivisor);
}

}  // namespace
}  // namespace moraine::test::plan_test
