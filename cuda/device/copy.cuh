#pragma once

#include "cuda/device/kernel.cuh"

// Copying to and from host memory.
namespace moraine::cuda {

// The threads that share a job: a whole grid, or the last block of one.
struct Workers {
  int own;
  int count;

  __device__ __forceinline__ static Workers of_block() { return {thread_id(), block_threads()}; }
  __device__ __forceinline__ static Workers of_grid() {
    return {static_cast<int>(grid_thread_id()), static_cast<int>(gridDim.x * blockDim.x)};
  }
};

// A thread loads this many float4s before it stores any, so that they cross PCIe together.
inline constexpr int kCopyBatch = 4;

// Sets the i-th float4 of `rows` to value(i), for each i.
template <class Value>
__device__ __forceinline__ void fill(Workers workers, Rows rows, Value value) {
  auto* out = reinterpret_cast<float4*>(rows.data);
  const auto count = static_cast<int>(int64_t{rows.count} * rows.width / 4);
  const int step = workers.count;
  for (int first = workers.own; first < count; first += kCopyBatch * step) {
    float4 values[kCopyBatch];
#pragma unroll
    for (int i = 0; i < kCopyBatch; ++i) values[i] = value(first + i * step < count ? first + i * step : first);
#pragma unroll
    for (int i = 0; i < kCopyBatch; ++i) {
      if (first + i * step < count) out[first + i * step] = values[i];
    }
  }
}

}  // namespace moraine::cuda
