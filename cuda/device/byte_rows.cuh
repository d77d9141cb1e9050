#pragma once

#include "cuda/device/matvec.cuh"

namespace moraine::cuda {

// Activations for the tensor cores in int8, rounded as a decode mat-vec rounds them: in spans of 16 with a scale each.
struct ByteRows {
  struct alignas(8) Span {
    float scale;
    float sum;  // of the span's rounded values
  };

  uint4* codes = nullptr;  // [rows][spans()]
  Span* scales = nullptr;  // [rows][spans()]
  int width = 0;           // a multiple of 16

  static ByteRows take(Scratch& scratch, size_t rows, int width) {
    const size_t spans = rows * (width / 16);
    return {scratch.take<uint4>(spans), scratch.take<Span>(spans), width};
  }

  MORAINE_HD int spans() const { return width / 16; }

  // Sets row i to value(0), value(1) and so on. The whole block calls it.
  template <class Value>
  __device__ __forceinline__ void fill(int64_t i, Value value) const {
    for (int span = thread_id(); span < spans(); span += block_threads()) {
      float values[16];
#pragma unroll
      for (int j = 0; j < 16; ++j) values[j] = value(16 * span + j);
      const QuantisedSpan rounded = quantise_span(values);
      const auto word = [&](int w) { return static_cast<uint32_t>(rounded.codes[w]); };
      codes[i * spans() + span] = {word(0), word(1), word(2), word(3)};
      scales[i * spans() + span] = {rounded.scale, rounded.scale * static_cast<float>(rounded.code_sum)};
    }
  }
};

}  // namespace moraine::cuda
