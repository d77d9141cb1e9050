// QK-norm, RoPE and the write to the KV cache, in one kernel.
#include "cuda/device/history.cuh"

namespace moraine::cuda {
namespace {

// Whether all values of a query head change, and not only the pairs that turn.
MORAINE_HD bool changes_whole_queries(const Qkv& qkv) { return qkv.q_norm != nullptr || qkv.temperature.scale != 0; }

// As sincosf(), which takes local memory for large angles. The angle is counted in turns, in two floats, so that
// dropping the whole turns loses nothing.
__device__ __forceinline__ float2 sine_and_cosine(float angle) {
  constexpr double kTurns = 0.15915494309189533577;  // for each radian
  constexpr auto kHigh = static_cast<float>(kTurns);
  constexpr auto kLow = static_cast<float>(kTurns - kHigh);
  const float high = __fmul_rn(angle, kHigh);
  const float low = fmaf(angle, kLow, fmaf(angle, kHigh, -high));
  float2 result;
  sincospif(2 * (high - rintf(high) + low), &result.x, &result.y);
  return result;
}

// Grid: rows, heads of q, k and v in that order. A thread takes two values: a pair that turns, or two that do not.
// Where the rest of a head of q stays as it is, a block takes the turning pairs of several heads.
struct RotateAndStore {
  static constexpr int kThreads = KvLayout::kMaxLatentSize / 2;

  const int32_t* positions;
  const int32_t* slots;
  Qkv qkv;
  KvLayout layout;
  BlockTable table;
  int q_blocks;

  __device__ void run() const {
    const Rope& rope = qkv.rope;
    const int row = static_cast<int>(blockIdx.x);
    const int kv_head = static_cast<int>(blockIdx.y) - q_blocks;  // As in the cache, values count as further heads.
    const bool is_q = kv_head < 0;
    const bool is_v = kv_head >= layout.kv_heads;
    const float* norm = is_q ? qkv.q_norm : is_v ? nullptr : qkv.k_norm;

    int q_head = static_cast<int>(blockIdx.y);
    int turn = thread_id() - rope.first / 2;
    if (is_q && !changes_whole_queries(qkv)) {
      const int item = q_head * block_threads() + thread_id();
      q_head = item / (rope.dims / 2);
      turn = item % (rope.dims / 2);
    }
    const int size = is_v ? layout.value_size() : layout.head_size;
    float* head = is_q   ? qkv.q.row(row) + q_head * layout.head_size
                  : is_v ? qkv.v.row(row) + (kv_head - layout.kv_heads) * size
                         : qkv.k.row(row) + kv_head * layout.head_size;
    const bool turns = !is_v && turn >= 0 && 2 * turn < rope.dims;
    const bool apart = turns && rope.style == RopeStyle::kHalves;
    const int first = rope.first + (apart ? turn : 2 * turn);
    const int second = first + (apart ? rope.dims / 2 : 1);
    const bool exists = first < size && (!is_q || q_head * layout.head_size < qkv.q.width);
    const int normed = norm == nullptr ? 0 : layout.head_size - qkv.unnormed;

    // These loads do not depend on each other, so they are all in flight together.
    const int position = positions[row];
    const int slot = slots[row];
    const float frequency = turns ? rope.frequencies[turn] : 0;
    const float2 weight{first < normed ? norm[first] : 1, second < normed ? norm[second] : 1};
    float2 pair = exists ? float2{head[first], head[second]} : float2{0, 0};
    if (position < 0 || (position + 1) % layout.ratio != 0) return;
    const int key = position / layout.ratio;
    std::byte* block = is_q ? nullptr : table.block(slot, key / layout.block_tokens);

    if (norm != nullptr) {
      const float own = (first < normed ? pair.x * pair.x : 0) + (second < normed ? pair.y * pair.y : 0);
      const float scale = rsqrtf(block_reduce(own, Sum{}) / static_cast<float>(normed) + qkv.epsilon);
      pair = {first < normed ? pair.x * scale * weight.x : pair.x,
              second < normed ? pair.y * scale * weight.y : pair.y};
    }
    if (turns) {
      const auto [sine, cosine] = sine_and_cosine(static_cast<float>(key * layout.ratio) * frequency);
      pair = {rope.magnitude * (pair.x * cosine - pair.y * sine), rope.magnitude * (pair.x * sine + pair.y * cosine)};
    }
    if (!is_q && layout.quantized()) {
      auto& values = block_shared<float[2 * kThreads]>();
      values[first] = pair.x;
      values[second] = pair.y;
      __syncthreads();
      quantize({values[2 * thread_id()], values[2 * thread_id() + 1]}, block, kv_head, key);
      return;
    }
    if (!exists) return;
    if (is_q) {
      const float temperature = qkv.temperature.scale == 0 ? 1 : qkv.temperature.at(position);
      head[first] = pair.x * temperature;
      head[second] = pair.y * temperature;
    } else {
      uint16_t* cached = layout.halves(block, kv_head, key);
      cached[first] = float_to_half(pair.x);
      cached[second] = float_to_half(pair.y);
    }
  }

  // Stores a head as q8_0. The whole block calls it, each thread with two adjacent values.
  __device__ __forceinline__ void quantize(float2 pair, std::byte* block, int kv_head, int position) const {
    const int col = 2 * thread_id();
    const uint16_t scale = kv_q8::scale_for(warp_reduce<kv_q8::kGroup / 2>(fmaxf(fabsf(pair.x), fabsf(pair.y)), Max{}));
    if (col >= layout.size_of(kv_head)) return;
    uint8_t* codes = layout.codes(block, kv_head, position);
    codes[col] = kv_q8::encode(pair.x, half_to_float(scale));
    codes[col + 1] = kv_q8::encode(pair.y, half_to_float(scale));
    if (col % kv_q8::kGroup == 0) layout.scales(block, kv_head, position)[col / kv_q8::kGroup] = scale;
  }
};

// A block takes a row: it pools that row's key, and stores it.
struct PoolAndStore {
  static constexpr int kThreads = RotateAndStore::kThreads;

  Batch batch;
  Compression pool;
  RotateAndStore store;

  __device__ void run() const {
    const int row = static_cast<int>(blockIdx.x);
    for (int channel = thread_id(); channel < pool.out.width; channel += block_threads()) {
      pool.out.row(row)[channel] = pool.at(batch, row, channel);
      if (!batch.is_tentative) remember(batch, pool, row, channel);
    }
    __syncthreads();
    store.run();
  }
};

int threads_for_head(const KvLayout& layout) { return round_up(layout.head_size / 2, kWarp); }

}  // namespace

void enqueue(const Queue& queue, const ops::RotateAndStore& op) {
  const int heads = op.qkv.q.width / op.layout.head_size;
  const int threads = threads_for_head(op.layout);
  const int q_blocks = changes_whole_queries(op.qkv) ? heads : ceil_div(heads * (op.qkv.rope.dims / 2), threads);
  launch(queue, RotateAndStore{op.batch.positions, op.batch.slots, op.qkv, op.layout, op.table, q_blocks},
         dim3(op.batch.rows, q_blocks + (op.layout.latent() ? 1 : 2) * op.layout.kv_heads), threads);
}

void pool_and_store(const Queue& queue, const ops::Compress& pool, const ops::RotateAndStore& store) {
  const RotateAndStore then{store.batch.positions, store.batch.slots, store.qkv, store.layout, store.table, 0};
  launch(queue, PoolAndStore{pool.batch, pool.compression, then}, pool.batch.rows, threads_for_head(store.layout));
}

}  // namespace moraine::cuda
