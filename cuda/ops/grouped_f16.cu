// The grouped GEMM on the f16 tensor cores, with weights that are dequantised into shared memory.
#include "cuda/device/grouped.cuh"
#include "cuda/device/tiles.cuh"

namespace moraine::cuda {
namespace {

// Each warp takes 16 outputs for all of the group's rows.
struct MultiplyHalves {
  static constexpr int kThreads = kTileOutputs / 16 * kWarp;
  static constexpr int kBlocks = 2;
  static constexpr int kDepth = 64;

  struct Shared {
    Tile<kGroupRows, kDepth> x;
    Tile<kTileOutputs, kDepth> weights;
    int sources[kGroupRows];
  };

  GroupedProducts job;
  HalfRows x;

  __device__ void run() const {
    const RowGroup group = job.group();
    if (group.count == 0) return;
    const Matrix weights = job.weights(group);

    auto& shared = block_shared<Shared>();
    if (thread_id() < group.count) shared.sources[thread_id()] = job.source(group.first + thread_id());

    float sums[kGroupRows / 16][2][4] = {};
    for (int first_col = 0; first_col < x.width; first_col += kDepth) {
      __syncthreads();
      fetch_x(shared, group.count, first_col);
      decode_weights(shared, weights, job.first_output(), first_col);
      await_tiles();
      multiply(sums, shared, group.count);
    }

#pragma unroll
    for (int i = 0; i < kGroupRows / 8; ++i) {
      const int member = i / 2 * 16 + result_row(i % 2);
      if (member >= group.count) continue;
      const float scale = x.scales[shared.sources[member]];
      float* out = job.projection().out + int64_t{group.first + member} * weights.rows;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int output = job.first_output() + 16 * warp_id() + 8 * side + result_col();
        if (output >= weights.rows) continue;
        *reinterpret_cast<float2*>(out + output) = {scale * sums[i / 2][side][i % 2 * 2],
                                                    scale * sums[i / 2][side][i % 2 * 2 + 1]};
      }
    }
  }

  // Rows of the tile past the group's end keep their stale values. A row affects only its own results, which are
  // dropped.
  __device__ __forceinline__ void fetch_x(Shared& shared, int count, int first_col) const {
    constexpr int kPieces = kDepth / 8;
    const int col = thread_id() % kPieces * 8;
    for (int member = thread_id() / kPieces; member < count; member += kThreads / kPieces) {
      shared.x.fetch(member, col,
                     first_col + col < x.width ? x.row(shared.sources[member]) + first_col + col : nullptr);
    }
  }

  __device__ __forceinline__ static void decode_weights(Shared& shared, const Matrix& weights, int first_output,
                                                        int first_col) {
    constexpr int kPieces = kDepth / 16;
    const int col = thread_id() % kPieces * 16;
    constexpr int kStep = kThreads / kPieces;
    const int row = thread_id() / kPieces;
    int64_t rows[kTileOutputs / kStep];
#pragma unroll
    for (int i = 0; i < kTileOutputs / kStep; ++i) rows[i] = min(first_output + row + i * kStep, weights.rows - 1);
    decode_sixteens(weights, rows, first_col + col, [&](int i, const Sixteen& decoded) {
      shared.weights.eight(row + i * kStep, col) = decoded.halves(0);
      shared.weights.eight(row + i * kStep, col + 8) = decoded.halves(1);
    });
  }

  __device__ __forceinline__ static void multiply(float (&sums)[kGroupRows / 16][2][4], const Shared& shared,
                                                  int count) {
    uint32_t b[kDepth / 16][4];
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) shared.weights.load_rows(b[k], 16 * warp_id(), 16 * k);
#pragma unroll
    for (int m = 0; m < kGroupRows / 16; ++m) {
      if (16 * m >= count) continue;
#pragma unroll
      for (int k = 0; k < kDepth / 16; ++k) {
        uint32_t a[4];
        shared.x.load_left(a, 16 * m, 16 * k);
        multiply_add(sums[m][0], a, b[k][0], b[k][1]);
        multiply_add(sums[m][1], a, b[k][2], b[k][3]);
      }
    }
  }
};

}  // namespace

void multiply_groups(const Queue& queue, const GroupedProducts& job, const HalfRows& x) {
  launch(queue, MultiplyHalves{job, x}, job.grid());
}

}  // namespace moraine::cuda
