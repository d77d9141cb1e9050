#pragma once

#include "cuda/device/kernel.cuh"

namespace moraine::cuda {

// Activations for the tensor cores: row i is scales[i] times its f16 values. A scale is 1 unless f16's range would cut
// the row off at either end. It is always a power of two, so applying and undoing it are exact.
struct HalfRows {
  uint16_t* values = nullptr;
  float* scales = nullptr;
  int width = 0;

  static HalfRows take(Scratch& scratch, size_t rows, int width) {
    return {scratch.take<uint16_t>(rows * width), scratch.take<float>(rows), width};
  }
  static size_t row_bytes(int width) { return sizeof(uint16_t) * width + sizeof(float); }

  __device__ __forceinline__ uint16_t* row(int64_t i) const { return values + i * width; }

  // Sets row i to value(0), value(1) and so on, and picks its scale. The whole block calls it.
  template <class Value>
  __device__ __forceinline__ void fill(int64_t i, Value value) const {
    float largest = 0;
    for (int col = thread_id(); col < width; col += block_threads()) largest = fmaxf(largest, fabsf(value(col)));
    largest = block_reduce(largest, Max{});
    const bool fits = largest == 0 || (largest >= 0x1p-6F && largest <= 0x1p15F);
    const float exponent_only = __uint_as_float(__float_as_uint(largest) & 0x7f800000U);
    const float scale = fits ? 1 : fmaxf(exponent_only * 0x1p-14F, 0x1p-40F);
    const float inverse = 1 / scale;
    uint16_t* out = row(i);
    for (int col = thread_id(); col < width; col += block_threads()) out[col] = float_to_half(value(col) * inverse);
    if (thread_id() == 0) scales[i] = scale;
  }
};

}  // namespace moraine::cuda
