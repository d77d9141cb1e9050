#pragma once

// The x86 side of isa.h, through which it is included: AVX2, and AVX-512 with VNNI. A function that exists in both
// widths is described at its 512-bit form.

#include <immintrin.h>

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
using Quad = __m128i;
using Floats8 = float __attribute__((vector_size(32)));
using Ints8 = int32_t __attribute__((vector_size(32)));
using Words8 = uint32_t __attribute__((vector_size(32)));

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

MORAINE_INLINE Quad quad_of(uint64_t low, uint64_t high) { return _mm_set_epi64x(high, low); }

// The rest have eight lanes in both widths. They serve a span's scales, signs and indices.

// Lane i of the result is the lane that argument i names.
template <int... kLane, class Vector>
MORAINE_INLINE Vector permute(Vector v) {
  return __builtin_shufflevector(v, v, kLane...);
}

// The 32 bytes made of the Entry at address(0), the one at address(1) and so on. A broadcast from memory takes no
// arithmetic unit and a blend takes any, which beats both inserts and the gather instructions.
template <class Entry, class Address>
MORAINE_INLINE Words8 gather(const Address& address) {
  if constexpr (sizeof(Entry) == 8) {
    const auto at = [&](int i) __attribute__((always_inline)) { return _mm256_set1_epi64x(read<int64_t>(address(i))); };
    return Words8(
        _mm256_blend_epi32(_mm256_blend_epi32(at(0), at(1), 0x0c), _mm256_blend_epi32(at(2), at(3), 0xc0), 0xf0));
  } else {
    const auto two = [&](int i) __attribute__((always_inline)) {
      return _mm256_blend_epi32(_mm256_set1_epi32(read<int32_t>(address(i))),
                                _mm256_set1_epi32(read<int32_t>(address(i + 1))), 0xaa);
    };
    return Words8(
        _mm256_blend_epi32(_mm256_blend_epi32(two(0), two(2), 0xcc), _mm256_blend_epi32(two(4), two(6), 0xcc), 0xf0));
  }
}

// Eight numbers of one or two bytes, a lane each.
MORAINE_INLINE Words8 eight_bytes(const std::byte* at) { return Words8(_mm256_cvtepu8_epi32(_mm_loadu_si64(at))); }
MORAINE_INLINE Words8 eight_pairs(const std::byte* at) { return Words8(_mm256_cvtepu16_epi32(read<__m128i>(at))); }

// The first four bytes of each of eight blocks; of blocks under 20 bytes, only what precedes their nibbles.
template <int kBytes>
MORAINE_INLINE Words8 openings(const std::byte* span) {
  if constexpr (kBytes < 20) {
    // One load holds two openings, a half of the vector each. Pair i is read so that they fall in lanes i and i + 4.
    const auto pair = [&](int i) __attribute__((always_inline)) { return read<__m256i>(span + (2 * kBytes - 4) * i); };
    const auto all = Words8(_mm256_blend_epi32(
        _mm256_blend_epi32(_mm256_blend_epi32(pair(0), pair(1), 0x22), pair(2), 0x44), pair(3), 0x88));
    return __builtin_shufflevector(all, all, 0, 4, 1, 5, 2, 6, 3, 7) >>
           (Words8{0, 8, 0, 8, 0, 8, 0, 8} * (kBytes - 16));
  } else {
    return gather<uint32_t>([&](int block) __attribute__((always_inline)) { return span + block * kBytes; });
  }
}

// The 16 bytes at `at`, a short each.
MORAINE_INLINE Words8 sixteen_bytes(const std::byte* at) { return Words8(_mm256_cvtepu8_epi16(read<__m128i>(at))); }

// The bytes of words 0, 2, 4 and 6, a short each.
MORAINE_INLINE Words8 bytes_of_even_words(const std::byte* at) {
  const __m128i widen = _mm_setr_epi8(0, -1, 1, -1, 2, -1, 3, -1, 8, -1, 9, -1, 10, -1, 11, -1);
  return Words8(_mm256_shuffle_epi8(read<__m256i>(at), _mm256_set_m128i(widen, widen)));
}

// Words 1, 3 and so on of 16.
MORAINE_INLINE Words8 odd_words(const std::byte* at) {
  return Words8(
      _mm256_permute4x64_epi64(__m256i(_mm256_shuffle_ps(read<Floats8>(at), read<Floats8>(at + 32), 0xdd)), 0xd8));
}

// The top seven bits of each of 32 shorts, a byte each.
MORAINE_INLINE Words8 top_seven_bits(const std::byte* at) {
  const __m256i sevens =
      _mm256_packus_epi16(_mm256_srli_epi16(read<__m256i>(at), 9), _mm256_srli_epi16(read<__m256i>(at + 32), 9));
  return Words8(_mm256_permute4x64_epi64(sevens, 0xd8));
}

// The low word in the first four lanes, and the high word in the others.
MORAINE_INLINE Words8 four_of_each_word(uint64_t both) {
  return permute<0, 0, 0, 0, 5, 5, 5, 5>(Words8(_mm256_set1_epi64x(static_cast<int64_t>(both))));
}

// pick_bytes() from the table quad_of(low, high).
MORAINE_INLINE Words8 pick_bytes8(uint64_t low, uint64_t high, Words8 indices) {
  return Words8(_mm256_shuffle_epi8(_mm256_setr_epi64x(low, high, low, high), __m256i(indices)));
}

// In each quad, the bytes of its half number `half` from `even` and from `odd` in turn.
MORAINE_INLINE Words8 interleave_bytes(Words8 even, Words8 odd, int half) {
  return Words8(half == 0 ? _mm256_unpacklo_epi8(__m256i(even), __m256i(odd))
                          : _mm256_unpackhi_epi8(__m256i(even), __m256i(odd)));
}

// Each lane's low short from `low`, and its high short from `high`.
MORAINE_INLINE Words8 blend_shorts(Words8 low, Words8 high) {
  return Words8(_mm256_blend_epi16(__m256i(low), __m256i(high), 0xaa));
}

// Takes 1 from each lane that is not 0. No lane exceeds 255.
MORAINE_INLINE Words8 one_less(Words8 bytes) { return Words8(_mm256_subs_epu8(__m256i(bytes), _mm256_set1_epi32(1))); }

MORAINE_INLINE Floats8 larger8(Floats8 a, Floats8 b) { return a > b ? a : b; }
MORAINE_INLINE Floats8 to_floats8(Ints8 v) { return __builtin_convertvector(v, Floats8); }

// The first eight bytes of a quad, or the last eight.
MORAINE_INLINE Floats8 bytes_to_floats8(Quad bytes, int half) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(half == 0 ? bytes : _mm_unpackhi_epi64(bytes, bytes)));
}

MORAINE_INLINE float widen_half(uint16_t bits) { return _cvtsh_ss(bits); }
MORAINE_INLINE Floats8 splat_half(uint16_t bits) { return _mm256_cvtph_ps(_mm_set1_epi16(static_cast<int16_t>(bits))); }

// The f16 in each lane's low short, and the one in its high short.
MORAINE_INLINE LowAndHigh<Floats8> split_halves(Words8 pairs) {
  const __m128i apart = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i sorted =
      _mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(pairs), _mm256_set_m128i(apart, apart)), 0xd8);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1))};
}

// The f16 at address(lane) in each lane, where two or four lanes in a row have the same address.
template <int kLanesEach, class Address>
MORAINE_INLINE Floats8 repeated_halves(const Address& address) {
  const auto of = [&](int lane) __attribute__((always_inline)) { return _mm_set1_epi16(read<int16_t>(address(lane))); };
  if constexpr (kLanesEach == 4) return _mm256_cvtph_ps(_mm_blend_epi32(of(0), of(4), 0x0c));
  return _mm256_cvtph_ps(
      _mm_blend_epi32(_mm_blend_epi32(of(0), of(2), 0x02), _mm_blend_epi32(of(4), of(6), 0x08), 0x0c));
}

// The words at address(0) to address(3).
template <class Address>
MORAINE_INLINE Quad four_words(const Address& address) {
  const auto of = [&](int i) __attribute__((always_inline)) { return _mm_set1_epi32(read<int32_t>(address(i))); };
  return _mm_blend_epi32(_mm_blend_epi32(of(0), of(1), 0x02), _mm_blend_epi32(of(2), of(3), 0x08), 0x0c);
}

// The magnitudes of the FP8 codes that one half of `order` picks, over kE4m3PerHalf. The code 0x7f, a NaN, gives 0.
MORAINE_INLINE Floats8 e4m3_as_halves(Quad codes, Quad order, int half) {
  const __m128i bytes = _mm_shuffle_epi8(codes, order);
  const __m128i nan = _mm_set1_epi8(0x7f);  // also the mask of all but the sign
  const __m256i halves =
      _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_andnot_si128(_mm_cmpeq_epi8(bytes, nan), bytes & nan)), 7);
  return _mm256_cvtph_ps(half == 0 ? _mm256_castsi256_si128(halves) : _mm256_extracti128_si256(halves, 1));
}

// 32 values times `factor`, each as the nearest signed byte.
MORAINE_INLINE Words8 round_to_bytes(const Floats8 (&values)[4], float factor) {
  __m256i codes[4];
  for (int i = 0; i < 4; ++i) codes[i] = _mm256_cvtps_epi32(values[i] * factor);
  const __m256i packed =
      _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
  return Words8(_mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// The sums of each eight of a run's codes.
MORAINE_INLINE __m256i sums_of_eight(Words8 codes) {
  constexpr int64_t kRaisedBy = 128;
  return _mm256_sad_epu8(__m256i(codes) ^ _mm256_set1_epi8(-kRaisedBy), _mm256_setzero_si256()) - 8 * kRaisedBy;
}

}  // namespace moraine::cpu::MORAINE_ISA
