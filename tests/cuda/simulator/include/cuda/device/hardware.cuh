#pragma once

// Stands in for cuda/device/hardware.cuh. Matrices are laid over the lanes as the PTX ISA lays out ldmatrix and
// mma.m16n8k16.
#include <cuda_runtime.h>

#include <atomic>

#include "core/half.h"

namespace moraine::cuda {

template <class T>
T& block_shared() {
  static char key;
  return *static_cast<T*>(simt::shared_memory(&key, sizeof(T)));
}

inline uint32_t load_acquire(const uint32_t* address) {
  if (!simt::poll_host()) return 0;
  return std::atomic_ref(*const_cast<uint32_t*>(address)).load(std::memory_order_acquire);
}

inline void store_release(uint32_t* address, uint32_t value) {
  simt::tell_host();
  std::atomic_ref(*address).store(value, std::memory_order_release);
}

inline int64_t nanoseconds() { return simt::device_time(); }

inline void take_turn() {}
inline int unhoisted(int value) { return value; }

inline uint32_t pack_halves(float low, float high) {
  // Unlike float_to_half(), the instruction overflows to infinity.
  const auto round = [](float value) -> uint32_t { return float_to_half(value) + (std::abs(value) >= 65520 ? 1 : 0); };
  return round(low) | (round(high) << 16);
}

inline void load_matrices(uint32_t (&words)[4], const uint16_t* row, bool transposed = false) {
  simt::require_shared(row, 16);
  const simt::Offer* rows = simt::exchange(row, 16, __LINE__);
  const int g = threadIdx.x % simt::kLanes / 4;
  const int t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int r, int c) -> uint32_t {
      return simt::offered<uint16_t[8]>(rows, 8 * i + (transposed ? c : r))[transposed ? r : c];
    };
    words[i] = at(g, 2 * t) | (at(g, 2 * t + 1) << 16);
  }
}

inline void load_matrices_transposed(uint32_t (&words)[4], const uint16_t* row) { load_matrices(words, row, true); }

inline void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t left, uint32_t right) {
  struct Operands {
    float a[8];
    float b[4];
  } own{};
  for (int i = 0; i < 8; ++i) own.a[i] = half_to_float(a[i / 2] >> (i % 2 * 16));
  for (int i = 0; i < 4; ++i) own.b[i] = half_to_float((i < 2 ? left : right) >> (i % 2 * 16));
  const simt::Offer* all = simt::exchange(&own, sizeof own, __LINE__);
  const int g = threadIdx.x % simt::kLanes / 4;
  const int t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    for (int holder = 0; holder < 4; ++holder) {
      // It has depths 2 holder, 2 holder + 1, and the two that are 8 further on.
      const float* row = simt::offered<Operands>(all, 4 * g + holder).a + i / 2 * 2;
      const float* col = simt::offered<Operands>(all, 4 * (2 * t + i % 2) + holder).b;
      c[i] += row[0] * col[0] + row[1] * col[1] + row[4] * col[2] + row[5] * col[3];
    }
  }
}

inline void multiply_bytes(uint32_t (&c)[4], uint32_t top, uint32_t bottom, uint32_t b, uint32_t start) {
  const uint32_t own[3] = {top, bottom, b};
  const simt::Offer* all = simt::exchange(own, sizeof own, __LINE__);
  const int g = threadIdx.x % simt::kLanes / 4;
  const int t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    c[i] = start;
    for (int holder = 0; holder < 4; ++holder) {
      c[i] += __dp4a(simt::offered<int[3]>(all, 4 * g + holder)[i / 2],
                     simt::offered<int[3]>(all, 4 * (2 * t + i % 2) + holder)[2], 0);
    }
  }
}

}  // namespace moraine::cuda
