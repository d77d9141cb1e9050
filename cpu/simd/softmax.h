#pragma once

#include "cpu/address.h"
#include "cpu/simd/entry.h"
#include "cpu/simd/vector.h"

// What the two attention kernels share: the arithmetic of a Softmax, and reading queries and cached keys.
namespace moraine::cpu::MORAINE_ISA {

constexpr int kMaxSize = KvLayout::kMaxLatentSize;
constexpr float kMasked = -__builtin_inff();

// Adding this rounds a float of under 2^22 to an integer, and leaves that in the low bits.
constexpr float kRound = 12582912.0F;

MORAINE_INLINE Floats rounded(Floats x) { return (x + kRound) - kRound; }

// 2^n for a whole n of at most 0, or 0 where that would not be a normal float.
MORAINE_INLINE Floats power_of_two(Floats n) {
  return n < -125.0F ? Floats{} : Floats((Words(n + kRound) + 127) << 23);
}

// 2^(score - top). Its digits come from the score alone, by a Taylor series, and `top` only moves the exponent.
MORAINE_INLINE Floats weight_of(Floats score, Floats top) {
  const Floats whole = rounded(score);
  const Floats rest = score - whole;
  Floats series = splat(1.5403530e-4F);
  for (const float coefficient : {1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 0.24022651F, 0.69314718F, 1.0F}) {
    series = fused(series, rest, splat(coefficient));
  }
  const Floats power = power_of_two(whole - top);
  return power == 0.0F ? Floats{} : series * power;  // A masked score's series is NaN.
}

// The values from `first` on of a row of `size`, and then zeros.
MORAINE_INLINE Floats read_part(const float* row, int first, int size) {
  return read_partial<4>(row + first, size - first, read<Floats>);
}

MORAINE_INLINE void write_part(float* row, int first, int size, Floats values) {
  if (size - first >= kLanes) return write(row + first, values);
  __builtin_memcpy(row + first, &values, sizeof(float) * (size - first));
}

MORAINE_INLINE Floats scaled_query(const AttentionTile& tile, int query, int first) {
  return read_part(tile.queries[query], first, tile.layout.head_size) * (tile.scale * Softmax::kBitsPerNat);
}

// Vector number `index` of a row of floats or of f16.
MORAINE_INLINE Floats vector_at(const float* row, int index) { return read<Floats>(row + index * kLanes); }
MORAINE_INLINE Floats vector_at(const uint16_t* row, int index) {
  return read_f16(reinterpret_cast<const std::byte*>(row + index * kLanes));
}

// The block that holds the sequence's key number `key`.
MORAINE_INLINE std::byte* block_of(const AttentionTile& tile, int key) {
  return untagged(tile.blocks[key / tile.layout.block_tokens]);
}

// Converts one head of `count` keys of one block to floats, each padded with zeros to a whole vector.
MORAINE_INLINE void widen_keys(Floats* out, const AttentionTile& tile, int head, int first, int count) {
  const KvLayout& layout = tile.layout;
  const int size = layout.size_of(head);
  std::byte* block = block_of(tile, first);
  if (!layout.quantized()) {
    const uint16_t* halves = layout.halves(block, head, first);
    for (int key = 0; key < count; ++key, halves += size) {
      for (int i = 0; i < size; i += kLanes) *out++ = read_partial<2>(halves + i, size - i, read_f16);
    }
    return;
  }
  const uint8_t* codes = layout.codes(block, head, first);
  const uint16_t* scales = layout.scales(block, head, first);
  for (int group = 0; group < count * size / kv_q8::kGroup; ++group) {
    const Floats scale = splat(widen_half(scales[group]));
    const Floats zero = scale * float{kv_q8::kZero};
    for (int i = 0; i < kv_q8::kGroup; i += kLanes) {
      *out++ = fused(to_floats(read_u8(codes + group * kv_q8::kGroup + i)), scale, -zero);
    }
  }
}

}  // namespace moraine::cpu::MORAINE_ISA
