#pragma once

#include "core/quant/low_bit_blocks.h"
#include "cpu/simd/fields.h"

// The SIMD decoders of the binary and ternary formats. See fields.h for Decoder, and core/quant/ for the layouts.
namespace moraine::cpu::MORAINE_ISA {

// For each run of a span, the f16 scale that opens its block. A block has two or four runs.
template <class Format>
MORAINE_INLINE Factors block_scales(const std::byte* span) {
  return {{repeated_halves<Format::kWeights / OperandSpan::kRun>([&](int run) __attribute__((always_inline)) {
    return span + run * OperandSpan::kRun / Format::kWeights * Format::kBytes;
  })}};
}

template <>
struct Decoder<quant::Q1_0> {
  const std::byte* span;

  MORAINE_INLINE Factors factors() const { return block_scales<quant::Q1_0>(span); }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    const Words set = join_runs<kVector>([&](int run) __attribute__((always_inline)) {
      return bits_to_bytes(read<uint32_t>(span + 18 * (run / 4) + 2 + 4 * (run % 4)));
    });
    return set & 0x02020202U;
  }
};

template <>
struct Decoder<quant::Q2_0> {
  const std::byte* span;

  static constexpr Field whole_block(int g) { return {18 * (g / 4) + 2, 0}; }
  template <int kVector>
  static constexpr uint32_t own_byte(int lane) {
    return (kVector * kLanes + lane) % 16 * quant::kEachByte;
  }
  MORAINE_INLINE Factors factors() const { return block_scales<quant::Q2_0>(span); }
  // A lane repeats its byte four times and keeps one pair of each copy, which a table moves to the bottom.
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    constexpr quant::Levels kEitherPair = quant::levels_of({0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0}, 0);
    const Words copies = pick_within_quads(read_field<whole_block, kVector>(span), constant<own_byte<kVector>>());
    const Words pairs = copies & 0xc0300c03U;
    return look_up(kEitherPair, pairs | (pairs >> 4));
  }
};

template <>
struct Decoder<quant::TQ1_0> {
  using Format = quant::TQ1_0;
  const std::byte* span;

  // The last group has only four bytes. They are read as the end of the 16 that precede the scale.
  static constexpr Field sixteen(int g) { return {g < 15 ? Format::digits_of(g, 0).offset : Format::kScaleAt - 16, 0}; }
  static constexpr int repeat_last(int lane) { return lane < kLanes - 4 ? lane : kLanes - 1; }
  template <int kVector>
  static constexpr uint32_t powers(int lane) {
    return Format::digits_of(kVector * kQuads + lane / 4, lane % 4).power * 0x00010001U;
  }
  MORAINE_INLINE Factors factors() const { return {{splat_half(span + Format::kScaleAt)}}; }
  // Each byte becomes the top of a 16-bit fraction, whose first digit is the high half of its product with three.
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    Words bytes = read_field<sixteen, kVector>(span);
    if constexpr (kVector == kSpanVectors - 1) bytes = shuffle<repeat_last>(bytes, bytes);
    const auto digits = [](Shorts fractions) __attribute__((always_inline)) {
      return high_products(fractions * Shorts(constant<powers<kVector>>()), Shorts{} + 3);
    };
    return Words(digits(Shorts(bytes) << 8) | (digits(Shorts(bytes) & 0xff00) << 8));
  }
};

template <>
struct Decoder<quant::TQ2_0> {
  const std::byte* span;

  static constexpr Field pairs(int g) { return {32 * (g / 8) + 16 * (g % 2), g & 6}; }
  MORAINE_INLINE Factors factors() const { return {{splat_half(span + quant::TQ2_0::kScaleAt)}}; }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    return read_field<pairs, kVector>(span) & 0x03030303U;
  }
};

}  // namespace moraine::cpu::MORAINE_ISA
