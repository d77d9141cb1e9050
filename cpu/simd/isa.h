#pragma once

// The layer between the SIMD kernels and an instruction set. This folder is compiled once for AVX2 and once for AVX-512
// with VNNI, each time in its own namespace, MORAINE_ISA. The tests compile it once more over SIMDe, so that a machine
// without AVX-512 can run that code. MORAINE_512 is defined in the two 512-bit builds.
//
// A *lane* is 32 bits, and a vector has kLanes of them. Plain arithmetic uses the compiler's vector operators; only
// what those cannot express is here. A function that exists in both widths is described at its 512-bit form.

#include <immintrin.h>

#include "core/host_device.h"

#if defined(MORAINE_SIMDE)
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/packs.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sub.h>
#define MORAINE_512(name) simde_mm512_##name
using Register512 = simde__m512i;
#elif defined(__AVX512VNNI__)
#define MORAINE_512(name) _mm512_##name
using Register512 = __m512i;
#endif

#define MORAINE_INLINE [[gnu::always_inline]] inline

namespace moraine::cpu::MORAINE_ISA {

#ifdef MORAINE_512
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
constexpr int kQuads = kLanes / 4;  // A quad is four lanes: the 128 bits within which cheap shuffles and packs stay.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));  // also four codes a lane
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using LaneShorts = uint16_t __attribute__((vector_size(2 * kLanes)));  // a short for each lane
using Floats8 = float __attribute__((vector_size(32)));
using Ints8 = int32_t __attribute__((vector_size(32)));
using Words8 = uint32_t __attribute__((vector_size(32)));

// Loads at any alignment.
template <class Vector>
MORAINE_INLINE Vector read(const void* at) {
  Vector value;
  __builtin_memcpy(&value, at, sizeof value);
  return value;
}

template <class Vector>
MORAINE_INLINE void write(void* at, Vector value) {
  __builtin_memcpy(at, &value, sizeof value);
}

MORAINE_INLINE __m256i join(const std::byte* low, const std::byte* high) {
  return low == high        ? _mm256_broadcastsi128_si256(read<__m128i>(low))
         : low + 16 == high ? read<__m256i>(low)
                            : _mm256_set_m128i(read<__m128i>(high), read<__m128i>(low));
}

// Each of a word's four bytes, eight times.
MORAINE_INLINE Words8 repeat_bytes(uint32_t word) {
  constexpr int64_t kOnes = 0x0101010101010101;
  return Words8(_mm256_shuffle_epi8(__m256i(Words8{} + word), _mm256_setr_epi64x(0, kOnes, 2 * kOnes, 3 * kOnes)));
}

// Byte i is all ones if bit i is set.
MORAINE_INLINE Words8 bits_to_bytes(uint32_t bits) {
  const __m256i own = _mm256_set1_epi64x(0x8040201008040201);
  return Words8(_mm256_cmpeq_epi8(__m256i(repeat_bytes(bits)) & own, own));
}

// a * b + c with one rounding, which the operators give only where the optimiser fuses them.
MORAINE_INLINE Floats8 fused(Floats8 a, Floats8 b, Floats8 c) { return _mm256_fmadd_ps(a, b, c); }

#ifdef MORAINE_512

template <class Half>
MORAINE_INLINE auto concatenate(Half low, Half high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
}

// Joins 16 bytes from each of the offsets, which are constants, with the cheapest loads that they allow.
MORAINE_INLINE Words read_pieces(const std::byte* base, const int (&at)[4]) {
  if (at[1] == at[0] + 16 && at[2] == at[0] + 32 && at[3] == at[0] + 48) return read<Words>(base + at[0]);
  const __m256i low = join(base + at[0], base + at[1]);
  if (at[2] == at[0] && at[3] == at[1]) return Words(MORAINE_512(broadcast_i64x4)(low));
  return Words(concatenate(Ints8(low), Ints8(join(base + at[2], base + at[3]))));
}

// A signed byte for each lane, extended to a short.
MORAINE_INLINE LaneShorts read_i8(const std::byte* at) { return LaneShorts(_mm256_cvtepi8_epi16(read<__m128i>(at))); }

#ifdef MORAINE_SIMDE  // SIMDe 0.7 lacks these instructions.
MORAINE_INLINE Shorts high_products(Shorts a, Shorts b) {
  for (int i = 0; i < 2 * kLanes; ++i) a[i] = static_cast<uint16_t>((uint32_t{a[i]} * b[i]) >> 16);
  return a;
}
MORAINE_INLINE Floats read_f16(const std::byte* at) {
  return concatenate(_mm256_cvtph_ps(read<__m128i>(at)), _mm256_cvtph_ps(read<__m128i>(at + 16)));
}
MORAINE_INLINE Words read_u16(const std::byte* at) {
  return Words(concatenate(Ints8(_mm256_cvtepu16_epi32(read<__m128i>(at))),
                           Ints8(_mm256_cvtepu16_epi32(read<__m128i>(at + 16)))));
}
MORAINE_INLINE Ints read_u8(const uint8_t* at) {
  return concatenate(Ints8(_mm256_cvtepu8_epi32(_mm_loadu_si64(at))),
                     Ints8(_mm256_cvtepu8_epi32(_mm_loadu_si64(at + 8))));
}
#else
// The high 16 bits of each product.
MORAINE_INLINE Shorts high_products(Shorts a, Shorts b) { return Shorts(_mm512_mulhi_epu16(__m512i(a), __m512i(b))); }
MORAINE_INLINE Ints read_u8(const uint8_t* at) { return Ints(_mm512_cvtepu8_epi32(read<__m128i>(at))); }
MORAINE_INLINE Floats read_f16(const std::byte* at) { return _mm512_cvtph_ps(read<__m256i>(at)); }
MORAINE_INLINE Words read_u16(const std::byte* at) { return Words(_mm512_cvtepu16_epi32(read<__m256i>(at))); }
#endif

MORAINE_INLINE Floats8 fold(Floats v) {
  return __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7) +
         __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15);
}

MORAINE_INLINE Floats fused(Floats a, Floats b, Floats c) { return MORAINE_512(fmadd_ps)(a, b, c); }

MORAINE_INLINE Words in_each_quad(__m128i bits) { return Words(MORAINE_512(broadcast_i32x4)(bits)); }

// The even quads of the two vectors at `at`, or the odd ones.
template <int kParity>
MORAINE_INLINE Words alternate_quads(const std::byte* at) {
  return Words(
      MORAINE_512(shuffle_i32x4)(read<Register512>(at), read<Register512>(at + 64), kParity == 0 ? 0x88 : 0xdd));
}

// Replaces each byte that is below 16 by that byte of the same quad of `tables`, and one of 128 or more by zero.
MORAINE_INLINE Words pick_within_quads(Words tables, Words indices) {
  return Words(MORAINE_512(shuffle_epi8)(Register512(tables), Register512(indices)));
}

// pick_within_quads() from the table `low` for the first two lanes of each quad, and from `high` for the other two.
MORAINE_INLINE Words pick_bytes_from_two(__m128i low, __m128i high, Words indices) {
  return Words(MORAINE_512(mask_shuffle_epi8)(Register512(pick_within_quads(in_each_quad(low), indices)),
                                              0xff00ff00ff00ff00, Register512(in_each_quad(high)),
                                              Register512(indices)));
}

// In each quad, the lanes of `a` and then those of `b`, as shorts.
MORAINE_INLINE Words pack_shorts(Ints a, Ints b) {
  return Words(MORAINE_512(packs_epi32)(Register512(a), Register512(b)));
}

// The sum of each two neighbouring products: of unsigned and signed bytes as a short, and of signed shorts as a lane.
MORAINE_INLINE Words add_byte_products(Words a, Words b) {
  return Words(MORAINE_512(maddubs_epi16)(Register512(a), Register512(b)));
}
MORAINE_INLINE Ints add_short_products(Words a, Words b) {
  return Ints(MORAINE_512(madd_epi16)(Register512(a), Register512(b)));
}
MORAINE_INLINE Ints add_short_products(Words a, Words b, Ints start) {
  return Ints(MORAINE_512(dpwssd_epi32)(Register512(start), Register512(a), Register512(b)));
}

// Replaces each 16-bit index by that entry of a table of 64, ignoring the index's higher bits.
MORAINE_INLINE Shorts pick_shorts(const uint16_t* table, Shorts indices) {
  return Shorts(
      MORAINE_512(permutex2var_epi16)(read<Register512>(table), Register512(indices), read<Register512>(table + 32)));
}

// Replaces each 16-bit index by that entry of a table of 32, which is held in a vector.
MORAINE_INLINE Words pick_shorts(Words table, Words indices) {
  return Words(MORAINE_512(permutexvar_epi16)(Register512(indices), Register512(table)));
}

// Negates each byte of a span's vector number kVector whose bit is set among the 256 at `signs`.
template <int kVector>
MORAINE_INLINE Words negate_bytes(Words values, const std::byte* signs) {
  const std::byte* bits = signs + 8 * kVector;
  return Words(
      MORAINE_512(mask_sub_epi8)(Register512(values), read<uint64_t>(bits), Register512{}, Register512(values)));
}

// A horizontal add: the sums of adjacent lanes of two vectors, in the order that split_runs() and sum_runs() expect. No
// lane's magnitude exceeds kLargest.
template <int kLargest>
MORAINE_INLINE Ints add_neighbours(Ints a, Ints b) {
  if constexpr (kLargest <= INT16_MAX) {
    return add_short_products(pack_shorts(a, b), Words(Shorts{} + 1));
  } else {
    return Ints(__builtin_shufflevector(Floats(a), Floats(b), 0, 2, 16, 18, 4, 6, 20, 22, 8, 10, 24, 26, 12, 14, 28,
                                        30)) +
           Ints(__builtin_shufflevector(Floats(a), Floats(b), 1, 3, 17, 19, 5, 7, 21, 23, 9, 11, 25, 27, 13, 15, 29,
                                        31));
  }
}

// Sorts what two rounds of add_neighbours() leave of eight runs of 32 products: their first halves, and their second.
MORAINE_INLINE void split_runs(const Ints (&sums)[1], Ints8 (&halves)[2]) {
  halves[0] = __builtin_shufflevector(sums[0], sums[0], 0, 8, 1, 9, 2, 10, 3, 11);
  halves[1] = __builtin_shufflevector(sums[0], sums[0], 4, 12, 5, 13, 6, 14, 7, 15);
}

// The sums of eight runs, each of which has four consecutive lanes. No lane passes kLargest.
template <int kLargest>
MORAINE_INLINE Ints8 sum_runs(const Ints (&runs)[2]) {
  const Ints sums = add_neighbours<kLargest>(runs[0], runs[1]);
  return __builtin_shufflevector(sums, sums, 0, 4, 8, 12, 2, 6, 10, 14) +
         __builtin_shufflevector(sums, sums, 1, 5, 9, 13, 3, 7, 11, 15);
}

// The int8 dot product: each lane sums products of four unsigned weight codes of kBits bits and four signed activation
// codes.
template <int kBits>
class DotSum {
 public:
  // Whether add() subtracts the format's zero itself, in which case no bias is needed.
  static constexpr bool kCentres = false;

  DotSum() = default;
  MORAINE_INLINE explicit DotSum(Ints start) : sum_(start) {}
  // `step` counts this sum's earlier calls, and is a constant.
  MORAINE_INLINE void add(Words weights, Words activations, int /*step*/) {
    sum_ = Ints(MORAINE_512(dpbusd_epi32)(Register512(sum_), Register512(weights), Register512(activations)));
  }
  MORAINE_INLINE Ints total() const { return sum_; }

 private:
  Ints sum_{};
};

#else

MORAINE_INLINE Words read_pieces(const std::byte* base, const int (&at)[2]) {
  return Words(join(base + at[0], base + at[1]));
}
MORAINE_INLINE Floats read_f16(const std::byte* at) { return _mm256_cvtph_ps(read<__m128i>(at)); }
MORAINE_INLINE Words read_u16(const std::byte* at) { return Words(_mm256_cvtepu16_epi32(read<__m128i>(at))); }
MORAINE_INLINE Ints read_u8(const uint8_t* at) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(at))); }
MORAINE_INLINE LaneShorts read_i8(const std::byte* at) { return LaneShorts(_mm_cvtepi8_epi16(_mm_loadu_si64(at))); }
MORAINE_INLINE Shorts high_products(Shorts a, Shorts b) { return Shorts(_mm256_mulhi_epu16(__m256i(a), __m256i(b))); }
MORAINE_INLINE Floats8 fold(Floats v) { return v; }

MORAINE_INLINE Words in_each_quad(__m128i bits) { return Words(_mm256_broadcastsi128_si256(bits)); }

template <int kParity>
MORAINE_INLINE Words alternate_quads(const std::byte* at) {
  return Words(join(at + 16 * kParity, at + 32 + 16 * kParity));
}

MORAINE_INLINE Words pick_within_quads(Words tables, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(tables), __m256i(indices)));
}

MORAINE_INLINE Words pack_shorts(Ints a, Ints b) { return Words(_mm256_packs_epi32(__m256i(a), __m256i(b))); }
MORAINE_INLINE Words add_byte_products(Words a, Words b) { return Words(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
MORAINE_INLINE Ints add_short_products(Words a, Words b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
MORAINE_INLINE Ints add_short_products(Words a, Words b, Ints start) { return start + add_short_products(a, b); }

// Each byte is left with its own bit, which an addition carries to the top. No sum is zero. Four vectors share a load.
template <int kVector>
MORAINE_INLINE Words negate_bytes(Words values, const std::byte* signs) {
  constexpr int64_t kOnes = 0x0101010101010101, kFirst = kVector % 4 * 4 * kOnes;
  const __m256i repeated =
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(signs + kVector / 4 * 16)),
                          _mm256_setr_epi64x(kFirst, kFirst + kOnes, kFirst + 2 * kOnes, kFirst + 3 * kOnes));
  const __m256i own = repeated & _mm256_set1_epi64x(0x8040201008040201);
  return Words(_mm256_sign_epi8(__m256i(values), _mm256_add_epi8(own, _mm256_set1_epi64x(0x01406070787c7e7f))));
}

template <int kLargest>
MORAINE_INLINE Ints add_neighbours(Ints a, Ints b) {
  if constexpr (kLargest <= INT16_MAX) {
    return add_short_products(pack_shorts(a, b), Words(Shorts{} + 1));
  } else {
    return Ints(_mm256_shuffle_ps(Floats(a), Floats(b), 0x88)) + Ints(_mm256_shuffle_ps(Floats(a), Floats(b), 0xdd));
  }
}

MORAINE_INLINE void split_runs(const Ints (&sums)[2], Ints8 (&halves)[2]) {
  halves[0] = __builtin_shufflevector(sums[0], sums[1], 0, 1, 2, 3, 8, 9, 10, 11);
  halves[1] = __builtin_shufflevector(sums[0], sums[1], 4, 5, 6, 7, 12, 13, 14, 15);
}

template <int kLargest>
MORAINE_INLINE Ints8 sum_runs(const Ints (&runs)[4]) {
  const Ints sums = add_neighbours<2 * kLargest>(add_neighbours<kLargest>(runs[0], runs[1]),
                                                 add_neighbours<kLargest>(runs[2], runs[3]));
  return __builtin_shufflevector(sums, sums, 0, 4, 1, 5, 2, 6, 3, 7);
}

// Without VNNI, products come in 16-bit pairs. They are widened only as often as the codes' range demands.
template <int kBits>
class DotSum {
 public:
  // Unsigned 8-bit codes would saturate a pair, so those are centred and hand their sign to the activation.
  static constexpr bool kCentres = kBits == 8;

  DotSum() = default;
  MORAINE_INLINE explicit DotSum(Ints start) : sum_(start) {}
  MORAINE_INLINE void add(Words weights, Words activations, int step) {
    auto w = __m256i(weights);
    auto a = __m256i(activations);
    if constexpr (kCentres) {
      w = __m256i(weights ^ 0x80808080U);
      a = _mm256_sign_epi8(a, w);
      w = _mm256_abs_epi8(w);
    }
    const __m256i products = _mm256_maddubs_epi16(w, a);
    if (step > 0 && step % kSafeSteps == 0) sum_ = total();
    pairs_ = step % kSafeSteps == 0 ? products : _mm256_add_epi16(pairs_, products);
    asm("" : "+x"(pairs_));  // Keeps the compiler from reordering the additions into a tree that spills.
  }
  MORAINE_INLINE Ints total() const { return sum_ + Ints(_mm256_madd_epi16(pairs_, _mm256_set1_epi16(1))); }

 private:
  static constexpr int kSafeSteps = INT16_MAX / (2 * 127 * (kCentres ? 128 : (1 << kBits) - 1));
  Ints sum_{};
  __m256i pairs_{};
};

#endif

// Keeps the compiler from loading a value once for each use, from reordering the sums that it is part of, and from
// fusing the product that made it.
template <class Vector>
MORAINE_INLINE Vector in_register(Vector value) {
#ifdef MORAINE_SIMDE
  asm("" : "+m"(value));
#else
  asm("" : "+v"(value));
#endif
  return value;
}

// add_short_products() onto two sums that are links of long chains. Left to itself, the compiler copies a sum at each
// link. The order of the four instructions is worth a tenth on Zen 3.
MORAINE_INLINE void accumulate_short_products(Ints& first, Ints& second, const Words (&a)[2], const Words (&b)[2]) {
#ifdef MORAINE_512
  first = in_register(add_short_products(a[0], b[0], first));
  second = in_register(add_short_products(a[1], b[1], second));
#else
  asm volatile("vpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
               : "+&x"(first), "+x"(second)
               : "x"(add_short_products(a[0], b[0])), "x"(add_short_products(a[1], b[1])));
#endif
}

// Each lane's low short from `low`, and for its high one the low short of `high`.
MORAINE_INLINE Words pair_shorts(Words low, Words high) {
#ifdef MORAINE_512
  return (low & 0xffffU) | (high << 16);
#else
  return Words(_mm256_blend_epi16(__m256i(low), __m256i(high << 16), 0xaa));
#endif
}

MORAINE_INLINE Floats square_roots(Floats values) {
  for (int half = 0; half < kLanes / 8; ++half) {
    float* eight = reinterpret_cast<float*>(&values) + 8 * half;
    write(eight, _mm256_sqrt_ps(read<__m256>(eight)));
  }
  return values;
}

// Whether any lane of a comparison's result is set.
MORAINE_INLINE bool any_lane(Ints mask) {
  int any = 0;
  for (int half = 0; half < kLanes / 8; ++half)
    any |= _mm256_movemask_ps(read<__m256>(reinterpret_cast<__m256*>(&mask) + half));
  return any != 0;
}

MORAINE_INLINE Words pick_bytes(__m128i table, Words indices) {
  return pick_within_quads(in_each_quad(table), indices);
}

}  // namespace moraine::cpu::MORAINE_ISA
