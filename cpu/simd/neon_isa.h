#pragma once

// The NEON side of isa.h, through which it is included: Armv8.2-A with dot products. A vector is one 128-bit register,
// so it is a single quad. See x86_isa.h for what each function does.

#include <arm_neon.h>

#include "cpu/simd/two_quads.h"

namespace moraine::cpu::MORAINE_ISA {

constexpr int kLanes = 4;
constexpr int kQuads = 1;

// To GCC, arm_neon.h's types differ from those that its operators and shuffles return, which would upset templates.
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Shorts = uint16_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));
using LaneShorts = uint16_t __attribute__((vector_size(8)));
using Quad = Words;
using Floats8 = TwoQuads<Floats, float>;
using Ints8 = TwoQuads<Ints, int32_t>;
using Words8 = TwoQuads<Words, uint32_t>;

template <class Vector>
MORAINE_INLINE Vector in_register(Vector value) {
  asm("" : "+w"(value));
  return value;
}

// Loads.

MORAINE_INLINE Words read_pieces(const std::byte* base, const int (&at)[1]) { return read<Words>(base + at[0]); }
MORAINE_INLINE Floats read_f16(const std::byte* at) { return vcvt_f32_f16(read<float16x4_t>(at)); }
MORAINE_INLINE Words read_u16(const std::byte* at) { return vmovl_u16(read<LaneShorts>(at)); }
MORAINE_INLINE Ints read_u8(const uint8_t* at) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(vdup_n_u32(read<uint32_t>(at)))))));
}
MORAINE_INLINE LaneShorts read_i8(const std::byte* at) {
  return LaneShorts(vget_low_s16(vmovl_s8(int8x8_t(vdup_n_u32(read<uint32_t>(at))))));
}

// The vector made of the Entry at address(0), the one at address(1) and so on.
template <class Entry, class Address>
MORAINE_INLINE Words gather_quad(const Address& address) {
  if constexpr (sizeof(Entry) == 8) {
    return vcombine_u32(read<uint32x2_t>(address(0)), read<uint32x2_t>(address(1)));
  } else {
    return Words{read<uint32_t>(address(0)), read<uint32_t>(address(1)), read<uint32_t>(address(2)),
                 read<uint32_t>(address(3))};
  }
}

template <class Entry, class Address>
MORAINE_INLINE Words8 gather(const Address& address) {
  const auto later = [&](int i) __attribute__((always_inline)) { return address(i + int{16 / sizeof(Entry)}); };
  return {gather_quad<Entry>(address), gather_quad<Entry>(later)};
}

template <int kBytes>
MORAINE_INLINE Words8 openings(const std::byte* span) {
  return gather<uint32_t>([&](int block) __attribute__((always_inline)) { return span + block * kBytes; });
}

MORAINE_INLINE Words8 widen_shorts(Shorts shorts) { return {vmovl_u16(vget_low_u16(shorts)), vmovl_high_u16(shorts)}; }
MORAINE_INLINE Words8 widen_bytes(Bytes bytes) {
  return {Words(vmovl_u8(vget_low_u8(bytes))), Words(vmovl_high_u8(bytes))};
}
MORAINE_INLINE Words8 eight_bytes(const std::byte* at) { return widen_shorts(vmovl_u8(read<uint8x8_t>(at))); }
MORAINE_INLINE Words8 eight_pairs(const std::byte* at) { return widen_shorts(read<Shorts>(at)); }
MORAINE_INLINE Words8 sixteen_bytes(const std::byte* at) { return widen_bytes(read<Bytes>(at)); }
MORAINE_INLINE Words8 bytes_of_even_words(const std::byte* at) {
  return widen_bytes(Bytes(vuzp1q_u32(read<Words>(at), read<Words>(at + 16))));
}
MORAINE_INLINE Words8 odd_words(const std::byte* at) {
  return {vuzp2q_u32(read<Words>(at), read<Words>(at + 16)), vuzp2q_u32(read<Words>(at + 32), read<Words>(at + 48))};
}
MORAINE_INLINE Words8 top_seven_bits(const std::byte* at) {
  return {Words(vuzp2q_u8(read<Bytes>(at), read<Bytes>(at + 16)) >> 1),
          Words(vuzp2q_u8(read<Bytes>(at + 32), read<Bytes>(at + 48)) >> 1)};
}

// Bytes and shorts.

MORAINE_INLINE Words8 four_of_each_word(uint64_t both) {
  return {vdupq_n_u32(static_cast<uint32_t>(both)), vdupq_n_u32(both >> 32)};
}

MORAINE_INLINE Quad quad_of(uint64_t low, uint64_t high) { return Quad(uint64x2_t{low, high}); }

MORAINE_INLINE Words pick_within_quads(Words tables, Words indices) {
  return Words(vqtbl1q_u8(Bytes(tables), Bytes(indices)));
}
MORAINE_INLINE Words pick_bytes(Quad table, Words indices) { return pick_within_quads(table, indices); }
MORAINE_INLINE Words8 pick_bytes8(uint64_t low, uint64_t high, Words8 indices) {
  return {pick_bytes(quad_of(low, high), indices.low), pick_bytes(quad_of(low, high), indices.high)};
}

// Bytes `first` and `first + 1` of `bytes`, eight times each.
MORAINE_INLINE Words repeat_two_bytes(Words bytes, uint64_t first) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  return pick_bytes(bytes, quad_of(first * kOnes, (first + 1) * kOnes));
}

// Each byte is all ones if it has the bit of its own place among eight.
MORAINE_INLINE Words test_own_bits(Words bytes) {
  return Words(vtstq_u8(Bytes(bytes), Bytes(vdupq_n_u64(0x8040201008040201))));
}

MORAINE_INLINE Words8 repeat_bytes(uint32_t word) {
  return {repeat_two_bytes(vdupq_n_u32(word), 0), repeat_two_bytes(vdupq_n_u32(word), 2)};
}

MORAINE_INLINE Words8 bits_to_bytes(uint32_t bits) {
  const Words8 repeated = repeat_bytes(bits);
  return {test_own_bits(repeated.low), test_own_bits(repeated.high)};
}

// Eight vectors share a load.
template <int kVector>
MORAINE_INLINE Words negate_bytes(Words values, const std::byte* signs) {
  const Words negative = test_own_bits(repeat_two_bytes(read<Words>(signs + kVector / 8 * 16), kVector % 8 * 2));
  return Words(Bytes(values ^ negative) - Bytes(negative));
}

MORAINE_INLINE Words8 interleave_bytes(Words8 even, Words8 odd, int half) {
  const auto zip = [&](Words a, Words b) __attribute__((always_inline)) {
    return Words(half == 0 ? vzip1q_u8(Bytes(a), Bytes(b)) : vzip2q_u8(Bytes(a), Bytes(b)));
  };
  return {zip(even.low, odd.low), zip(even.high, odd.high)};
}

MORAINE_INLINE Words8 one_less(Words8 bytes) {
  return {vqsubq_u32(bytes.low, vdupq_n_u32(1)), vqsubq_u32(bytes.high, vdupq_n_u32(1))};
}

MORAINE_INLINE Shorts high_products(Shorts a, Shorts b) {
  return vuzp2q_u16(Shorts(vmull_u16(vget_low_u16(a), vget_low_u16(b))), Shorts(vmull_high_u16(a, b)));
}

MORAINE_INLINE Words pair_shorts(Words low, Words high) { return vsliq_n_u32(low, high, 16); }
MORAINE_INLINE Words8 blend_shorts(Words8 low, Words8 high) { return (low & 0xffffU) | (high & 0xffff0000U); }

// Floats.

MORAINE_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
MORAINE_INLINE Floats8 fused(Floats8 a, Floats8 b, Floats8 c) {
  return {fused(a.low, b.low, c.low), fused(a.high, b.high, c.high)};
}
MORAINE_INLINE Floats8 larger8(Floats8 a, Floats8 b) {
  return {vmaxnmq_f32(a.low, b.low), vmaxnmq_f32(a.high, b.high)};
}
MORAINE_INLINE Floats square_roots(Floats values) { return vsqrtq_f32(values); }
MORAINE_INLINE bool any_lane(Ints mask) { return vmaxvq_u32(Words(mask)) != 0; }

MORAINE_INLINE Floats8 to_floats8(Ints8 v) { return {vcvtq_f32_s32(v.low), vcvtq_f32_s32(v.high)}; }
MORAINE_INLINE Floats8 bytes_to_floats8(Quad bytes, int half) {
  const Words8 shorts = widen_bytes(Bytes(bytes));
  return to_floats8(Ints8(widen_shorts(Shorts(half == 0 ? shorts.low : shorts.high))));
}

MORAINE_INLINE Floats widen_halves(LaneShorts halves) { return vcvt_f32_f16(float16x4_t(halves)); }
MORAINE_INLINE float widen_half(uint16_t bits) { return widen_halves(vdup_n_u16(bits))[0]; }
MORAINE_INLINE Floats8 splat_half(uint16_t bits) {
  const Floats value = widen_halves(vdup_n_u16(bits));
  return {value, value};
}

MORAINE_INLINE LowAndHigh<Floats8> split_halves(Words8 pairs) {
  return {{widen_halves(vmovn_u32(pairs.low)), widen_halves(vmovn_u32(pairs.high))},
          {widen_halves(vshrn_n_u32(pairs.low, 16)), widen_halves(vshrn_n_u32(pairs.high, 16))}};
}

template <int kLanesEach, class Address>
MORAINE_INLINE Floats8 repeated_halves(const Address& address) {
  const auto four = [&](int first) __attribute__((always_inline)) {
    const auto a = read<uint16_t>(address(first));
    const auto b = read<uint16_t>(address(first + 2 / kLanesEach * 2));
    return widen_halves(LaneShorts{a, a, b, b});
  };
  return {four(0), four(4)};
}

template <class Address>
MORAINE_INLINE Quad four_words(const Address& address) {
  return gather_quad<uint32_t>(address);
}

MORAINE_INLINE Floats8 e4m3_as_halves(Quad codes, Quad order, int half) {
  const auto bytes = Bytes(pick_bytes(codes, order));
  const Bytes magnitudes = bytes & 0x7f & ~vceqq_u8(bytes, vdupq_n_u8(0x7f));
  const Shorts halves = half == 0 ? vshll_n_u8(vget_low_u8(magnitudes), 7) : vshll_high_n_u8(magnitudes, 7);
  return {widen_halves(vget_low_u16(halves)), vcvt_high_f32_f16(float16x8_t(halves))};
}

MORAINE_INLINE Words8 round_to_bytes(const Floats8 (&values)[4], float factor) {
  const auto eight = [&](int i) __attribute__((always_inline)) {
    const Floats8 scaled = values[i] * factor;
    return vqmovn_s16(vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(scaled.low)), vcvtnq_s32_f32(scaled.high)));
  };
  return {Words(vcombine_s8(eight(0), eight(1))), Words(vcombine_s8(eight(2), eight(3)))};
}

// Integer sums.

MORAINE_INLINE Ints sums_of_eight(Words8 codes) {
  const int8x16_t ones = vdupq_n_s8(1);
  return vpaddq_s32(vdotq_s32(Ints{}, int8x16_t(codes.low), ones), vdotq_s32(Ints{}, int8x16_t(codes.high), ones));
}

// The products of the even shorts and of the odd ones go onto a sum in turn, so nothing is added across lanes. Calls
// that share a side take its shorts apart only once.
MORAINE_INLINE Ints add_short_products(Words a, Words b, Ints start) {
  const Ints even = vmlal_s16(start, vmovn_s32(Ints(a)), vmovn_s32(Ints(b)));
  return vmlal_s16(even, vshrn_n_s32(Ints(a), 16), vshrn_n_s32(Ints(b), 16));
}

MORAINE_INLINE void accumulate_short_products(Ints& first, Ints& second, const Words (&a)[2], const Words (&b)[2]) {
  first = add_short_products(a[0], b[0], first);
  second = add_short_products(a[1], b[1], second);
}

template <int kLargest>
MORAINE_INLINE Ints add_neighbours(Ints a, Ints b) {
  return vpaddq_s32(a, b);
}

MORAINE_INLINE void split_runs(const Ints (&sums)[4], Ints8 (&halves)[2]) {
  halves[0] = {vuzp1q_s32(sums[0], sums[1]), vuzp1q_s32(sums[2], sums[3])};
  halves[1] = {vuzp2q_s32(sums[0], sums[1]), vuzp2q_s32(sums[2], sums[3])};
}

template <int kLargest>
MORAINE_INLINE Ints8 sum_runs(const Ints (&runs)[8]) {
  return {vpaddq_s32(vpaddq_s32(runs[0], runs[1]), vpaddq_s32(runs[2], runs[3])),
          vpaddq_s32(vpaddq_s32(runs[4], runs[5]), vpaddq_s32(runs[6], runs[7]))};
}

// SDOT takes both sides as signed. Codes of up to seven bits read the same either way, and those of eight are centred.
template <int kBits>
class DotSum {
 public:
  static constexpr bool kCentres = kBits == 8;

  DotSum() = default;
  MORAINE_INLINE explicit DotSum(Ints start) : sum_(start) {}
  MORAINE_INLINE void add(Words weights, Words activations, int /*step*/) {
    sum_ = vdotq_s32(sum_, centred(weights), int8x16_t(activations));
  }
  // add() with lane kLane of the activations in every lane.
  template <int kLane>
  MORAINE_INLINE void add_lane(Words weights, Words activations) {
    sum_ = vdotq_laneq_s32(sum_, centred(weights), int8x16_t(activations), kLane);
  }
  MORAINE_INLINE Ints total() const { return sum_; }

 private:
  MORAINE_INLINE static int8x16_t centred(Words codes) { return int8x16_t(kCentres ? codes ^ 0x80808080U : codes); }

  Ints sum_{};
};

}  // namespace moraine::cpu::MORAINE_ISA
