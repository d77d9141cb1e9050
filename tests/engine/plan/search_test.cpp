// What the planner's search promises of speed.
#include <fmt/ranges.h>

#include "engine/plan/known_gpus.h"
#include "engine/plan/prediction.h"
#include "engine/plan/scratch.h"
#include "tests/engine/plan/random_plans.h"

namespace moraine::test::plan_test {
namespace {

constexpr uint32_t kSearches = 300;

// Calls `check` for random models, machines and contexts that fit with every size on "auto".
void for_each_automatic_plan(uint32_t cases, const std::function<void(Case&, const Plan&)>& check) {
  uint32_t plans = 0;
  for (uint32_t seed = 0; seed < cases; ++seed) {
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
  EXPECT_GT(plans, cases / 2);
}

std::string summary(const Plan& plan) {
  return fmt::format("\n{}\n{} sequences of {}", fmt::join(describe(plan), "\n"), plan.kv.slots, plan.kv.context);
}

// A size that eats the RAM which "auto" leaves to the rest of the machine is another matter, and is not tried.
TEST(Search, NoHandSetSizeDecodesFasterThanAuto) {
  int compared = 0;
  for_each_automatic_plan(kSearches, [&](Case& c, const Plan& automatic) {
    const uint64_t vram = automatic.has_gpu() ? automatic.gpus.front().capacity : 0;
    const uint64_t ram = c.machine.host.memory;
    const uint64_t free_vram = automatic.has_gpu() ? vram - automatic.gpus[0].dense - automatic.gpus[0].scratch / 2 : 0;
    const auto any = [&](uint64_t most) { return c.dice.between(1e5, static_cast<double>(most + kMiB)); };
    const Settings settings = {"kv.vram=0",
                               fmt::format("kv.vram={}", any(vram)),
                               fmt::format("experts.vram={}", any(vram)),
                               fmt::format("experts.vram={}", free_vram),
                               fmt::format("gpu.dense={}", any(vram)),
                               "kv.host=0",
                               fmt::format("kv.host={}", any(ram)),
                               fmt::format("experts.host={}", ram / 100 * c.dice.pick({50, 80, 90})),
                               "kv.disk=0",
                               "server.parallel=1"};
    for (const std::string& setting : settings) {
      const std::optional<Plan> by_hand = c.plan_if_it_fits({setting});
      const bool takes_headroom = by_hand && setting.starts_with("experts.host") &&
                                  by_hand->host.left() + by_hand->spare_for_requests < ram / 32;
      if (!by_hand || takes_headroom) continue;
      ++compared;
      EXPECT_LE(by_hand->predicted.decode, 1.05 * automatic.predicted.decode)
          << setting << summary(*by_hand) << summary(automatic);
    }
  });
  EXPECT_GT(compared, 600);
}

// Sizes come in whole experts, layers and chunks, whose rounding is allowed half a percent. Beyond that, decode may
// only give way to faster prompts or a longer context, and only within the search's margin.
TEST(Search, MoreMemoryNeverMakesAPlanSlower) {
  for_each_automatic_plan(kSearches, [](Case& c, const Plan& first) {
    Plan before = first;
    const auto grow = [&](uint64_t& bytes) { bytes += c.dice.between(1e7, 1e7 + static_cast<double>(bytes)); };
    for (const std::string_view memory : {"RAM", "VRAM", "disk"}) {
      if (memory == "RAM") grow(c.machine.host.memory);
      if (memory == "VRAM" && !c.machine.gpus.empty()) grow(c.machine.gpus.back().memory);
      if (memory == "disk") grow(c.machine.disk.free);
      const std::optional<Plan> after = c.plan_if_it_fits();
      ASSERT_TRUE(after.has_value()) << "with more " << memory;
      SCOPED_TRACE(fmt::format("with more {}{}\nthan{}", memory, summary(*after), summary(before)));
      const double decode = after->predicted.decode / before.predicted.decode;
      EXPECT_GE(decode, 0.96);
      EXPECT_TRUE(decode >= 0.995 || after->kv.context > before.kv.context ||
                  after->predicted.first_token_seconds < before.predicted.first_token_seconds)
          << decode;
      before = *after;
    }
  });
}

TEST(Search, KvDoesNotGoToDiskWhileRamIsIdle) {
  int spilling = 0;
  for_each_automatic_plan(kSearches, [&](const Case&, const Plan& plan) {
    if (plan.kv.device_blocks() + plan.kv.host_blocks >= plan.format.blocks_for(plan.kv.context)) return;
    ++spilling;
    EXPECT_LE(plan.host.left(), plan.host.capacity / 16 + plan.format.bytes() + 128 * kMiB) << summary(plan);
  });
  EXPECT_GT(spilling, 10);
}

TEST(KnownGpus, AreFoundAsPeopleAndDriversWriteThem) {
  const auto found = [](std::string_view name) {
    const KnownGpu* gpu = find_known_gpu(name);
    return gpu == nullptr ? "" : gpu->name;
  };
  for (const char* name : {"4090", "rtx4090", "RTX-4090", "NVIDIA GeForce RTX 4090"}) EXPECT_EQ(found(name), "4090");
  EXPECT_EQ(found("RTX 4070Ti SUPER"), "4070 Ti Super");
  EXPECT_EQ(found("NVIDIA A100-SXM4-40GB"), "A100 40GB");
  EXPECT_EQ(found("NVIDIA A100 80GB PCIe"), "A100");
  EXPECT_EQ(found("NVIDIA L40S"), "L40S");
  EXPECT_EQ(found("NVIDIA GH200 480GB"), "GH200");
  EXPECT_EQ(found("NVIDIA RTX PRO 6000 Blackwell Workstation Edition"), "PRO 6000");
  for (const char* name : {"", "40900", "RTX 4090 Laptop GPU", "A1000", "Radeon 7900 XTX"})
    EXPECT_EQ(found(name), "") << name;
}

}  // namespace
}  // namespace moraine::test::plan_test
