#include "experts/routed_experts.h"

#include <gmock/gmock.h>

#include <atomic>
#include <numeric>

#include "core/error.h"
#include "cpu/cpu_backend.h"
#include "cpu/emulated/emulated_backend.h"
#include "experts/vram/gpu_slots.h"
#include "tests/support/expert_file.h"
#include "tests/support/paths.h"
#include "tests/support/random_weights.h"

namespace moraine::test::routed_experts_test {
namespace {

constexpr int kLayers = 4, kExperts = 16, kPerToken = 3, kWidth = 64, kHidden = 32, kMostRows = 48;
constexpr OpLimits kLimits{.rows = kMostRows,
                           .sequences = 4,
                           .context = 64,
                           .input_cols = kWidth,
                           .width = kWidth,
                           .heads = 1,
                           .head_size = 8,
                           .vocabulary = 8,
                           .experts = kExperts,
                           .experts_per_token = kPerToken,
                           .expert_hidden = kHidden};

// Layers differ in size.
std::vector<ExpertTable> shapes() {
  std::vector<ExpertTable> all(kLayers, {nullptr, kExperts, kWidth, kHidden, DType::kQ8_0, DType::kQ4_0, DType::kQ4_0});
  for (int l = 1; l < kLayers; l += 2) all[l].down_type = DType::kF16;
  return all;
}

// All that a step reads and writes. Each layer has its own, so that an error in one does not grow in the next.
struct Data {
  uint32_t number;
  struct alignas(64) Layer {
    float x[kMostRows * kWidth];
    float out[kMostRows * kWidth];
    int32_t experts[kMostRows * kPerToken];
    float weights[kMostRows * kPerToken];
  } layers[kLayers];
};

// Runs steps as the engine does.
class Rig {
 public:
  Rig(const ExpertFile& model, const ExpertPlacement& placement, const cpu::EmulatedOptions& options = {},
      const std::filesystem::path& hot_set = {}) {
    std::vector<Backend*> further;
    for (size_t gpu = 0; gpu < placement.slots.size(); ++gpu) {
      backends_.push_back(cpu::make_emulated_backend(kernels_, options));
      if (gpu > 0) further.push_back(backends_.back().get());
    }
    if (backends_.empty()) backends_.push_back(cpu::make_backend(team_, kernels_));
    Backend& backend = *backends_.front();
    backend.reserve(kLimits);
    memory_ = backend.allocate(sizeof(Data));
    recorder_.emplace(backend, kLayers, kLimits);
    recorder_->set_detailed(true);
    experts_ = RoutedExperts::reserve(model.layers, placement, {backend, further, team_, kernels_, *recorder_}, kLimits,
                                      hot_set);
    experts_->load(nullptr);
    experts_->start_learning(placement.paces.link);
  }

  uint64_t taken(size_t gpu) const { return cpu::EmulatedOptions{}.memory - backends_[gpu]->info().free_bytes; }
  uint64_t workspace() const { return backends_[0]->workspace_bytes(kLimits); }

  // The last layer of a prompt's step takes one row.
  ExpertCounts run(Data& data, int rows, bool decodes) {
    Backend& backend = *backends_.front();
    auto* device = reinterpret_cast<Data*>(memory_.get());
    const ExpertStep step{data.number, rows, decodes ? rows : 1, decodes};
    const auto enqueue = [&] {
      for (int l = 0; l < kLayers; ++l) {
        Data::Layer& layer = device->layers[l];
        const int count = l + 1 < kLayers ? rows : step.last_tokens;
        experts_->enqueue({count, &device->number}, l, {layer.out, count, kWidth}, {layer.x, count, kWidth},
                          {layer.experts, layer.weights, kPerToken}, {});
      }
    };
    const std::exception_ptr failure = run_and_synchronize(backend, [&] {
      backend.upload(device, &data, sizeof data);
      experts_->begin_step(step);
      decodes ? backend.replay(rows, enqueue) : enqueue();
      backend.download(&data, device, sizeof data);
      experts_->launched();
    });
    ExpertCounts counts = experts_->end_step(!failure);
    recorder_->collect(0, !failure);
    EXPECT_NO_THROW(experts_->check_invariants());
    if (failure) std::rethrow_exception(failure);
    EXPECT_EQ(counts.uses(), ((kLayers - 1U) * rows + step.last_tokens) * kPerToken);
    return counts;
  }

 private:
  const cpu::Kernels& kernels_ = cpu::select_kernels("auto");
  cpu::Team team_{1};
  std::vector<std::unique_ptr<Backend>> backends_;
  Buffer memory_;
  std::optional<Recorder> recorder_;
  std::unique_ptr<RoutedExperts> experts_;
};

struct Case {
  const char* name;
  std::vector<std::vector<int>> slots;
  std::optional<HostMode> host;
  int piece;  // in the largest experts

  friend void PrintTo(const Case& which, std::ostream* out) { *out << which.name; }
};

class PlacedExperts : public testing::TestWithParam<Case> {
 protected:
  struct Totals {
    ExpertCounts decode;
    ExpertCounts prompt;
    int failures = 0;
  };

  // These make the link worth using, and streaming worth it for the longer prompts.
  ExpertPlacement placement() const {
    const uint64_t expert = largest_expert(model.layers);
    return {GetParam().slots,
            GetParam().host,
            {HostStore::least_cache_bytes(model.layers) + 6 * expert, 0.125},
            GetParam().piece * expert,
            {.link = 3e9, .cpu_bytes = 2e9, .cpu_products = 5e9, .device_products = 1e12, .dense_products = 5e5}};
  }

  // Most routes go to four experts, from `hot` on. The rest of a prompt's are spread over them all.
  void fill(Data& data, int hot, bool decodes) {
    data.number = ++steps_;
    for (Data::Layer& layer : data.layers) {
      std::ranges::copy(random_floats(std::size(layer.x), random), layer.x);
      std::ranges::copy(random_floats(std::size(layer.weights), random), layer.weights);
      std::ranges::fill(layer.out, 1);
      for (int row = 0; row < kMostRows; ++row) {
        std::vector<int> pool(random() % (decodes ? 8 : 2) == 0 ? kExperts : 4);
        std::iota(pool.begin(), pool.end(), hot);
        std::ranges::shuffle(pool, random);
        for (int i = 0; i < kPerToken; ++i) layer.experts[row * kPerToken + i] = pool[i] % kExperts;
      }
    }
  }

  // Every step that succeeds must equal the CPU's, apart from the order of its sums.
  Totals exercise(Rig& rig, int steps, int first_hot = 9) {
    Rig reference(model, {.host = HostMode::kMmap});
    Totals totals;
    const auto actual = std::make_unique<Data>(), expected = std::make_unique<Data>();
    for (int step = 0; step < steps && !HasFailure(); ++step) {
      const bool decodes = step % 10 != 9;
      const int rows = decodes ? 1 + static_cast<int>(random() % 2) : step % 20 == 9 ? kMostRows : 2 + step / 10;
      fill(*expected, first_hot + step / 70 * 5, decodes);
      *actual = *expected;
      reference.run(*expected, rows, decodes);
      try {
        (decodes ? totals.decode : totals.prompt) += rig.run(*actual, rows, decodes);
      } catch (const Error&) {
        ++totals.failures;
        continue;
      }
      for (int l = 0; l < kLayers; ++l) {
        const auto& right = expected->layers[l].out;
        const float largest = std::abs(std::ranges::max(right, {}, [](float value) { return std::abs(value); }));
        EXPECT_TRUE(std::ranges::equal(actual->layers[l].out, right,
                                       [&](float a, float b) { return std::abs(a - b) <= 1e-5F * largest; }))
            << "step " << step << ", layer " << l;
      }
    }
    return totals;
  }

  bool adapts() const {
    const int held = placement().held(kLayers)[0];
    return held > 0 && held < kExperts;
  }

  std::mt19937 random{7};
  TempDir folder;
  ExpertFile model{folder.path() / "model.gguf", shapes(), random};

 private:
  uint32_t steps_ = 0;
};

const std::vector<int> kNone(kLayers, 0), kQuarter(kLayers, 4), kHalf(kLayers, 8);

INSTANTIATE_TEST_SUITE_P(
    As, PlacedExperts,
    testing::Values(Case{"CpuWithLittleRam", {}, HostMode::kCached, 0},
                    Case{"AllInVram", {std::vector(kLayers, kExperts)}, std::nullopt, 0},
                    Case{"NoCacheNoStaging", {kNone}, HostMode::kPinned, 0},
                    Case{"NoCache", {kNone}, HostMode::kPinned, kExperts},
                    Case{"SmallPieces", {kQuarter}, HostMode::kPinned, 1},
                    Case{"UnevenLayers", {{5, kExperts, 0, 5}}, HostMode::kPinned, 3},
                    Case{"Unpinned", {kQuarter}, HostMode::kUnpinned, 5},
                    Case{"Mapped", {kQuarter}, HostMode::kMmap, 5}, Case{"LittleRam", {kQuarter}, HostMode::kCached, 2},
                    Case{"TwoGpusHoldAll", {kHalf, kHalf}, std::nullopt, 0},
                    Case{"ThreeGpus", {{1, 1, 0, 1}, {2, 0, 2, 2}, {2, 4, 3, 2}}, HostMode::kPinned, 2},
                    Case{"TwoGpusMapped", {kNone, kQuarter}, HostMode::kMmap, 2}),
    testing::PrintToStringParamName());

TEST_P(PlacedExperts, TheResultIsTheCpusAndEveryPartTakesAShare) {
  const ExpertPlacement where = placement();
  Rig rig(model, where);
  const auto [decode, prompt, failures] = exercise(rig, 210);
  EXPECT_EQ(failures, 0);
  EXPECT_EQ(decode.cpu > 0, where.host.has_value());
  EXPECT_EQ(decode.link > 0, where.piece_bytes > 0 && where.host == HostMode::kPinned);
  EXPECT_EQ(prompt.link > 0, where.piece_bytes > 0);
  EXPECT_EQ(decode.disk_reads > 0, where.host == HostMode::kCached);
  EXPECT_EQ(decode.uploads > 0, adapts());
  for (size_t gpu = 0; gpu < where.slots.size(); ++gpu) EXPECT_EQ(decode.gpu_hits[gpu] > 0, where.slots[gpu] != kNone);
  // Filled once, these caches would get about a quarter.
  if (adapts()) {
    EXPECT_GT(decode.vram_hits(), decode.uses() / 2);
  }
}

// Pieces are so small, and the last layer has so few slots, that a long prompt borrows those.
class LendingCache : public PlacedExperts {};
INSTANTIATE_TEST_SUITE_P(As, LendingCache, testing::Values(Case{"OneSlot", {{1, 0, 0, 1}}, HostMode::kPinned, 1}),
                         testing::PrintToStringParamName());

TEST_P(LendingCache, LentSlotsGetTheirExpertsBackEvenAfterAFailure) {
  std::atomic<unsigned> ops = 0;
  std::atomic<bool> armed = false;
  const auto fails = [&](cpu::EmulatedCall call) {
    return call == cpu::EmulatedCall::kOp && armed && (++ops * 2654435761U >> 16) % 199 == 0;
  };
  Rig rig(model, placement(), {.fails = fails});
  EXPECT_GT(exercise(rig, 10).prompt.uploads, 0U) << "a prompt uploads only what it had borrowed";
  armed = true;
  EXPECT_GT(exercise(rig, 210).failures, 0);
  armed = false;
  const Totals after = exercise(rig, 60);
  EXPECT_EQ(after.failures, 0);
  EXPECT_GT(after.decode.vram_hits(), 0U);
}

TEST_P(PlacedExperts, ItTakesNoMoreThanItSays) {
  const ExpertPlacement where = placement();
  const Rig rig(model, where);
  const auto scratch = RoutedExperts::scratch(RoutedExperts::sums_of(model.layers), where, kLimits, 1);
  for (size_t gpu = 0; gpu < where.slots.size(); ++gpu) {
    EXPECT_EQ(rig.taken(gpu), rig.workspace() + slot_bytes(model.layers, where.slots[gpu]) +
                                  (gpu == 0 ? scratch.first_gpu + sizeof(Data) : scratch.further_gpu));
  }
  EXPECT_EQ(scratch.host > 0, where.is_hybrid());
}

TEST_P(PlacedExperts, FailedOpsAndASlowLinkNeverGiveAWrongResult) {
  std::atomic<unsigned> ops = 0;
  std::atomic<bool> armed = false;
  const auto fails = [&](cpu::EmulatedCall call) {
    return call == cpu::EmulatedCall::kOp && armed && (++ops * 2654435761U >> 16) % 199 == 0;
  };
  Rig rig(model, placement(), {.link = 2e9, .fails = fails});
  armed = true;
  const int failures = exercise(rig, 210).failures;
  EXPECT_EQ(failures > 0, !GetParam().slots.empty());
  EXPECT_LT(failures, 100);
  armed = false;
  EXPECT_EQ(exercise(rig, 20).failures, 0);
}

TEST_P(PlacedExperts, ARestartBeginsWithTheHotExperts) {
  const auto path = folder.path() / "hot";
  const auto first_steps = [&] {
    Rig rig(model, placement(), {}, path);
    const ExpertCounts first = exercise(rig, 2).decode;
    exercise(rig, 60);
    return static_cast<double>(first.vram_hits()) / static_cast<double>(first.uses());
  };
  const double cold = first_steps();
  EXPECT_EQ(std::filesystem::exists(path), adapts());
  if (adapts()) {
    EXPECT_GT(first_steps(), cold + 0.1);
  }
}

}  // namespace
}  // namespace moraine::test::routed_experts_test
