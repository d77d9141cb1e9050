#pragma once

#include "cuda/device/kernel.cuh"

namespace moraine::cuda {

// Copies the inputs behind one channel of the output to the history's tail, if their row outlasts the step.
__device__ __forceinline__ void remember(const Batch& batch, const History& history, int row, int channel,
                                         int channels) {
  if (!history.outlasts_step(batch, row)) return;
  float* tail = history.in_tail(batch, row);
  for (int col = channel; col < history.rows.width; col += channels) tail[col] = history.rows.row(row)[col];
}

__device__ __forceinline__ void remember(const Batch& batch, const Convolution& op, int row, int channel) {
  remember(batch, op.x, row, channel, op.out.width);
}

__device__ __forceinline__ void remember(const Batch& batch, const Compression& op, int row, int channel) {
  remember(batch, op.values, row, channel, op.out.width);
  if (op.has_scores()) remember(batch, op.scores, row, channel, op.out.width);
}

}  // namespace moraine::cuda
