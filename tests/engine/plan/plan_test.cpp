#include "engine/plan/plan.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "core/units.h"
#include "engine/loading.h"
#include "engine/plan/placement.h"
#include "engine/plan/scratch.h"
#include "io/config/config_file.h"
#include "tests/engine/plan/random_plans.h"
#include "tiers/disk/disk_store.h"

namespace moraine::test::plan_test {
namespace {

void expect_within_capacities(const Case& c, const Plan& plan) {
  EXPECT_LE(plan.host.used(), c.file.memory);
  EXPECT_LE(plan.disk.used(), c.machine.disk.fault.empty() ? c.file.disk_free : 0);
  const bool cuda = plan.choice.kind == DeviceKind::kCuda;
  for (size_t i = 0; i < plan.choice.gpus.size(); ++i) {
    EXPECT_LE(plan.gpus[i].used(), c.config.gpu.memory.resolve(0).value_or(UINT64_MAX));
    EXPECT_LE(plan.gpus[i].used(), cuda ? c.file.gpus.at(plan.choice.gpus[i].ordinal).memory.value_or(0)
                                        : emulated_size(c.config, c.file.memory));
  }
}

// With the KV cache at its largest.
Plan::Budget all_gpus(const Plan& plan) {
  Plan::Budget all;
  for (int place = 0; place < std::ssize(plan.gpus); ++place) {
    all.capacity = std::max(all.capacity, plan.gpus[place].capacity);
    all.dense += plan.gpus[place].dense;
    all.kv += plan.gpus[place].kv + plan.lendable(place);
    EXPECT_LE(plan.lendable(place), plan.gpus[place].experts);
  }
  return all;
}

// The budgets are only worth checking if they pay for all that is loaded.
void expect_everything_placed(const Case& c, const Plan& plan) {
  const Plan::Budget device = all_gpus(plan);
  EXPECT_EQ(device.dense + plan.host.dense, c.model.outline.dense_bytes);
  EXPECT_EQ(device.kv, plan.kv.vram_blocks * plan.format.bytes());
  EXPECT_EQ(plan.host.kv, plan.kv.host_blocks * plan.format.bytes());
  EXPECT_GE(DiskStore::slots_in(plan.disk.kv, plan.format), plan.kv.disk_blocks);
  EXPECT_GE(plan.host.scratch, plan.kv.host_scratch(plan.format));
  EXPECT_GE(plan.kv.context, 1);
  EXPECT_LE(plan.kv.context, plan.kv.longest_context(plan.format));
  EXPECT_GE(plan.limits.rows, plan.kv.slots);
  EXPECT_GE(plan.experts_in_vram() + plan.host.experts + plan.experts_on_disk, c.model.outline.expert_bytes());
  EXPECT_LE(plan.experts_in_vram(), c.model.outline.expert_bytes());
  for (const double speed : {plan.predicted.decode, plan.predicted.prefill}) {
    EXPECT_TRUE(std::isfinite(speed) && speed > 0) << speed;
  }
}

void expect_settings_obeyed(const Case& c, const Plan& plan) {
  const Config& config = c.config;
  const auto expect_blocks = [&](const Size& size, const Plan::Budget& budget) {
    if (const auto bytes = size.resolve(budget.capacity)) {
      EXPECT_EQ(budget.kv, *bytes - *bytes % plan.format.bytes());
    }
  };
  expect_blocks(config.kv.host, plan.host);
  if (plan.has_gpu()) expect_blocks(config.kv.vram, all_gpus(plan));
  if (const auto bytes = config.kv.disk.resolve(plan.disk.capacity)) {
    EXPECT_LE(plan.disk.kv, *bytes);
    EXPECT_GT(DiskStore::capacity_for(plan.kv.disk_blocks + 1, plan.format), *bytes);
  }

  // Experts take a size whole, unless the model has fewer or the rest is too small for one.
  const auto layers = c.model.outline.layers;
  const uint64_t largest = layers.empty() ? 0 : layers[std::min<size_t>(1, layers.size() - 1)].expert_bytes();
  for (const Plan::Budget& gpu : plan.gpus) {
    EXPECT_LE(gpu.experts, config.experts.vram.resolve(gpu.capacity).value_or(UINT64_MAX));
  }
  for (const Plan::Partition& partition :
       plan.has_gpu() ? std::span(plan.partitions) : std::span<const Plan::Partition>()) {
    const Plan::Budget& gpu = plan.gpus[partition.place];
    const uint64_t own = bytes_of(c.model.outline.layers_in(partition.layers));
    EXPECT_GE(gpu.experts + largest, std::min(config.experts.vram.resolve(gpu.capacity).value_or(0), own));
    const uint64_t norms = 256 + uint64_t{8} * c.model.outline.shape.width * partition.layers.layers();
    EXPECT_LE(gpu.dense, std::max(config.gpu.dense.resolve(gpu.capacity).value_or(UINT64_MAX), norms));
  }
  if (const auto bytes = config.experts.host.resolve(plan.host.capacity)) {
    EXPECT_LE(plan.host.experts, *bytes);
    EXPECT_TRUE(plan.experts_on_disk == 0 || plan.host.experts + largest >= *bytes);
  }

  EXPECT_EQ(plan.kv.context,
            config.model.context.value_or(std::min(plan.kv.context, c.model.outline.shape.trained_context)));
  EXPECT_EQ(plan.kv.slots, config.server.parallel.value_or(plan.kv.slots));
  EXPECT_EQ(plan.threads, config.cpu.threads.value_or(c.file.cores));
  EXPECT_EQ(plan.has_gpu(), config.gpu.devices ? !config.gpu.devices->empty() : !c.file.gpus.empty());
}

constexpr uint32_t kCases = 1200 / kSeedDivisor;

// Calls `check` for each random case that fits.
void for_each_plan(const std::function<void(Case&, const Plan&)>& check) {
  uint32_t plans = 0;
  for (uint32_t seed = 0; seed < kCases && !testing::Test::HasFailure(); ++seed) {
    Case c(seed);
    SCOPED_TRACE(c.label);
    if (const auto plan = c.plan_if_it_fits()) {
      ++plans;
      check(c, *plan);
    }
  }
  EXPECT_TRUE(plans > kCases / 4 || testing::Test::HasFailure()) << "only " << plans << " cases fit";
}

TEST(RandomPlans, HoldEverythingWithinEveryCapacityAndObeyTheSettings) {
  for_each_plan([](const Case& c, const Plan& plan) {
    expect_within_capacities(c, plan);
    expect_everything_placed(c, plan);
    expect_settings_obeyed(c, plan);
  });
}

TEST(RandomPlans, AreTheSameWithTheirNotes) {
  size_t notes = 0;
  for (uint32_t seed = 0; seed < 300 / kSeedDivisor; ++seed) {
    const Case c(seed);
    const std::optional<Plan> bare = c.plan_if_it_fits();
    if (!bare) continue;
    const Plan noted = make_plan(c.model.outline, c.machine, c.config);
    EXPECT_EQ(describe(noted), describe(*bare)) << c.label;
    notes += noted.notes.size() - bare->notes.size();
  }
  EXPECT_GT(notes, 0);
}

TEST(RandomPlans, GiveRequestsWhatAFullContextNeedsAndMoreIfItIsSpare) {
  for_each_plan([](const Case& c, const Plan& plan) {
    const ClientRoom room = client_room(plan);
    EXPECT_GE(plan.host.scratch, host_scratch(c.model.outline, plan));
    EXPECT_GT(host_scratch(c.model.outline, plan), room.request_bytes);
    EXPECT_GE(room.request_bytes, std::min({uint64_t{256} * plan.kv.context, plan.host.capacity / 8, kGiB}));
    EXPECT_TRUE(room.request_bytes >= 128 * kMiB || plan.host.left() < 64 * kMiB);
  });
}

TEST(RandomPlans, PayForThePageTablesOfWhatTheyPin) {
  uint32_t large = 0;
  for_each_plan([&](const Case& c, const Plan& plan) {
    if (plan.choice.kind != DeviceKind::kCuda) return;
    if (!plan.choice.gpus.front().pin_refusal.empty()) {
      EXPECT_NE(plan.host_mode(), HostMode::kPinned);
      EXPECT_GT(plan.kv.device_blocks(), 0);
      return;
    }
    const uint64_t pinned = plan.host.kv + (plan.host_mode() == HostMode::kPinned ? plan.host.experts : 0);
    large += static_cast<uint32_t>(pinned > 16 * kGiB);
    // The same plan for a driver that charges nothing.
    Plan free = plan;
    free.pin_allowance = 0;
    free.choice.gpus.front().pin_refusal = "none is counted";
    EXPECT_GE(plan.gpus[0].scratch, device_scratch(c.model.outline, free, free.partitions.back()) + pinned / 512);
    EXPECT_GE(plan.host.scratch, host_scratch(c.model.outline, free) + pinned / 128);
    for (const int place : plan.secondary_gpus()) {
      EXPECT_GE(plan.gpus[place].scratch, secondary_scratch(free, plan.choice.gpus[place]) + pinned / 512);
    }
  });
  EXPECT_GE(large, 10 / kSeedDivisor);
}

TEST(RandomPlans, StillFitWithMoreMemory) {
  for_each_plan([](Case& c, const Plan&) {
    // A share grows with its memory, and with a disk's share so does the index in RAM.
    if (std::ranges::any_of(c.settings, [](const std::string& setting) { return setting.ends_with('%'); })) return;
    const auto grow = [&](uint64_t& bytes) { bytes += c.dice.between(1e3, 1e11); };
    grow(c.machine.host.memory);
    EXPECT_NO_THROW(c.plan()) << "with more RAM";
    for (Machine::Gpu& gpu : c.machine.gpus) grow(gpu.memory);
    EXPECT_NO_THROW(c.plan()) << "with more VRAM";
    grow(c.machine.disk.free);
    EXPECT_NO_THROW(c.plan()) << "with more disk";
  });
}

// Small steps find the sizes at which a plan starts to use another memory. The last seeds have such a step.
TEST(RandomPlans, StillFitWithALittleMoreMemory) {
  std::vector<uint32_t> seeds(2000 / kSeedDivisor);
  std::iota(seeds.begin(), seeds.end(), 0);
  seeds.insert(seeds.end(), {41512, 49488, 78665, 90941, 102389, 102566, 112425, 115775});
  uint32_t steps = 0;
  for (const uint32_t seed : seeds) {
    Case c(seed);
    Config config;
    c.machine.gpus.resize(std::min<size_t>(c.machine.gpus.size(), 2));
    if (c.dice.one_in(2)) config.model.context = static_cast<int>(c.dice.between(1000, 300'000));
    const auto grow = [&](uint64_t& bytes) { bytes += c.dice.between(1e6, 1e7 + static_cast<double>(bytes) / 3); };
    bool fitted = can_place(c.model.outline, c.machine, config);
    for (int step = 0; step < 12; ++step) {
      if (step % 3 == 0) grow(c.machine.host.memory);
      if (step % 3 == 1 && !c.machine.gpus.empty()) grow(c.machine.gpus.back().memory);
      if (step % 3 == 2) grow(c.machine.disk.free);
      const bool fits = can_place(c.model.outline, c.machine, config);
      ASSERT_TRUE(fits || !fitted) << "seed " << seed << ", step " << step;
      steps += static_cast<uint32_t>(std::exchange(fitted, fits));
    }
  }
  EXPECT_GT(steps, 6 * seeds.size());
}

// Cards that differ in all that a real machine's may, and often only in one thing.
std::vector<Machine::Gpu> random_cards(Case& c) {
  const auto dense = static_cast<double>(c.model.outline.dense_bytes + kGiB);
  std::vector<Machine::Gpu> cards;
  for (int left = c.dice.pick({2, 3, 5}); left > 0; --left) {
    const bool is_twin = !cards.empty() && c.dice.one_in(2);
    const uint64_t memory = is_twin ? cards.back().memory : c.dice.between(dense / 2, dense * 8);
    Machine::Gpu& card = cards.emplace_back(idle_gpu(static_cast<int>(cards.size()), memory, c.dice.one_in(3)));
    card.link = {c.dice.pick({6e9, 25e9}), Rate::Source::kGiven};
    if (c.dice.one_in(8)) card.fault = "it fails its self-test";
    if (c.dice.one_in(8)) card.pin_refusal = "it cannot pin";
  }
  return cards;
}

// All that a plan decides, or why there is none, without the cards' ordinals.
std::string decisions(const std::function<Plan()>& make) {
  try {
    const Plan plan = make();
    std::string text =
        fmt::format("{} rows, {} sequences of {} tokens, {} and {} tok/s, RAM {}", plan.limits.rows, plan.kv.slots,
                    plan.kv.context, plan.predicted.decode, plan.predicted.prefill, plan.host.used());
    for (size_t place = 0; place < plan.choice.gpus.size(); ++place) {
      const Plan::Budget& gpu = plan.gpus[place];
      if (gpu.used() == 0) continue;
      text += fmt::format("; GPU {} {} {} {} {}", gpu.capacity, gpu.dense, gpu.kv, gpu.experts, gpu.scratch);
    }
    return text;
  } catch (const DoesNotFit& refusal) {
    return fmt::format("refused with {} settings: {}", refusal.settings().size(), refusal.reason());
  }
}

void swap_two_cards(std::vector<Machine::Gpu>& cards, Dice& dice) {
  const size_t first = dice.pick({0, 1}), second = dice.between(1, static_cast<double>(cards.size()));
  std::swap(cards[first], cards[second]);
  std::swap(cards[first].ordinal, cards[second].ordinal);
}

TEST(RandomPlans, DoNotDependOnTheOrderOfTheCards) {
  uint32_t fitting = 0;
  for (uint32_t seed = 0; seed < kCases / 6 && !HasFailure(); ++seed) {
    Case c(seed);
    SCOPED_TRACE(c.label);
    c.config.gpu.devices.reset();
    c.machine.gpus = random_cards(c);
    const std::string listed = decisions([&] { return c.plan(); });
    fitting += listed.starts_with("refused") ? 0 : 1;
    for (int swaps = 0; swaps < 3; ++swaps) {
      swap_two_cards(c.machine.gpus, c.dice);
      EXPECT_EQ(decisions([&] { return c.plan(); }), listed);
    }
  }
  EXPECT_GT(fitting, 40 / kSeedDivisor);
}

// A machine whose cards show what other processes hold of them, and their faults, only once they are opened.
struct Driver {
  Plan plan(const ModelOutline& model, Machine machine) {
    opened.clear();
    machine.gpus.clear();
    for (const Machine::Gpu& card : cards) machine.gpus.push_back(unopened_gpu(card.ordinal, total));
    return plan_with_open_gpus(model, machine, {}, [&](int ordinal) {
      machine.gpus[ordinal] = cards[ordinal];
      return opened.insert(ordinal).second;
    });
  }

  uint64_t total = 0;  // of every card
  std::vector<Machine::Gpu> cards;
  std::set<int> opened;
};

TEST(RandomPlans, FindTheBestCardAmongThoseThatLookAlike) {
  uint32_t fitting = 0;
  for (uint32_t seed = 0; seed < kCases / 12 && !HasFailure(); ++seed) {
    Case c(seed);
    SCOPED_TRACE(seed);
    Driver driver{.cards = random_cards(c)};
    driver.total = std::ranges::max(driver.cards, {}, &Machine::Gpu::memory).memory + kGiB;
    c.machine.gpus = driver.cards;
    const std::string known = decisions([&] { return make_plan(c.model.outline, c.machine, {}); });
    fitting += known.starts_with("refused") ? 0 : 1;
    for (int swaps = 0; swaps < 3; ++swaps) {
      swap_two_cards(driver.cards, c.dice);
      EXPECT_EQ(decisions([&] { return driver.plan(c.model.outline, c.machine); }), known);
    }
  }
  EXPECT_GT(fitting, 20 / kSeedDivisor);
}

TEST(Plan, LeavesIdleCardsClosedThatItDoesNotNeed) {
  Case c(0);
  c.machine.host.memory = 64 * kGiB;
  Driver driver{.total = 4096 * kGiB};
  for (int ordinal = 0; ordinal < 4; ++ordinal) driver.cards.push_back(idle_gpu(ordinal, driver.total));
  driver.cards[0].memory /= 2;
  EXPECT_EQ(driver.plan(c.model.outline, c.machine).choice.number(0), 1);
  EXPECT_THAT(driver.opened, testing::ElementsAre(0, 1));
}

// 94 layers of Qwen3-235B's experts, 119 GiB, behind a card of 24 GiB.
TEST(Plan, AGiantGetsLongPassesAndStaysPinnedWhenRamIsALittleShort) {
  const GgufTensor stack{.bytes = uint64_t{128} * 3456 * kKiB};
  const std::vector layers(94, ExpertLayer{{nullptr, 128, 4096, 1536}, {{{&stack}, {&stack}, {&stack}}}});
  ModelOutline model;
  model.shape = {.trained_context = 262144,
                 .vocabulary = 151936,
                 .width = 4096,
                 .heads = 64,
                 .head_size = 128,
                 .layers = 94,
                 .experts = 128,
                 .experts_per_token = 8,
                 .expert_hidden = 1536};
  model.shape.kv.assign(94, {4, 128});
  model.shape.longest_row = 8192;
  model.shape.scratch_width = 4 * 8192;
  model.layers = layers;
  std::vector<DensePiece> pieces;
  finish_outline(model, pieces, 40 * kMiB, 0);
  for (const uint64_t ram : {256 * kGiB, 122 * kGiB}) {
    const Plan plan =
        make_plan(model, machine_from({.memory = ram, .gpus = {{24 * kGiB}}, .disk_free = 1024 * kGiB}, {}), {});
    EXPECT_GE(plan.limits.pass_rows, 16384) << ram;
    EXPECT_EQ(plan.host_mode(), HostMode::kPinned) << ram;
    EXPECT_EQ(plan.partitions[0].experts.fixed.empty(), ram == 256 * kGiB);
    EXPECT_GT(all_gpus(plan).kv, 2 * kGiB) << ram;
  }
}

TEST(RandomPlans, AnAutomaticContextCanBeAskedFor) {
  for_each_plan([](const Case& c, const Plan& plan) {
    EXPECT_NO_THROW(c.plan({fmt::format("model.context={}", plan.kv.context)}));
  });
}

TEST(RandomPlans, ARefusalSuggestsSettingsThatFitWheneverTheDefaultsWould) {
  uint32_t remedies = 0;
  for (uint32_t seed = 0; seed < kCases && !HasFailure(); ++seed) {
    const Case c(seed);
    SCOPED_TRACE(c.label);
    try {
      c.plan();
    } catch (const DoesNotFit& refusal) {
      SCOPED_TRACE(refusal.what());
      if (refusal.settings().empty()) {
        const Config plain = with_settings({}, {"gpu.devices=none", "kv.type=" + c.config.kv.type});
        EXPECT_THROW(make_plan(c.model.outline, c.machine, plain), DoesNotFit);
        continue;
      }
      ++remedies;
      EXPECT_NO_THROW(c.plan(refusal.settings()));
      for (const std::string& setting : refusal.settings()) {
        EXPECT_EQ(setting.find_first_of(" []\"'*%$"), std::string::npos) << "a shell would change it";
      }
    }
  }
  EXPECT_TRUE(remedies > kCases / 8 || HasFailure()) << "only " << remedies << " refusals had a remedy";
}

}  // namespace
}  // namespace moraine::test::plan_test
