#include "engine/plan/plan.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>
#include <set>

#include "core/units.h"
#include "engine/loading.h"
#include "engine/plan/scratch.h"
#include "io/config/config_file.h"
#include "tiers/disk/disk_store.h"

namespace moraine::test::plan_test {
namespace {

using Settings = std::vector<std::string>;

class Dice {
 public:
  explicit Dice(uint32_t seed) : random_(seed) {}

  bool one_in(int n) { return random_() % n == 0; }
  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[random_() % values.size()];
  }
  // Every order of magnitude is as likely as any other.
  uint64_t between(double low, double high) {
    return static_cast<uint64_t>(low * std::pow(high / low, static_cast<double>(random_()) / 0x1p32));
  }

 private:
  std::mt19937 random_;
};

// Headers with no file behind them, from a toy to a terabyte.
class RandomModel {
 public:
  explicit RandomModel(Dice& dice) {
    const int depth = static_cast<int>(dice.between(1, 100));
    const int width = dice.pick({64, 512, 2048, 7168});
    const int experts = dice.pick({0, 4, 8, 64, 256});
    const int hidden = width / dice.pick({1, 2});
    ModelShape& shape = outline.shape;
    shape = {.trained_context = dice.pick({100, 2048, 40960, 262144}),
             .vocabulary = dice.pick({300, 32000, 151936}),
             .width = width,
             .heads = width / 32,
             .head_size = dice.pick({32, 128}),
             .layers = depth,
             .experts = experts,
             .experts_per_token = std::min(experts, dice.pick({2, 8})),
             .expert_hidden = experts == 0 ? 0 : hidden};
    shape.kv.assign(depth, {std::min(shape.heads, dice.pick({1, 2, 8})), shape.head_size});
    const int dense_hidden = experts == 0 ? 3 * width : 0;
    shape.longest_row = std::max({width, shape.heads * shape.head_size, dense_hidden});
    shape.scratch_width = 4 * shape.longest_row;
    shape.key_products = 2.0 * depth * shape.heads * shape.head_size;
    if (dice.pick({false, false, true})) shape.state = {shape.kv, dice.pick({16, 1024}), size_t{1024} * width};
    shape.lookup_bytes = uint64_t{1} * shape.vocabulary * width;
    outline.dense_weights = uint64_t{1} * depth * width * (2 * shape.heads * shape.head_size + 3 * dense_hidden);
    outline.dense_bytes = outline.dense_weights + 2 * shape.lookup_bytes;

    // Layers differ in size, as in a mix of quantisations.
    stacks_[0].bytes = uint64_t{1} * experts * width * hidden / 2;
    stacks_[1].bytes = 2 * stacks_[0].bytes;
    for (int layer = 0; layer < depth && experts > 0; ++layer) {
      layers_.push_back({{nullptr, experts, width, hidden}, {{{&stacks_[0]}, {&stacks_[0]}, {&stacks_[layer % 2]}}}});
    }
    outline.layers = layers_;
  }
  RandomModel(const RandomModel&) = delete;
  RandomModel& operator=(const RandomModel&) = delete;

  ModelOutline outline;

 private:
  std::array<GgufTensor, 2> stacks_;
  std::vector<ExpertLayer> layers_;
};

// Its memories are near the model's needs, where the decisions are hard.
MachineFile random_machine(Dice& dice, const ModelOutline& model) {
  const auto dense = static_cast<double>(model.dense_bytes + kGiB);
  const auto all = dense + static_cast<double>(model.expert_bytes());
  MachineFile machine{.memory = dice.between(all / 8, all * 8), .cores = static_cast<int>(dice.between(1, 128))};
  for (int gpus = dice.pick({0, 1, 1, 1, 2, 8}); gpus > 0; --gpus) {
    machine.gpus.push_back({dice.between(dense * 0.9, all * 3)});
  }
  machine.disk_free = dice.one_in(5) ? 0 : dice.between(1e6, 1e13);
  return machine;
}

Settings random_settings(Dice& dice, const MachineFile& machine) {
  Settings settings;
  const auto sometimes = [&](int n, const char* key, const auto& value) {
    if (dice.one_in(n)) settings.push_back(fmt::format("{}={}", key, value));
  };
  const auto size = [&](uint64_t available) -> std::string {
    if (dice.one_in(5)) return "0";
    if (dice.one_in(3)) return fmt::format("{}%", dice.between(1, 101));
    const double most = 1.5 * static_cast<double>(available + kMiB);
    return std::to_string(dice.between(most / dice.pick({30.0, 1e5}), most));
  };
  const uint64_t vram = machine.gpus.empty() ? kGiB : machine.gpus.front().memory;
  sometimes(4, "gpu.devices", dice.pick({"none", "[0]", "[1]", "[1, 0]", R"(["emulated"])"}));
  sometimes(8, "gpu.memory", dice.between(1e8, 2e11));
  sometimes(3, "model.context", dice.between(1, 3e7));
  sometimes(5, "server.parallel", dice.between(1, 257));
  sometimes(8, "cpu.threads", dice.between(1, 200));
  sometimes(6, "experts.mode", dice.pick({"pinned", "mmap"}));
  sometimes(4, "experts.vram", size(vram));
  sometimes(4, "experts.host", size(machine.memory));
  sometimes(5, "kv.type", "q8_0");
  sometimes(4, "kv.vram", size(vram));
  sometimes(4, "kv.host", size(machine.memory));
  sometimes(4, "kv.disk", size(machine.disk_free));
  return settings;
}

// A model, a machine and settings.
struct Case {
  explicit Case(uint32_t seed)
      : dice(seed),
        model(dice),
        file(random_machine(dice, model.outline)),
        settings(random_settings(dice, file)),
        config(with_settings({}, settings)),
        machine(machine_from(file, config)),
        label(fmt::format("seed {}: {}", seed, testing::PrintToString(settings))) {
    if (dice.one_in(10)) machine.disk.fault = "the folder is read-only";
    const bool under_wsl = seed % 7 == 0;
    for (Machine::Gpu& gpu : machine.gpus) gpu.pin_refusal = under_wsl ? "it is under WSL" : "";
  }

  Plan plan(const Settings& changes = {}) const {
    return make_plan(model.outline, machine, with_settings(config, changes));
  }
  std::optional<Plan> plan_if_it_fits(const Settings& changes = {}) const {
    try {
      return plan(changes);
    } catch (const DoesNotFit&) {
      return std::nullopt;
    }
  }

  Dice dice;
  RandomModel model;
  MachineFile file;
  Settings settings;
  Config config;
  Machine machine;
  std::string label;
};

void expect_within_capacities(const Case& c, const Plan& plan) {
  EXPECT_LE(plan.host.used(), c.file.memory);
  EXPECT_LE(plan.disk.used(), c.machine.disk.fault.empty() ? c.file.disk_free : 0);
  if (!plan.device) return;
  EXPECT_LE(plan.device->used(), c.config.gpu.memory.resolve(0).value_or(UINT64_MAX));
  const bool cuda = plan.choice.kind == DeviceKind::kCuda;
  for (size_t i = 0; i < plan.choice.gpus.size(); ++i) {
    EXPECT_LE((i == 0 ? *plan.device : plan.further.at(i - 1)).used(),
              cuda ? c.file.gpus.at(plan.choice.gpus[i].ordinal).memory : emulated_size(c.config, c.file.memory));
  }
}

// The budgets are only worth checking if they pay for all that is loaded.
void expect_everything_placed(const Case& c, const Plan& plan) {
  const Plan::Budget device = plan.device.value_or(Plan::Budget{});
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
  if (plan.device) expect_blocks(config.kv.vram, *plan.device);
  if (const auto bytes = config.kv.disk.resolve(plan.disk.capacity)) {
    EXPECT_LE(plan.disk.kv, *bytes);
    EXPECT_GT(DiskStore::capacity_for(plan.kv.disk_blocks + 1, plan.format), *bytes);
  }

  // Experts take a size whole, unless the model has fewer or the rest is too small for one.
  const auto layers = c.model.outline.layers;
  const uint64_t largest = layers.empty() ? 0 : layers[std::min<size_t>(1, layers.size() - 1)].expert_bytes();
  if (const auto bytes = plan.device ? config.experts.vram.resolve(plan.device->capacity) : std::nullopt) {
    EXPECT_LE(plan.device->experts, *bytes);
    EXPECT_GE(plan.device->experts + largest, std::min(*bytes, c.model.outline.expert_bytes()));
    for (const Plan::Budget& gpu : plan.further) EXPECT_LE(gpu.experts, config.experts.vram.resolve(gpu.capacity));
  }
  if (const auto bytes = config.experts.host.resolve(plan.host.capacity)) {
    EXPECT_LE(plan.host.experts, *bytes);
    EXPECT_TRUE(plan.experts_on_disk == 0 || plan.host.experts + largest >= *bytes);
  }

  EXPECT_EQ(plan.kv.context,
            config.model.context.value_or(std::min(plan.kv.context, c.model.outline.shape.trained_context)));
  EXPECT_EQ(plan.kv.slots, config.server.parallel.value_or(plan.kv.slots));
  EXPECT_EQ(plan.threads, config.cpu.threads.value_or(c.file.cores));
  EXPECT_EQ(plan.device.has_value(), config.gpu.devices ? !config.gpu.devices->empty() : !c.file.gpus.empty());
}

constexpr uint32_t kCases = 1200;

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

TEST(RandomPlans, GiveRequestsWhatAFullContextNeedsAndMoreIfItIsSpare) {
  for_each_plan([](const Case& c, const Plan& plan) {
    const ClientRoom room = client_room(plan);
    EXPECT_GE(plan.host.scratch, host_scratch(c.model.outline, plan));
    EXPECT_GT(room.bytes, room.request_bytes);
    EXPECT_GE(room.request_bytes, std::min({uint64_t{256} * plan.kv.context, plan.host.capacity / 8, kGiB}));
    EXPECT_TRUE(room.request_bytes >= 128 * kMiB || plan.host.left() < 64 * kMiB);
  });
}

TEST(RandomPlans, PayForThePageTablesOfWhatTheyPin) {
  int large = 0;
  for_each_plan([&](const Case& c, const Plan& plan) {
    if (plan.choice.kind != DeviceKind::kCuda) return;
    if (!plan.choice.gpus.front().pin_refusal.empty()) {
      EXPECT_NE(plan.experts.host, HostMode::kPinned);
      EXPECT_GT(plan.kv.device_blocks(), 0);
      return;
    }
    const uint64_t pinned = plan.host.kv + (plan.experts.host == HostMode::kPinned ? plan.host.experts : 0);
    large += static_cast<int>(pinned > 16 * kGiB);
    // The same plan for a driver that charges nothing.
    Plan free = plan;
    free.pin_allowance = 0;
    free.choice.gpus.front().pin_refusal = "none is counted";
    EXPECT_GE(plan.device->scratch, device_scratch(c.model.outline, free) + pinned / 512);
    EXPECT_GE(plan.host.scratch, host_scratch(c.model.outline, free) + pinned / 128);
    for (const int place : plan.further_in_use()) {
      EXPECT_GE(plan.further[place - 1].scratch,
                further_scratch(c.model.outline, free, plan.choice.gpus[place]) + pinned / 512);
    }
  });
  EXPECT_GE(large, 10);
}

TEST(RandomPlans, StillFitWithMoreMemory) {
  for_each_plan([](Case& c, const Plan&) {
    // A share grows with its memory, and with a disk's share so does the index in RAM.
    if (std::ranges::any_of(c.settings, [](const std::string& setting) { return setting.ends_with('%'); })) return;
    // With hardly any RAM beyond the driver's, the index of a larger VRAM tier can be what no longer fits.
    if (c.machine.host.memory < 3 * kGiB / 2 && !c.machine.gpus.empty()) return;
    const auto grow = [&](uint64_t& bytes) { bytes += c.dice.between(1e3, 1e11); };
    grow(c.machine.host.memory);
    EXPECT_NO_THROW(c.plan()) << "with more RAM";
    for (Machine::Gpu& gpu : c.machine.gpus) grow(gpu.memory);
    EXPECT_NO_THROW(c.plan()) << "with more VRAM";
    grow(c.machine.disk.free);
    EXPECT_NO_THROW(c.plan()) << "with more disk";
  });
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
      const Plan::Budget& gpu = place == 0 ? plan.device.value() : plan.further[place - 1];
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
  int fitting = 0;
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
  EXPECT_GT(fitting, 40);
}

// A machine whose cards show what other processes hold of them, and their faults, only once they are opened.
struct Driver {
  Plan plan(const ModelOutline& model, Machine machine) {
    opened.clear();
    machine.gpus.clear();
    for (const Machine::Gpu& card : cards) machine.gpus.push_back(unopened_gpu(card.ordinal, total));
    return plan_with_open_gpus(model, machine, {}, [&](int place) {
      const int ordinal = gpu_order(machine, {}).at(place);
      machine.gpus[ordinal] = cards[ordinal];
      return opened.insert(ordinal).second;
    });
  }

  uint64_t total = 0;  // of every card
  std::vector<Machine::Gpu> cards;
  std::set<int> opened;
};

TEST(RandomPlans, FindTheBestCardAmongThoseThatLookAlike) {
  int fitting = 0;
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
  EXPECT_GT(fitting, 20);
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
  model.dense_bytes = model.dense_weights = 5 * kGiB;
  model.layers = layers;
  for (const uint64_t ram : {256 * kGiB, 122 * kGiB}) {
    const Plan plan =
        make_plan(model, machine_from({.memory = ram, .gpus = {{24 * kGiB}}, .disk_free = 1024 * kGiB}, {}), {});
    EXPECT_EQ(plan.limits.pass_rows, 32768) << ram;
    EXPECT_EQ(plan.experts.host, HostMode::kPinned) << ram;
    EXPECT_EQ(plan.experts.fixed.empty(), ram == 256 * kGiB);
    EXPECT_GT(plan.device->kv, 2 * kGiB) << ram;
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
