// The CPU back end's ops at the shapes of Qwen3-30B-A3B, for each instruction set and format, on every core.

#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <array>
#include <numeric>

#include "core/pages.h"
#include "core/units.h"
#include "cpu/cpu_backend.h"
#include "cpu/ops/scratch.h"
#include "cpu/probe/bandwidth.h"
#include "io/probe/processors.h"
#include "tests/support/random_weights.h"

namespace moraine {
namespace {

constexpr int kWidth = 2048, kHidden = 768, kExperts = 128, kPerToken = 8;
constexpr int kHeads = 32, kKvHeads = 4, kHeadSize = 128, kMaxTokens = 512;
// Weights are taken in turn from this much memory, so that they never come from a cache.
constexpr size_t kPoolBytes = 1280 * kMiB;

class Bench {
 public:
  explicit Bench(const cpu::Kernels& kernels) : backend(cpu::make_backend(team(), kernels)) {
    backend->reserve({kMaxTokens, 1, 0, kWidth, kWidth, kHeads, kHeadSize, 0, kExperts, kPerToken, kHidden});
  }

  static cpu::Team& team() {
    static const Processors processors = probe_processors();
    static cpu::Team instance(processors.cores, processors.cpus, processors.nodes);
    instance.lead();
    return instance;
  }

  // The next `count` weights of the pool.
  const std::byte* weights(DType type, int64_t count) {
    static const Buffer pool = allocate_pages(kPoolBytes);
    static std::optional<DType> filled;
    if (std::exchange(filled, type) != type) {
      const auto pattern = test::random_weights(type, 1 << 20, random);
      for (size_t at = 0; at < kPoolBytes; at += pattern.size()) {
        std::memcpy(&pool[at], pattern.data(), std::min(pattern.size(), kPoolBytes - at));
      }
    }
    const size_t bytes = bytes_of(type, count);
    if (next_ + bytes > kPoolBytes) next_ = 0;
    return &pool[std::exchange(next_, next_ + bytes)];
  }

  std::unique_ptr<Backend> backend;
  std::mt19937 random{1};
  std::vector<float> x = test::random_floats(size_t{kMaxTokens} * kHeads * kHeadSize, random);
  std::vector<float> out = std::vector<float>(x.size());

 private:
  size_t next_ = 0;
};

// `weights` of `type` are read, and take part in `products` multiplications.
void report(benchmark::State& state, DType type, int64_t weights, double products) {
  state.counters["GB/s"] = {bytes_of(type, weights) / 1e9, benchmark::Counter::kIsIterationInvariantRate};
  state.counters["Gweights/s"] = {weights / 1e9, benchmark::Counter::kIsIterationInvariantRate};
  state.counters["GMAC/s"] = {products / 1e9, benchmark::Counter::kIsIterationInvariantRate};
}

void bandwidth(benchmark::State& state, const cpu::Kernels* kernels) {
  while (state.KeepRunning()) {
    state.counters["GB/s"] = cpu::measure_read_bandwidth(Bench::team(), *kernels, kPoolBytes) / 1e9;
  }
}

void project(benchmark::State& state, const cpu::Kernels* kernels, DType type) {
  constexpr int kRows = kHeads * kHeadSize;
  const auto tokens = static_cast<int>(state.range(0));
  Bench bench(*kernels);
  bench.weights(type, 0);
  while (state.KeepRunning()) {
    const Matrix weights{bench.weights(type, kRows * kWidth), type, kRows, kWidth};
    bench.backend->run(
        ops::Project{{bench.x.data(), tokens, kWidth}, std::array{Projection{bench.out.data(), weights}}});
  }
  report(state, type, kRows * kWidth, 1.0 * tokens * kRows * kWidth);
}

// One thread and weights in its cache: the arithmetic alone, around the token counts at which panels and AMX take over.
void product(benchmark::State& state, const cpu::Kernels* kernels, DType type) {
  constexpr int kRows = 128;
  const auto tokens = static_cast<int>(state.range(0));
  std::mt19937 random(1);
  const auto weights = test::random_weights(type, kRows * kWidth, random);
  cpu::Operands operands(*kernels, tokens, kWidth);
  operands.shape(type, kWidth);
  std::vector<const std::byte*> addresses;
  for (int token = 0; token < tokens; ++token) {
    operands.fill(token, test::random_floats(kWidth, random).data());
    addresses.push_back(operands.at(token));
  }
  const cpu::Tiles out(1);
  while (state.KeepRunning()) {
    kernels->multiply({{weights.data(), type, kRows, kWidth}, addresses.data(), tokens, out.at(0), kRows});
  }
  report(state, type, kRows * kWidth, 1.0 * tokens * kRows * kWidth);
}

// Tokens take the experts in turn, so each is used equally.
void experts(benchmark::State& state, const cpu::Kernels* kernels, DType type) {
  constexpr int kMatrix = kWidth * kHidden;
  const auto tokens = static_cast<int>(state.range(0));
  const int used = std::min(kExperts, tokens * kPerToken);
  Bench bench(*kernels);
  bench.weights(type, 0);
  std::vector<int32_t> chosen(tokens * kPerToken);
  for (int i = 0; i < std::ssize(chosen); ++i) chosen[i] = i % kExperts;
  std::vector<float> shares(chosen.size(), 1.0F / kPerToken);
  std::vector<ExpertAddress> addresses(used);
  while (state.KeepRunning()) {
    for (ExpertAddress& at : addresses) {
      at = {bench.weights(type, kMatrix), bench.weights(type, kMatrix), bench.weights(type, kMatrix)};
    }
    bench.backend->run(ops::RunExperts{{bench.out.data(), tokens, kWidth},
                                       {bench.x.data(), tokens, kWidth},
                                       {chosen.data(), shares.data(), kPerToken},
                                       {addresses.data(), used, kWidth, kHidden, type, type, type}});
  }
  report(state, type, int64_t{3} * used * kMatrix, 3.0 * tokens * kPerToken * kMatrix);
}

// The last range(0) tokens of a sequence of range(1).
void attention(benchmark::State& state, const cpu::Kernels* kernels) {
  const auto tokens = static_cast<int>(state.range(0));
  const auto length = static_cast<int>(state.range(1));
  const KvLayout layout{32, kKvHeads, kHeadSize};
  Bench bench(*kernels);
  bench.weights(DType::kF16, 0);
  std::vector<std::byte*> blocks(length / layout.block_tokens);
  std::vector<int32_t> positions(tokens);
  std::iota(positions.begin(), positions.end(), length - tokens);
  const std::vector<int32_t> slots(tokens);
  std::vector<float> log_sums(tokens * kHeads);
  const Attention arguments{{bench.out.data(), tokens, kHeads * kHeadSize},
                            log_sums.data(),
                            {bench.x.data(), tokens, kHeads * kHeadSize},
                            0.09F,
                            layout};
  while (state.KeepRunning()) {
    for (std::byte*& block : blocks)
      block = const_cast<std::byte*>(bench.weights(DType::kF16, layout.slice_bytes() / 2));
    bench.backend->run(
        ops::Attend{{tokens, nullptr, positions.data(), slots.data()}, arguments, {{blocks.data(), 0}, 0, length}});
  }
  report(state, DType::kF16, static_cast<int64_t>(blocks.size() * layout.slice_bytes() / 2),
         2.0 * tokens * (length - tokens / 2.0) * kHeads * kHeadSize);
}

[[maybe_unused]] const bool kRegistered = [] {
  const auto add = [](const std::string& name, auto function, auto... arguments) {
    return benchmark::RegisterBenchmark(name.c_str(), function, arguments...)
        ->UseRealTime()
        ->Unit(benchmark::kMicrosecond);
  };
  add("bandwidth", bandwidth, cpu::supported_kernels().back())->Iterations(1);
  for (const DTypeInfo& type : kDTypes) {
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
      add(fmt::format("project/{}/{}", type.name, kernels->isa), project, kernels, type.type)
          ->Arg(1)
          ->Arg(2)
          ->Arg(4)
          ->Arg(512);
      add(fmt::format("experts/{}/{}", type.name, kernels->isa), experts, kernels, type.type)
          ->Arg(1)
          ->Arg(64)
          ->Arg(512);
    }
  }
  for (const DTypeInfo& type : kDTypes) {
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
      if (!kernels->quantises || !is_quantised(type.type)) continue;
      add(fmt::format("product/{}/{}", type.name, kernels->isa), product, kernels, type.type)
          ->DenseRange(1, 5)
          ->DenseRange(8, 16, 4)
          ->Arg(32)
          ->Arg(128);
    }
  }
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    add(fmt::format("attention/{}", kernels->isa), attention, kernels)
        ->Args({1, 4096})
        ->Args({1, 16384})
        ->Args({512, 512});
  }
  return true;
}();

}  // namespace
}  // namespace moraine
