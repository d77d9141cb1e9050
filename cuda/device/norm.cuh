#pragma once

#include "cuda/device/kernel.cuh"

// RMSNorm, for its own kernel and for those that it is fused into. A row's squares are summed in *pieces*, each by one
// warp, and the pieces in order. So the result has the same bits in a block of any size.
namespace moraine::cuda {

struct Norm {
  static constexpr int kPiece = 16 * kWarp;
  static constexpr int kMostPieces = 128;  // that a block sums between two barriers

  ops::RmsNorm op;  // none if its weight is null

  __device__ __forceinline__ bool exists() const { return op.weight != nullptr; }

  // The factor of a row that is one piece. The whole warp calls it.
  __device__ __forceinline__ float warp_scale(int64_t row) const { return scale_for(squares(row, 0)); }

  // The factor of any row. The whole block calls it.
  __device__ __forceinline__ float block_scale(int64_t row) const {
    struct Shared {
      float sums[kMostPieces];
    };
    auto& sums = block_shared<Shared>().sums;
    float total = 0;
    for (int first = 0; first * kPiece < op.x.width; first += kMostPieces) {
      const int pieces = min(ceil_div(op.x.width, +kPiece) - first, +kMostPieces);
      for (int piece = warp_id(); piece < pieces; piece += block_threads() / kWarp) {
        const float sum = squares(row, first + piece);
        if (lane_id() == 0) sums[piece] = sum;
      }
      __syncthreads();
      for (int piece = 0; piece < pieces; ++piece) total += sums[piece];
      __syncthreads();
    }
    return scale_for(total);
  }

  // Normalises the four values from column `col` of a row whose weights are `weights`.
  __device__ __forceinline__ static void apply(float* values, const float* weights, int col, float scale) {
    const float4 weight = four(weights, col);
    values[0] = __fmul_rn(values[0] * weight.x, scale);
    values[1] = __fmul_rn(values[1] * weight.y, scale);
    values[2] = __fmul_rn(values[2] * weight.z, scale);
    values[3] = __fmul_rn(values[3] * weight.w, scale);
  }

  // Writes a row of the result. Each of `threads` callers has its own number.
  __device__ __forceinline__ void write(int64_t row, float scale, int thread, int threads) const {
    const float* weights = op.weight + static_cast<int>(row) % op.weight_rows * op.x.width;
    for (int col = 4 * thread; col < op.x.width; col += 4 * threads) {
      const float4 in = four(op.x.row(row), col);
      float values[4] = {in.x, in.y, in.z, in.w};
      apply(values, weights, col, scale);
      float4& out = four(op.out.row(row), col);
      out = op.adds ? float4{out.x + values[0], out.y + values[1], out.z + values[2], out.w + values[3]}
                    : float4{values[0], values[1], values[2], values[3]};
    }
  }

  // All of the op for one row. The whole block calls it.
  __device__ __forceinline__ void run_row(int64_t row) const {
    write(row, block_scale(row), thread_id(), block_threads());
  }

 private:
  __device__ __forceinline__ float squares(int64_t row, int piece) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPiece / (4 * kWarp); ++i) {
      const int col = piece * kPiece + 4 * (i * kWarp + lane_id());
      const float4 x = col < op.x.width ? four(op.x.row(row), col) : float4{0, 0, 0, 0};
      sum = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum))));
    }
    return warp_reduce(sum, Sum{});
  }

  __device__ __forceinline__ float scale_for(float squares) const {
    return rsqrtf(squares / static_cast<float>(op.x.width) + op.epsilon);
  }
};

}  // namespace moraine::cuda
