// The CUDA ops at the shapes of Qwen3-30B-A3B, or of the model that a case names. Each case is recorded once over
// kLayers sets of weights, which keeps them out of the L2 cache, and then replayed, so a time is that of kLayers calls.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <numeric>
#include <thread>

#include "core/error.h"
#include "cuda/loader.h"
#include "tests/support/random_weights.h"

namespace moraine {
namespace {

constexpr int kLayers = 48, kWidth = 2048, kHeads = 32, kHeadSize = 128, kVocabulary = 151936;
constexpr int kExperts = 128, kPerToken = 8, kHidden = 768;
constexpr KvLayout kLayout{64, 4, kHeadSize, 0};
constexpr int kQWidth = kHeads * kHeadSize, kKvWidth = kLayout.kv_heads * kHeadSize;
constexpr OpLimits kLimits{2048,      16,          32768,    kQWidth,   kWidth, kHeads,
                           kHeadSize, kVocabulary, kExperts, kPerToken, kHidden};
// DeepSeek V3 and V4 Flash together, without experts.
constexpr OpLimits kGiantLimits{.rows = 2048,
                                .sequences = 16,
                                .context = 1 << 20,
                                .input_cols = 16384,
                                .width = 7168,
                                .heads = 128,
                                .head_size = 576,
                                .vocabulary = 129280,
                                .head_inputs = 65536,
                                .indexer_keys = 1 << 18,
                                .indexer_count = 512,
                                .indexer_heads = 64};

// A GPU and the memory of one case.
class Rig {
 public:
  explicit Rig(const OpLimits& limits = kLimits, const CudaOptions& options = {})
      : gpu_(open_cuda_backend(0, options)) {
    gpu_->reserve(limits);
  }
  Backend* operator->() const { return gpu_.get(); }

  // `copies` of the values, one after another.
  template <class T>
  T* put(const std::vector<T>& values, size_t copies = 1) {
    const size_t bytes = values.size() * sizeof(T);
    std::byte* memory = buffers_.emplace_back(gpu_->allocate(bytes * copies)).get();
    for (size_t i = 0; i < copies; ++i)
      gpu_->upload(memory + i * bytes, static_cast<const void*>(values.data()), bytes);
    gpu_->synchronize();
    return reinterpret_cast<T*>(memory);
  }

  template <class T>
  T* mapped(size_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(gpu_->allocate_mapped(count * sizeof(T))).get());
  }

  Rows rows(int count, int width) {
    return {put(test::random_floats(static_cast<size_t>(count) * width, random_)), count, width};
  }

  std::vector<Matrix> matrices(int count, DType type, int rows, int cols) {
    const std::byte* data = put(test::random_weights(type, int64_t{rows} * cols, random_), count);
    std::vector<Matrix> made(count, {nullptr, type, rows, cols});
    for (int i = 0; i < count; ++i) made[i].data = data + i * made[i].bytes();
    return made;
  }

  // The last `tokens` of one sequence of `length`. A single token is a replayed step.
  Batch batch(int tokens, int length) {
    std::vector<int32_t> positions(tokens);
    std::iota(positions.begin(), positions.end(), length - tokens);
    segment_ = {0, tokens, length - tokens, 0};
    return {tokens,
            put<uint32_t>({1}),
            put(positions),
            put(std::vector<int32_t>(tokens)),
            tokens > 1 ? StepKind::kPrefill : StepKind::kDecode,
            1,
            std::span(&segment_, tokens > 1 ? 1 : 0)};
  }

  // A cache of `length` keys for each layer. Entries past them are never read.
  std::vector<BlockTable> caches(int length, const KvLayout& layout = kLayout) {
    const int blocks = ceil_div(length, layout.block_tokens);
    const std::vector<std::byte> keys =
        test::random_weights(DType::kF16, static_cast<int64_t>(blocks * layout.slice_bytes() / 2), random_);
    std::vector<BlockTable> tables;
    for (int layer = 0; layer < kLayers; ++layer) {
      std::vector<std::byte*> table(blocks, put(keys));
      for (int i = 0; i < blocks; ++i) table[i] += i * layout.slice_bytes();
      tables.push_back({put(table), blocks});
    }
    return tables;
  }

  // For each layer, one slot's state.
  std::vector<State> states(int floats) {
    std::vector<State> made(kLayers);
    for (State& state : made) state.data = rows(1, floats).data;
    return made;
  }

  // One layer's experts, under different numbers in each layer.
  std::vector<ExpertTable> experts(bool resident, DType in_type = DType::kQ4_K, DType down_type = DType::kQ6_K) {
    std::vector<ExpertAddress> addresses(kExperts);
    if (resident) {
      const std::vector<Matrix> in = matrices(2 * kExperts, in_type, kHidden, kWidth);
      const std::vector<Matrix> down = matrices(kExperts, down_type, kWidth, kHidden);
      for (int i = 0; i < kExperts; ++i) addresses[i] = {in[2 * i].data, in[2 * i + 1].data, down[i].data};
    }
    std::vector<ExpertTable> tables;
    for (int layer = 0; layer < kLayers; ++layer) {
      std::shuffle(addresses.begin(), addresses.end(), random_);
      tables.push_back({put(addresses), kExperts, kWidth, kHidden, in_type, in_type, down_type});
    }
    return tables;
  }

  Routes routes(int tokens) {
    return {put(std::vector<int32_t>(tokens * kPerToken)), put(std::vector<float>(tokens * kPerToken)), kPerToken};
  }

  // `bytes` is what one call must read.
  void time(
      benchmark::State& state, size_t bytes, const std::function<void(int)>& call,
      const std::function<void()>& prepare = [] {}) {
    const auto step = [&] {
      prepare();
      gpu_->replay(0, [&] {
        for (int layer = 0; layer < kLayers; ++layer) call(layer);
      });
      gpu_->synchronize();
    };
    step();
    while (state.KeepRunning()) step();
    state.counters["call"] = {kLayers, benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
    if (bytes > 0) state.SetBytesProcessed(state.iterations() * kLayers * static_cast<int64_t>(bytes));
  }

 private:
  std::unique_ptr<Backend> gpu_;
  std::vector<Buffer> buffers_;
  std::mt19937 random_{1};
  Segment segment_;
};

int argument(const benchmark::State& state, int index) { return static_cast<int>(state.range(index)); }

void project(benchmark::State& state) {
  const auto type = static_cast<DType>(argument(state, 0));
  Rig gpu(kLimits, {.int8 = argument(state, 2) != 0});
  const std::vector<Matrix> weights = gpu.matrices(kLayers, type, kQWidth, kWidth);
  const Rows x = gpu.rows(argument(state, 1), kWidth), out = gpu.rows(x.count, kQWidth);
  state.SetLabel(std::string(info(type).name));
  gpu.time(state, weights[0].bytes(),
           [&](int i) { gpu->run(ops::Project{x, std::array{Projection{out.data, weights[i]}}}); });
}

void logits(benchmark::State& state) {
  Rig gpu;
  const Matrix weights = gpu.matrices(1, DType::kQ6_K, kVocabulary, kWidth)[0];
  const Rows x = gpu.rows(1, kWidth), out = gpu.rows(1, kVocabulary);
  gpu.time(state, weights.bytes(), [&](int) { gpu->run(ops::Project{x, std::array{Projection{out.data, weights}}}); });
}

struct AttentionShape {
  int heads;
  KvLayout layout;
  int window = 0;
  int selected = 0;
};

constexpr AttentionShape kQwen3{kHeads, kLayout}, kGptOssWindow{64, {64, 8, 64}, 128}, kGemma3{16, {64, 8, 256}};
constexpr AttentionShape kDeepSeekV3{128, {64, 1, 576, 0, DType::kF16, 512}};
constexpr AttentionShape kExpandedV3{128, {64, 128, 192, 0, DType::kF16, 0, 1, 128}};
constexpr AttentionShape kDeepSeekV4{64, {32, 1, 512, 0, DType::kF16, 512, 4}, 0, 512};

void attend(benchmark::State& state, const AttentionShape& shape) {
  const KvLayout& layout = shape.layout;
  const int tokens = argument(state, 0), length = argument(state, 1), keys = length / layout.ratio;
  const OpLimits& limits = shape.heads > 64 || layout.latent() ? kGiantLimits : kLimits;
  Rig gpu(limits);
  const Batch batch = gpu.batch(tokens, length);
  const std::vector<BlockTable> caches = gpu.caches(keys, layout);
  // Spread evenly over the keys that every token sees.
  std::vector<int32_t> list(shape.selected);
  for (int i = 0; i < shape.selected; ++i) list[i] = i * (layout.keys_at(length - tokens) / shape.selected);
  const Attention attention{.out = gpu.rows(tokens, shape.heads * layout.value_size()),
                            .log_sum = gpu.rows(tokens, shape.heads).data,
                            .q = gpu.rows(tokens, shape.heads * layout.head_size),
                            .scale = 0.088F,
                            .layout = layout,
                            .window = shape.window,
                            .selected = list.empty() ? nullptr : gpu.put(list, tokens),
                            .selected_count = shape.selected};
  const int seen = shape.window > 0 ? shape.window : list.empty() ? keys : shape.selected;
  gpu.time(state, seen * layout.slice_bytes() / layout.block_tokens,
           [&](int i) { gpu->run(ops::Attend{batch, attention, {caches[i], 0, limits.context / layout.ratio}}); });
}

// DeepSeek V4's indexer.
void select_keys(benchmark::State& state) {
  constexpr KvLayout kKeys{32, 1, 128, 0, DType::kF16, 128, 4};
  constexpr int kIndexHeads = kGiantLimits.indexer_heads, kCount = kGiantLimits.indexer_count;
  const int tokens = argument(state, 0), length = argument(state, 1), keys = length / kKeys.ratio;
  Rig gpu(kGiantLimits);
  const Batch batch = gpu.batch(tokens, length);
  const std::vector<BlockTable> caches = gpu.caches(keys, kKeys);
  const IndexerTopK selection{gpu.put(std::vector<int32_t>(tokens * kCount)),  gpu.rows(tokens, kCount).data, kCount,
                              gpu.rows(tokens, kIndexHeads * kKeys.head_size), gpu.rows(tokens, kIndexHeads), kKeys};
  gpu.time(state, keys / kKeys.block_tokens * kKeys.slice_bytes(),
           [&](int i) { gpu->run(ops::SelectTopK{batch, selection, {caches[i], 0, kGiantLimits.indexer_keys}}); });
}

// DeepSeek V3's queries into the latent.
void project_heads(benchmark::State& state) {
  constexpr int kCount = 128, kPlain = 128, kRank = 512, kRotary = 64;
  const int tokens = argument(state, 0);
  Rig gpu(kGiantLimits);
  const std::vector<Matrix> weights = gpu.matrices(kLayers, DType::kQ8_0, kCount * kRank, kPlain);
  const Rows x = gpu.rows(tokens, kCount * (kPlain + kRotary)), out = gpu.rows(tokens, kCount * (kRank + kRotary));
  gpu.time(state, weights[0].bytes(), [&](int i) { gpu->run(ops::ProjectHeads{out, x, weights[i], kCount}); });
}

// Qwen3-Next's convolution and delta rule.
void delta_net(benchmark::State& state) {
  constexpr int kKeyHeads = 16, kValueHeads = 32, kSize = 128, kTaps = 4,
                kChannels = (2 * kKeyHeads + kValueHeads) * kSize;
  constexpr int kStateFloats = kValueHeads * kSize * kSize;
  const int tokens = argument(state, 0);
  Rig gpu;
  const Batch batch = gpu.batch(tokens, 4096);
  const std::vector<State> tails = gpu.states((kTaps - 1) * kChannels), states = gpu.states(kStateFloats);
  const Rows raw = gpu.rows(tokens, kChannels), taps = gpu.rows(kChannels, kTaps),
             gates = gpu.rows(tokens, kValueHeads);
  DeltaRule rule{gpu.rows(tokens, kValueHeads * kSize),
                 gpu.rows(tokens, kChannels),
                 gates,
                 gates,
                 gpu.put(std::vector<float>(kValueHeads, -1)),
                 gates.data,
                 kKeyHeads,
                 kSize,
                 kSize};
  gpu.time(state, sizeof(float) * kStateFloats, [&](int i) {
    rule.state = states[i];
    gpu->run(ops::Convolve{batch, {rule.qkv, {raw, tails[i], kTaps - 1}, taps.data}});
    gpu->run(ops::ApplyDeltaRule{batch, rule});
  });
}

// DeepSeek V4's compressors. The last token ends a group.
void compress(benchmark::State& state) {
  constexpr int kSize = 512;
  const int tokens = argument(state, 0), ratio = argument(state, 1), groups = ratio == 4 ? 2 : 1, span = groups * ratio;
  Rig gpu;
  const Batch batch = gpu.batch(tokens, 4096);
  const Rows x = gpu.rows(tokens, groups * kSize), out = gpu.rows(tokens, kSize), bias = gpu.rows(ratio, x.width);
  const std::vector<State> values = gpu.states(span * x.width), scores = gpu.states(span * x.width);
  gpu.time(state, 0, [&](int i) {
    gpu->run(ops::Compress{batch, {out, {x, values[i], span}, {x, scores[i], span}, bias.data, ratio}});
  });
}

// DeepSeek V4's hyper-connections around one branch.
void streams(benchmark::State& state) {
  constexpr int kCount = 4, kStreamWidth = 4096, kWeights = (2 + kCount) * kCount;
  const int tokens = argument(state, 0);
  Rig gpu;
  const HyperResidual residual{gpu.rows(tokens, kCount * kStreamWidth), kCount, gpu.rows(tokens, kWeights)};
  const HyperMixer mixer{gpu.rows(1, kWeights).data, gpu.rows(1, 3).data, 1e-6F, 20};
  const Rows out = gpu.rows(tokens, kStreamWidth), x = gpu.rows(tokens, kStreamWidth);
  gpu.time(state, 2 * sizeof(float) * tokens * residual.residual.width, [&](int) {
    gpu->run(ops::ReadHyperResidual{out, residual, mixer});
    gpu->run(ops::WriteHyperResidual{residual, x});
  });
}

// DeepSeek V3's router, or with 512 experts Qwen3-Next's.
void route(benchmark::State& state) {
  const int tokens = argument(state, 0), count = argument(state, 1);
  Rig gpu;
  const Batch batch = gpu.batch(tokens, tokens);
  const Routes routes = gpu.routes(tokens);
  const Rows scores = gpu.rows(tokens, count);
  const Router grouped{2.5F, Scoring::kSigmoid, true, gpu.rows(1, count).data, 8, 4};
  gpu.time(state, 0, [&](int) { gpu->run(ops::Route{batch, routes, scores, count == 512 ? Router{} : grouped}); });
}

void experts(benchmark::State& state) {
  const int tokens = argument(state, 0);
  Rig gpu(kLimits, {.int8 = argument(state, 1) != 0});
  const std::vector<ExpertTable> tables = gpu.experts(true);
  const Rows x = gpu.rows(tokens, kWidth), out = gpu.rows(tokens, kWidth);
  const Routes routes = gpu.routes(tokens);
  gpu->run(ops::Route{gpu.batch(tokens, tokens), routes, gpu.rows(tokens, kExperts), {}});
  gpu.time(state, 0, [&](int i) { gpu->run(ops::RunExperts{out, x, routes, tables[i]}); });
}

// One token's experts, all of one format. The items are weights.
// KV from pinned RAM to the ring: by one kernel, or by a copy for each slice.
void stage_slices(benchmark::State& state) {
  constexpr int kBlocks = 128;
  const size_t bytes = kLayout.slice_bytes();
  Rig gpu;
  std::vector<std::byte*> blocks(kBlocks, gpu.mapped<std::byte>(size_t{kBlocks} * kLayers * bytes));
  for (size_t block = 0; block < blocks.size(); ++block) blocks[block] += block * kLayers * bytes;
  ops::StageSlices stage{
      gpu.put(std::vector<std::byte>(bytes), kBlocks), kBlocks, bytes, gpu.put(blocks), 0, kBlocks, 0, bytes};
  gpu.time(state, kBlocks * bytes, [&](int layer) {
    stage.offset = layer * bytes;
    if (argument(state, 0) != 0) return gpu->run(stage);
    for (int block = 0; block < kBlocks; ++block)
      gpu->upload(stage.place_of(block), blocks[block] + stage.offset, bytes);
  });
}

void experts_by_format(benchmark::State& state) {
  constexpr int64_t kWeights = int64_t{3} * kPerToken * kWidth * kHidden;
  const auto type = static_cast<DType>(argument(state, 0));
  Rig gpu;
  const std::vector<ExpertTable> tables = gpu.experts(true, type, type);
  const Rows x = gpu.rows(1, kWidth), out = gpu.rows(1, kWidth);
  std::vector<int32_t> chosen(kPerToken);
  std::iota(chosen.begin(), chosen.end(), 0);
  const Routes routes{gpu.put(chosen), gpu.put(std::vector<float>(kPerToken)), kPerToken};
  state.SetLabel(std::string(info(type).name));
  gpu.time(state, bytes_of(type, kWeights), [&](int i) { gpu->run(ops::RunExperts{out, x, routes, tables[i]}); });
  state.SetItemsProcessed(state.iterations() * kLayers * kWeights);
}

void sample(benchmark::State& state) {
  const bool draws = argument(state, 0) != 0;
  Rig gpu;
  const Rows row = gpu.rows(1, kVocabulary);
  const Draw* draw = gpu.put<Draw>({draws ? Draw{0.7F, 20, 0.8F} : Draw{}});
  TokenId* token = gpu.put<TokenId>({0});
  gpu.time(state, 0, [&](int) { gpu->run(ops::Sample{token, row, draw}); });
}

// A host that answers every post at once, with zeros.
void answer(const std::stop_token& stop, Mailbox::Slot* slots) {
  while (!stop.stop_requested()) {
    for (Mailbox::Slot& slot : std::span(slots, kLayers)) {
      const uint32_t posted = std::atomic_ref(slot.posted).load(std::memory_order_acquire);
      if (posted != slot.answered) std::atomic_ref(slot.answered).store(posted, std::memory_order_release);
    }
  }
}

// All the layers of a decode step, with the experts in VRAM or handed to the host.
void decode_layers(benchmark::State& state) {
  constexpr int kLength = 512;
  const bool resident = argument(state, 0) != 0;
  Rig gpu(kLimits, {.is_plain = argument(state, 1) == 0});
  gpu->announce(Decoding::kAllRows);
  const auto wq = gpu.matrices(kLayers, DType::kQ4_K, kQWidth, kWidth);
  const auto wk = gpu.matrices(kLayers, DType::kQ4_K, kKvWidth, kWidth);
  const auto wv = gpu.matrices(kLayers, DType::kQ6_K, kKvWidth, kWidth);
  const auto wo = gpu.matrices(kLayers, DType::kQ4_K, kWidth, kQWidth);
  const auto router = gpu.matrices(kLayers, DType::kF32, kExperts, kWidth);
  const std::vector<ExpertTable> tables = gpu.experts(resident);
  const std::vector<BlockTable> caches = gpu.caches(kLength);
  const Rows x = gpu.rows(1, kWidth), normed = gpu.rows(1, kWidth), scores = gpu.rows(1, kExperts);
  const float* norm = gpu.rows(1, kWidth).data;
  const Qkv qkv{gpu.rows(1, kQWidth),
                gpu.rows(1, kKvWidth),
                gpu.rows(1, kKvWidth),
                norm,
                norm,
                1e-6F,
                {RopeStyle::kHalves, kHeadSize, norm}};
  const Attention attention{gpu.rows(1, kQWidth), gpu.rows(1, kHeads).data, qkv.q, 0.088F, kLayout};
  const Routes routes = gpu.routes(1);
  const Mailbox mailbox{gpu.mapped<Mailbox::Slot>(kLayers),
                        gpu.mapped<Mailbox::Control>(1),
                        gpu.mapped<float>(kWidth),
                        gpu.mapped<int32_t>(kPerToken),
                        gpu.mapped<float>(kPerToken),
                        gpu.mapped<float>(kWidth),
                        5000};
  Batch batch = gpu.batch(1, kLength);
  auto* step = gpu.put<uint32_t>({0});
  auto* next_step = gpu.mapped<uint32_t>(1);
  batch.step = step;

  const std::jthread host(answer, mailbox.slots);
  const auto layer = [&](int i) {
    if (i == 0) gpu->upload(step, next_step, sizeof *step);
    gpu->run(ops::RmsNorm{normed, x, norm, 1e-6F});
    gpu->run(ops::Project{normed,
                          std::array<Projection, 3>{{{qkv.q.data, wq[i]}, {qkv.k.data, wk[i]}, {qkv.v.data, wv[i]}}}});
    gpu->run(ops::RotateAndStore{batch, qkv, kLayout, caches[i]});
    gpu->run(ops::Attend{batch, attention, {caches[i], 0, kLimits.context}});
    gpu->run(ops::Project{attention.out, std::array{Projection{x.data, wo[i], nullptr, 1, true}}});
    gpu->run(ops::RmsNorm{normed, x, norm, 1e-6F});
    gpu->run(ops::Project{normed, std::array{Projection{scores.data, router[i]}}});
    gpu->run(ops::Route{batch, routes, scores, {}});
    gpu->run(ops::PostMisses{batch, mailbox, i, normed, routes, tables[i]});
    if (resident) gpu->run(ops::RunExperts{x, normed, routes, tables[i]});
    gpu->run(ops::AddReply{batch, mailbox, i, x});
  };
  gpu.time(state, 0, layer, [&] { ++*next_step; });
}

// Setting a case up takes longer than timing it, so the number of iterations is fixed and not searched for.
void timed(benchmark::internal::Benchmark* cases) {
  cases->Iterations(20)->UseRealTime()->Unit(benchmark::kMillisecond);
}

void by_length(benchmark::internal::Benchmark* cases) { timed(cases->ArgNames({"tokens", "length"})); }

BENCHMARK(decode_layers)->ArgNames({"resident", "fused"})->ArgsProduct({{0, 1}, {0, 1}})->Apply(timed);
BENCHMARK(project)
    ->ArgNames({"format", "tokens", "int8"})
    ->ArgsProduct({benchmark::CreateDenseRange(0, kDTypes.size() - 1, 1), {1}, {0}})
    ->ArgsProduct({{static_cast<int>(DType::kQ4_K)}, {4, 16}, {0}})
    ->ArgsProduct({{static_cast<int>(DType::kQ4_K)}, {17, 512, 2048}, {0, 1}})
    ->Apply(timed);
BENCHMARK(logits)->Apply(timed);
BENCHMARK_CAPTURE(attend, qwen3, kQwen3)->ArgsProduct({{1}, {512, 4096, 32768}})->Args({2048, 2048})->Apply(by_length);
BENCHMARK_CAPTURE(attend, gpt_oss_window, kGptOssWindow)->ArgsProduct({{1, 512}, {4096}})->Apply(by_length);
BENCHMARK_CAPTURE(attend, gemma3, kGemma3)->ArgsProduct({{1, 512}, {4096}})->Apply(by_length);
BENCHMARK_CAPTURE(attend, deepseek_v3, kDeepSeekV3)
    ->ArgsProduct({{1}, {512, 4096, 32768}})
    ->Args({512, 4096})
    ->Apply(by_length);
BENCHMARK_CAPTURE(attend, deepseek_v3_expanded, kExpandedV3)->Args({512, 4096})->Apply(by_length);
BENCHMARK_CAPTURE(attend, deepseek_v4, kDeepSeekV4)->ArgsProduct({{1, 512}, {32768}})->Apply(by_length);
BENCHMARK(select_keys)->ArgsProduct({{1}, {4096, 32768, 1 << 20}})->Args({512, 32768})->Apply(by_length);
BENCHMARK(project_heads)->ArgName("tokens")->Arg(1)->Arg(4)->Arg(5)->Arg(512)->Apply(timed);
BENCHMARK(delta_net)->ArgName("tokens")->Arg(1)->Arg(2048)->Apply(timed);
BENCHMARK(compress)->ArgNames({"tokens", "ratio"})->ArgsProduct({{1, 2048}, {4, 128}})->Apply(timed);
BENCHMARK(streams)->ArgName("tokens")->Arg(1)->Arg(2048)->Apply(timed);
BENCHMARK(route)->ArgNames({"tokens", "experts"})->ArgsProduct({{1, 2048}, {256, 512}})->Apply(timed);
BENCHMARK(stage_slices)->ArgName("gathered")->DenseRange(0, 1)->Apply(timed);
BENCHMARK(experts)
    ->ArgNames({"tokens", "int8"})
    ->ArgsProduct({{1, 16}, {0}})
    ->ArgsProduct({{17, 512, 2048}, {0, 1}})
    ->Apply(timed);
BENCHMARK(experts_by_format)->ArgName("format")->DenseRange(0, kDTypes.size() - 1)->Apply(timed);
BENCHMARK(sample)->ArgName("draws")->DenseRange(0, 1)->Apply(timed);

}  // namespace
}  // namespace moraine

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  try {
    if (!moraine::has_nvidia_hardware() && std::getenv("MORAINE_CUDA_MODULE") == nullptr) {
      std::puts("cuda_bench: skipped, there is no NVIDIA GPU");
      return 0;
    }
    benchmark::AddCustomContext("gpu", moraine::open_cuda_backend(0)->info().name);
    benchmark::RunSpecifiedBenchmarks();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cuda_bench: %s\n", error.what());
    return 1;
  }
  return 0;
}
