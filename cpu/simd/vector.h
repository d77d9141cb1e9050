#pragma once

#include <initializer_list>
#include <utility>

#include "cpu/simd/isa.h"

// Vector arithmetic that is written once for every SIMD width.
namespace moraine::cpu::MORAINE_ISA {

// How many bytes ahead of its reads a kernel prefetches weights. On a Xeon, hardware prefetchers alone leave a third of
// the bandwidth unused, and 4 KiB beats both 1 and 8. On Zen 4, 2 or 3 KiB is 2% faster than 4.
constexpr size_t kPrefetchDistance = 3072;
constexpr size_t kCacheLine = 64;
// How many vectors of sums a loop keeps: half the registers, of which AVX2 has 16 and the others 32.
constexpr int kSumVectors = kLanes == 8 ? 8 : 16;

template <class T>
MORAINE_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
MORAINE_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

MORAINE_INLINE Floats splat(float value) { return value - Floats{}; }
MORAINE_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// Calls body(index) for each index below kCount, as a std::integral_constant.
template <int kCount, class Body>
MORAINE_INLINE void unroll(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// The vector whose lane i is kOfLane(i).
template <auto kOfLane>
MORAINE_INLINE Words constant() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return Words{kOfLane(kLane)...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Lane i of the result is element kPick(i) of `a` followed by `b`.
template <auto kPick, class Vector>
MORAINE_INLINE auto shuffle(Vector a, Vector b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, kPick(kLane)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

template <class Combine>
MORAINE_INLINE float reduce(Floats8 v, const Combine& combine) {
  v = combine(v, permute<4, 5, 6, 7, 0, 1, 2, 3>(v));
  v = combine(v, permute<2, 3, 0, 1, 6, 7, 4, 5>(v));
  return combine(v, permute<1, 0, 3, 2, 5, 4, 7, 6>(v))[0];
}

MORAINE_INLINE float sum_of(Floats8 v) {
  return reduce(v, [](Floats8 a, Floats8 b) { return a + b; });
}

MORAINE_INLINE float largest_of(Floats8 v) { return reduce(v, larger8); }

// Exchanges the off-diagonal squares of side kSide between two rows of a matrix.
template <int kSide>
struct Butterfly {
  static constexpr int upper(int lane) { return (lane & kSide) != 0 ? kLanes + lane - kSide : lane; }
  static constexpr int lower(int lane) { return (lane & kSide) != 0 ? kLanes + lane : lane + kSide; }
};

template <int kSide = kLanes / 2, class Vector>
MORAINE_INLINE void transpose(Vector (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kSide) != 0) continue;
    const Vector upper = shuffle<Butterfly<kSide>::upper>(rows[i], rows[i + kSide]);
    rows[i + kSide] = shuffle<Butterfly<kSide>::lower>(rows[i], rows[i + kSide]);
    rows[i] = upper;
  }
  if constexpr (kSide > 1) transpose<kSide / 2>(rows);
}

// One round of row_sums(): halves the lanes that each of two rows has, and packs both into one vector.
template <int kSide>
MORAINE_INLINE Floats add_butterfly(Floats a, Floats b) {
  return shuffle<Butterfly<kSide>::upper>(a, b) + shuffle<Butterfly<kSide>::lower>(a, b);
}

// Lane i of the result is the sum of rows[i], which is overwritten.
template <int kSide = kLanes / 2>
MORAINE_INLINE Floats row_sums(Floats (&rows)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < kSide; ++i) rows[i] = add_butterfly<kSide>(rows[i], rows[i + kSide]);
  if constexpr (kSide > 1) return row_sums<kSide / 2>(rows);
  return rows[0];
}

// Adds up kCount sums, `step` apart, in the order in which row_sums() adds lanes.
template <int kCount>
MORAINE_INLINE Floats butterfly_sum(const Floats* sums, int step) {
  Floats halved[kCount / 2];
#pragma GCC unroll 8
  for (int i = 0; i < kCount / 2; ++i) halved[i] = sums[i * step] + sums[(i + kCount / 2) * step];
  if constexpr (kCount > 2) return butterfly_sum<kCount / 2>(halved, 1);
  return halved[0];
}

// e^x within a few units in the last place: 2^n times a Taylor polynomial of the remainder. Exactly 0 below -87.
MORAINE_INLINE Floats exp(Floats x) {
  constexpr float kRound = 12582912.0F;  // 1.5 * 2^23: adding it rounds to an integer, left in the low bits
  constexpr float kLn2High = 0.693359375F;
  constexpr float kLn2Low = -2.12194440e-4F;
  const Floats bounded = x > 88.0F ? splat(88.0F) : x;
  const Floats shifted = bounded * 1.44269504F + kRound;
  const Floats n = shifted - kRound;
  const Floats r = bounded - n * kLn2High - n * kLn2Low;
  Floats series = r * (1.0F / 720) + 1.0F / 120;
  for (const float coefficient : {1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series = series * r + coefficient;
  return x < -87.0F ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// A load that is safe at the end of an array. `convert` reads kLanes values of kBytes each; if only `count` are there,
// it is given a copy padded with zeros.
template <int kBytes, class Convert>
MORAINE_INLINE Floats read_partial(const void* at, int count, const Convert& convert) {
  if (count >= kLanes) return convert(static_cast<const std::byte*>(at));
  std::byte padded[kLanes * kBytes] = {};
  __builtin_memcpy(padded, at, static_cast<size_t>(count) * kBytes);
  return convert(padded);
}

}  // namespace moraine::cpu::MORAINE_ISA
