#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "core/units.h"
#include "engine/plan/plan.h"
#include "io/config/config_file.h"

// Seeded models, machines and settings for the planner's property tests.
namespace moraine::test::plan_test {

using Settings = std::vector<std::string>;

// A sanitizer makes planning ten times as slow, so its build takes a share of the seeds.
#if defined(__clang__)
inline constexpr uint32_t kSeedDivisor = __has_feature(address_sanitizer) ? 15 : 1;
#else
inline constexpr uint32_t kSeedDivisor = 1;
#endif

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

// Gives a model whose layers are all alike its pieces, its reads and its boundaries. A layer has attention, and a
// feed-forward of so many bytes.
inline void finish_outline(ModelOutline& outline, std::vector<DensePiece>& pieces, uint64_t attention,
                           uint64_t feed_forward) {
  using Kind = DensePiece::Kind;
  ModelShape& shape = outline.shape;
  const bool has_state = shape.state.floats > 0;
  shape.lookup_bytes = uint64_t{1} * shape.vocabulary * shape.width;
  pieces = {
      {.bytes = 256}, {Kind::kLookup, 0, shape.lookup_bytes}, {Kind::kOutput, shape.layers - 1, shape.lookup_bytes}};
  for (int layer = 0; layer <= shape.layers; ++layer) {
    const int moe = outline.layers.empty() ? 0 : layer;
    shape.boundaries.push_back({layer, layer, layer, has_state ? layer : 0, layer,
                                shape.state.floats / 64 * layer / shape.layers * 64, moe, moe});
    if (layer == shape.layers) break;
    shape.kv_reads.push_back({layer, 0, 2.0 * shape.heads * shape.head_size});
    pieces.push_back({Kind::kFixed, layer, uint64_t{8} * shape.width});
    for (int half = 0; half < 2; ++half)
      pieces.push_back({Kind::kMatrix, layer, attention / 2, attention / 2, attention / 2});
    if (feed_forward > 0) pieces.push_back({Kind::kFeedForward, layer, feed_forward, feed_forward, feed_forward / 3});
  }
  shape.key_products = 2.0 * shape.layers * shape.heads * shape.head_size;
  outline.pieces = pieces;
  for (const DensePiece& piece : pieces) {
    outline.dense_bytes += piece.bytes;
    outline.dense_weights += piece.products;
  }
}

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
    if (dice.pick({false, false, true})) shape.state = {shape.kv, dice.pick({16, 1024}), size_t{1024} * width};

    // Layers differ in size, as in a mix of quantisations.
    stacks_[0].bytes = uint64_t{1} * experts * width * hidden / 2;
    stacks_[1].bytes = 2 * stacks_[0].bytes;
    for (int layer = 0; layer < depth && experts > 0; ++layer) {
      layers_.push_back({{nullptr, experts, width, hidden}, {{{&stacks_[0]}, {&stacks_[0]}, {&stacks_[layer % 2]}}}});
    }
    outline.layers = layers_;
    finish_outline(outline, pieces_, uint64_t{2} * width * shape.heads * shape.head_size,
                   uint64_t{3} * width * dense_hidden);
  }
  RandomModel(const RandomModel&) = delete;
  RandomModel& operator=(const RandomModel&) = delete;

  ModelOutline outline;

 private:
  std::array<GgufTensor, 2> stacks_;
  std::vector<ExpertLayer> layers_;
  std::vector<DensePiece> pieces_;
};

// Its memories are near the model's needs, where the decisions are hard.
inline MachineFile random_machine(Dice& dice, const ModelOutline& model) {
  const auto dense = static_cast<double>(model.dense_bytes + kGiB);
  const auto all = dense + static_cast<double>(model.expert_bytes());
  MachineFile machine{.memory = dice.between(all / 8, all * 8), .cores = static_cast<int>(dice.between(1, 128))};
  for (int gpus = dice.pick({0, 1, 1, 1, 2, 8}); gpus > 0; --gpus) {
    machine.gpus.push_back({dice.between(std::max(dense / 4, 0.9 * kGiB), all * 3)});
  }
  machine.disk_free = dice.one_in(5) ? 0 : dice.between(1e6, 1e13);
  return machine;
}

inline Settings random_settings(Dice& dice, const MachineFile& machine) {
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
  const uint64_t vram = machine.gpus.empty() ? kGiB : machine.gpus.front().memory.value_or(0);
  sometimes(4, "gpu.devices", dice.pick({"none", "[0]", "[1]", "[1, 0]", R"(["emulated"])"}));
  sometimes(8, "gpu.memory", dice.between(1e8, 2e11));
  sometimes(10, "gpu.dense", size(vram));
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
    return make_bare_plan(model.outline, machine, with_settings(config, changes));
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

}  // namespace moraine::test::plan_test
