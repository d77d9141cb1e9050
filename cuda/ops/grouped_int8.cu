// The grouped GEMM on the int8 tensor cores.
//
// Weights keep their codes, so nothing is rounded but the activations. One mma takes 16 columns, which share a scale on
// either side, and its integer sums are scaled into floats at once. With w = scale * code + offset, a span adds
//   (w.scale * sum of products) * x.scale + w.offset * x.sum
#include "cuda/device/grouped.cuh"
#include "cuda/device/tiles.cuh"

namespace moraine::cuda {
namespace {

// A warp takes 32 outputs for every other eight of the group's rows, so a short group still occupies all warps.
struct MultiplyBytes {
  static constexpr int kThreads = 2 * kTileOutputs;
  static constexpr int kBlocks = 2;
  static constexpr int kSpans = 4;  // in a stage
  static constexpr int kEights = kGroupRows / 16;
  // An integer sum that starts from the bits of this float is a float at once, too large by as much.
  static constexpr float kStart = 0x1.8p23F;

  // The padding puts the eight rows that a warp reads together in different banks.
  struct Operand {
    uint4 codes[kGroupRows][kSpans + 1];
    alignas(16) float2 scales[kSpans][kGroupRows + 4];

    __device__ __forceinline__ uint32_t word(int row, int span) const {
      return reinterpret_cast<const uint32_t*>(&codes[row][span])[lane_id() % 4];
    }
  };
  static_assert(kTileOutputs == kGroupRows);

  struct Shared {
    Operand x[2];  // one arrives while the other is used
    Operand weights;
    int sources[kGroupRows];
  };

  using Sums = float[kEights][2][4];

  GroupedProducts job;
  ByteRows x;

  __device__ void run() const {
    const RowGroup group = job.group();
    if (group.count == 0) return;
    const Matrix weights = job.weights(group);
    const int stride = row_bytes(weights.type, x.width);

    auto& shared = block_shared<Shared>();
    if (thread_id() < group.count) shared.sources[thread_id()] = job.source(group.first + thread_id());
    __syncthreads();
    fetch_x(shared, 0, group.count);

    Sums sums = {};
    for (int stage = 0; stage * kSpans < x.spans(); ++stage) {
      unpack_weights(shared.weights, weights, stride, stage);
      await_tiles();
      fetch_x(shared, stage + 1, group.count);
      const int spans = min(+kSpans, x.spans() - stage * kSpans);
#pragma unroll 1
      for (int span = 0; span < spans; ++span) add_span(sums, shared.weights, shared.x[stage % 2], span, group.count);
      __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < kEights * 8; ++i) {
      const int member = first_member(i / 8) + result_col() + i % 2;
      const int output = job.first_output() + own_output(i / 2 % 4);
      if (member < group.count && output < weights.rows) {
        store_product(job.projection(), group.first + member, output, sums[i / 8][i / 4 % 2][i % 4]);
      }
    }
  }

  // A lane has a part in four outputs, and in two members of each eight.
  __device__ __forceinline__ static int own_output(int i) { return warp_id() / 2 * 32 + 8 * i + lane_id() / 4; }
  __device__ __forceinline__ static int first_member(int eight) { return 16 * eight + warp_id() % 2 * 8; }

  // Rows past the group's end keep their stale values. A row affects only its own results, which are dropped.
  __device__ __forceinline__ void fetch_x(Shared& shared, int stage, int count) const {
    Operand& tile = shared.x[stage % 2];
    const int span = thread_id() % kSpans;
    if (stage * kSpans + span >= x.spans()) return;
    for (int member = thread_id() / kSpans; member < count; member += kThreads / kSpans) {
      const int64_t at = int64_t{shared.sources[member]} * x.spans() + stage * kSpans + span;
      __pipeline_memcpy_async(&tile.codes[member][span], x.codes + at, sizeof(uint4));
      __pipeline_memcpy_async(&tile.scales[span][member], x.scales + at, sizeof(float2));
    }
  }

  __device__ __forceinline__ void unpack_weights(Operand& tile, const Matrix& weights, int stride, int stage) const {
    constexpr int kStep = kThreads / kSpans;
    constexpr int kRows = kTileOutputs / kStep;
    const int span = thread_id() % kSpans;
    const int first = thread_id() / kSpans;
    if (stage * kSpans + span >= x.spans()) return;
    AnyGroup groups[kRows];
    visit_blocks(weights.type, [&]<class Format>(Format) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = min(job.first_output() + first + i * kStep, weights.rows - 1);
        groups[i] = read_any_group<Format>(weights.data + int64_t{row} * stride, stage * kSpans + span);
      }
    });
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const AnyGroup& group = groups[i];
      // Without its last two bits, a scale times kStart is exact, and so cancels exactly.
      const float scale = __uint_as_float(__float_as_uint(group.scale) & ~3U);
      tile.codes[first + i * kStep][span] = {group.words[0], group.words[1], group.words[2], group.words[3]};
      tile.scales[span][first + i * kStep] = {scale, fmaf(-scale, static_cast<float>(group.zero), group.offset)};
    }
  }

  __device__ __forceinline__ static void add_span(Sums& sums, const Operand& weights, const Operand& x, int span,
                                                  int count) {
    uint32_t codes[4];
    float2 scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes[i] = weights.word(own_output(i), span);
      scales[i] = weights.scales[span][own_output(i)];
    }
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      if (first_member(eight) >= count) continue;
      const uint32_t in = x.word(first_member(eight) + lane_id() / 4, span);
      const float4 two = *reinterpret_cast<const float4*>(&x.scales[span][first_member(eight) + result_col()]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t whole[4];
        multiply_bytes(whole, codes[2 * half], codes[2 * half + 1], in, __float_as_uint(kStart));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 own = scales[2 * half + i / 2];
          const float product = fmaf(__uint_as_float(whole[i]), own.x, -kStart * own.x);
          float& sum = sums[eight][half][i];
          sum = fmaf(product, i % 2 == 0 ? two.x : two.z, fmaf(own.y, i % 2 == 0 ? two.y : two.w, sum));
        }
      }
    }
  }
};

}  // namespace

void multiply_groups(const Queue& queue, const GroupedProducts& job, const ByteRows& x) {
  launch(queue, MultiplyBytes{job, x}, job.grid());
}

}  // namespace moraine::cuda
