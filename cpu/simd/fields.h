#pragma once

#include "core/quant/group.h"
#include "cpu/simd/span.h"

// What the vector decoders share: ways to get the fields of a span into lanes.
namespace moraine::cpu::MORAINE_ISA {

// A format's SIMD decoder, which the mat-vec, the panels and AMX all share. It is made from the address of a span.
//   factors()        the span's scales and offsets
//   codes<v>()       weights [4 kLanes v, 4 kLanes (v + 1)), a byte each, as in quant::Group
//   magnitudes<v>()  in place of codes, for a format that stores signs apart; none is above its kZero
//   signs            with magnitudes: the address of the 256 sign bits
//   choices<v>()     for uneven levels under one scale a run: the bytes whose low nibbles pick the levels
template <class Format>
struct Decoder;

template <class Format>
constexpr bool kHasSigns = requires(Decoder<Format> decoder) { decoder.signs; };

// Gives the bytes of vector kVector the signs of the weights in their places.
template <int kVector, class Format>
MORAINE_INLINE Words with_signs(const Decoder<Format>& decoder, Words bytes) {
  return negate_bytes<kVector>(bytes, static_cast<const std::byte*>(decoder.signs));
}

// A vector of codes, whether or not the format stores signs apart.
template <int kVector, class Format>
MORAINE_INLINE Words unsigned_codes(const Decoder<Format>& decoder) {
  if constexpr (kHasSigns<Format>) {
    return Words(Bytes(with_signs<kVector>(decoder, decoder.template magnitudes<kVector>())) + Format::kZero);
  } else {
    return decoder.template codes<kVector>();
  }
}

// Where some bits of a group of 16 weights are: in 16 bytes at `offset` from the span's start, `shift` places above
// where they belong in the code.
struct Field {
  int offset;
  int shift;
};

// The orders in which vectors can take a span's groups: that of the weights, and every run's first half before any
// second. For a format that keeps both halves of a run in the same bytes, a lane then takes both with no shuffling.
constexpr int in_order(int place) { return place; }
constexpr int by_halves(int place) { return place % 8 * 2 + place / 8; }

// A decoder that is faster by halves says so with codes<v, by_halves>().
template <class Format>
constexpr bool kByHalves = requires(Decoder<Format> decoder) { decoder.template codes<0, by_halves>(); };

// The bits that kOfGroup(group) locates, moved into place but not masked, for the groups of one vector.
template <auto kOfGroup, int kVector, auto kOrder = in_order>
MORAINE_INLINE Words read_field(const std::byte* span) {
  constexpr int kFirst = kVector * kQuads;
  return [&]<int... kLane, int... kGroup>(std::integer_sequence<int, kLane...>, std::integer_sequence<int, kGroup...>)
             __attribute__((always_inline)) {
               constexpr Field kFields[] = {kOfGroup(kOrder(kFirst + kGroup))...};
               const Words bits = read_pieces(span, {kFields[kGroup].offset...});
               const Words right = {(kFields[kLane / 4].shift & 31U)...};
               const Words left = {(-kFields[kLane / 4].shift & 31U)...};
               if constexpr (((kFields[kGroup].shift >= 0) && ...)) return bits >> right;
               if constexpr (((kFields[kGroup].shift <= 0) && ...)) return bits << left;
               return (bits >> right) | (bits << left);
             }(std::make_integer_sequence<int, kLanes>{}, std::make_integer_sequence<int, kQuads>{});
}

// The codes that the low nibbles of some bytes stand for.
MORAINE_INLINE Words look_up(quant::Levels levels, Words nibbles) {
  return pick_bytes(quad_of(levels.low, levels.high), nibbles & 0x0f0f0f0fU);
}

// The codes of one vector, given those of any run.
template <int kVector, class OfRun>
MORAINE_INLINE Words join_runs(const OfRun& of_run) {
#ifdef MORAINE_512
  return concatenate(of_run(2 * kVector), of_run(2 * kVector + 1));
#elif defined(MORAINE_NEON)
  return kVector % 2 == 0 ? of_run(kVector / 2).low : of_run(kVector / 2).high;
#else
  return of_run(kVector);
#endif
}

// Eight fields of kWidth bits from one word, a lane each.
template <uint32_t kWidth>
MORAINE_INLINE Words8 eight_fields(uint32_t word) {
  return ((Words8{} + word) >> (Words8{0, 1, 2, 3, 4, 5, 6, 7} * kWidth)) & ((1U << kWidth) - 1);
}

MORAINE_INLINE Floats8 splat_half(const std::byte* at) { return splat_half(read<uint16_t>(at)); }
MORAINE_INLINE Floats8 to_floats8(Words8 small) { return to_floats8(Ints8(small)); }

}  // namespace moraine::cpu::MORAINE_ISA
