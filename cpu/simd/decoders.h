#pragma once

#include "core/quant/formats.h"
#include "cpu/simd/codebook_decoders.h"
#include "cpu/simd/fields.h"
#include "cpu/simd/low_bit_decoders.h"

// The SIMD decoders of the formats whose codes are bit fields. See fields.h for Decoder, and core/quant/ for the
// layouts.
namespace moraine::cpu::MORAINE_ISA {

// The first two f16 values of each of eight blocks: the scales, and the offsets of a format that has them.
template <int kBytes>
MORAINE_INLINE Factors leading_halves(const std::byte* span) {
  const auto [scales, offsets] = split_halves(openings<kBytes>(span));
  return {{scales, offsets}};
}

// The nibbles that end each block of 32 weights.
template <int kBytes>
constexpr Field last_nibbles(int g) {
  return {kBytes * (g / 2 + 1) - 16, 4 * (g % 2)};
}

template <>
struct Decoder<quant::Q8_0> {
  const std::byte* span;

  static constexpr Field bytes(int g) { return {34 * (g / 2) + 2 + 16 * (g % 2), 0}; }
  MORAINE_INLINE Factors factors() const { return leading_halves<34>(span); }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    return read_field<bytes, kVector>(span) ^ 0x80808080U;
  }
};

template <DType kType, int kBits, int kZero>
struct Decoder<quant::EvenSteps<kType, kBits, kZero>> {
  using Format = quant::EvenSteps<kType, kBits, kZero>;
  const std::byte* span;

  MORAINE_INLINE Factors factors() const { return leading_halves<Format::kBytes>(span); }
  template <int kVector, auto kOrder = in_order>
    requires(kBits == 4 || kOrder == in_order)
  MORAINE_INLINE Words codes() const {
    const Words low = read_field<last_nibbles<Format::kBytes>, kVector, kOrder>(span) & 0x0f0f0f0fU;
    if constexpr (kBits == 4) return low;
    const Words fifth = join_runs<kVector>([&](int run) __attribute__((always_inline)) {
      return bits_to_bytes(read<uint32_t>(span + run * Format::kBytes + Format::kFifthAt));
    });
    return low | (fifth & 0x10101010U);
  }
};

// Where DotSum centres its codes by flipping their top bit, the levels are looked up as signed bytes and flipped here,
// so that the two flips cancel.
MORAINE_INLINE Words look_up_iq4(Words nibbles) {
  constexpr quant::Levels kLevels = quant::IQ4_NL::kLevels;
  if constexpr (!DotSum<8>::kCentres) return look_up(kLevels, nibbles);
  return look_up({kLevels.low ^ 0x8080808080808080U, kLevels.high ^ 0x8080808080808080U}, nibbles) ^ 0x80808080U;
}

template <>
struct Decoder<quant::IQ4_NL> {
  const std::byte* span;

  MORAINE_INLINE Factors factors() const { return leading_halves<18>(span); }
  template <int kVector, auto kOrder = in_order>
  MORAINE_INLINE Words choices() const {
    return read_field<last_nibbles<18>, kVector, kOrder>(span);
  }
  template <int kVector, auto kOrder = in_order>
  MORAINE_INLINE Words codes() const {
    return look_up_iq4(choices<kVector, kOrder>());
  }
};

template <>
struct Decoder<quant::IQ4_XS> {
  const std::byte* span;

  static constexpr Field nibbles(int g) { return {8 + 16 * (g / 2), 4 * (g % 2)}; }
  MORAINE_INLINE Factors factors() const {
    const Words8 pairs = ((Words8{} + read<uint32_t>(span)) >> Words8{12, 14, 16, 18, 20, 22, 24, 26}) & 0x30;
    return {{splat_half(span) * to_floats8((eight_fields<4>(read<uint32_t>(span + 4)) | pairs) - 32)}};
  }
  template <int kVector, auto kOrder = in_order>
  MORAINE_INLINE Words choices() const {
    return read_field<nibbles, kVector, kOrder>(span);
  }
  template <int kVector, auto kOrder = in_order>
  MORAINE_INLINE Words codes() const {
    return look_up_iq4(choices<kVector, kOrder>());
  }
};

template <>
struct Decoder<quant::MXFP4> {
  const std::byte* span;

  // The two scales below the range of normal floats become zero: subnormals are slow.
  MORAINE_INLINE Factors factors() const { return {{Floats8(one_less(openings<17>(span) & 0xff) << 23)}}; }
  template <int kVector, auto kOrder = in_order>
  MORAINE_INLINE Words choices() const {
    return read_field<last_nibbles<17>, kVector, kOrder>(span);
  }
  template <int kVector, auto kOrder = in_order>
  MORAINE_INLINE Words codes() const {
    return look_up(quant::MXFP4::kLevels, choices<kVector, kOrder>());
  }
};

template <>
struct Decoder<quant::NVFP4> {
  const std::byte* span;

  // Both groups of a run read its 16 bytes. Each then takes its own eight twice, for the low and the high nibbles.
  static constexpr Field whole_run(int g) { return {36 * (g / 4) + 4 + 16 * (g / 2 % 2), 0}; }
  template <int kVector>
  static constexpr int own_word(int lane) {
    return lane / 4 * 4 + (kVector * kQuads + lane / 4) % 2 * 2 + lane % 2;
  }
  static constexpr uint32_t shifts(int lane) { return lane / 2 % 2 * 4; }

  // The scales of the 16 groups that the bytes of `order` name, as two vectors.
  MORAINE_INLINE Factors scales(Quad order) const {
    static_assert(quant::NVFP4::kNanScale == 0x7f);
    const Quad codes = four_words([&](int block) __attribute__((always_inline)) { return span + 36 * block; });
    constexpr float kHalved = kE4m3PerHalf / 2;
    return {{e4m3_as_halves(codes, order, 0) * kHalved, e4m3_as_halves(codes, order, 1) * kHalved}};
  }
  MORAINE_INLINE Factors factors() const { return scales(quad_of(0x0e0c0a0806040200, 0x0f0d0b0907050301)); }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    const Words bytes = read_field<whole_run, kVector>(span);
    return look_up(quant::NVFP4::kLevels, shuffle<own_word<kVector>>(bytes, bytes) >> constant<shifts>());
  }
};

template <>
struct Decoder<quant::Q2_K> {
  const std::byte* span;

  static constexpr Field pairs(int g) { return {16 + 32 * (g / 8) + 16 * (g % 2), g & 6}; }
  MORAINE_INLINE Factors factors() const {
    const Words8 run = eight_pairs(span);
    const Floats8 scale = splat_half(span + 80);
    const Floats8 offset = -splat_half(span + 82);
    return {{scale * to_floats8(run & 15), scale * to_floats8((run >> 8) & 15), offset * to_floats8((run >> 4) & 15),
             offset * to_floats8(run >> 12)}};
  }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    return read_field<pairs, kVector>(span) & 0x03030303U;
  }
};

template <>
struct Decoder<quant::Q3_K> {
  const std::byte* span;

  static constexpr Field third(int g) { return {16 * (g % 2), g / 2 - 2}; }
  MORAINE_INLINE Factors factors() const {
    const Words8 words = eight_pairs(span + 94);  // The nibbles are in lanes 1 to 4, and the pairs in 5 and 6.
    const Words8 nibbles = permute<1, 2, 3, 4, 1, 2, 3, 4>(words) >> Words8{0, 0, 0, 0, 4, 4, 4, 4};
    const Words8 pairs = permute<5, 6, 5, 6, 5, 6, 5, 6>(words) >> Words8{0, 0, 2, 2, 4, 4, 6, 6};
    const Words8 both = (nibbles & 0x0f0f) | ((pairs & 0x0303) << 4);
    const Floats8 scale = splat_half(span + 108);
    return {{scale * to_floats8((both & 0xff) - 32), scale * to_floats8((both >> 8) - 32)}};
  }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    return Decoder<quant::Q2_K>{span + 16}.codes<kVector>() | (read_field<third, kVector>(span) & 0x04040404U);
  }
};

template <>
struct Decoder<quant::Q4_K> {
  const std::byte* span;

  static constexpr Field nibbles(int g) { return {16 + 32 * (g / 4) + 16 * (g % 2), 2 * (g & 2)}; }
  MORAINE_INLINE Factors factors() const {
    using Words4 = uint32_t __attribute__((vector_size(16)));
    const auto header = read<Words4>(span);
    const Words4 own = __builtin_shufflevector(header, header, 1, 3, 2, 3) >> Words4{0, 0, 0, 4};
    const Words4 top = __builtin_shufflevector(header, header, 1, 1, 2, 2) >> 2;
    const auto bytes = Quad((own & Words4{0x3f3f3f3f, 0x0f0f0f0f, 0x3f3f3f3f, 0x0f0f0f0f}) |
                            (top & Words4{0, 0x30303030, 0, 0x30303030}));
    return {{splat_half(span) * bytes_to_floats8(bytes, 0), -splat_half(span + 2) * bytes_to_floats8(bytes, 1)}};
  }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    return read_field<nibbles, kVector>(span) & 0x0f0f0f0fU;
  }
};

template <>
struct Decoder<quant::Q5_K> {
  const std::byte* span;

  static constexpr Field fifth(int g) { return {16 + 16 * (g % 2), g / 2 - 4}; }
  MORAINE_INLINE Factors factors() const { return Decoder<quant::Q4_K>{span}.factors(); }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    return Decoder<quant::Q4_K>{span + 32}.codes<kVector>() | (read_field<fifth, kVector>(span) & 0x10101010U);
  }
};

template <>
struct Decoder<quant::Q6_K> {
  const std::byte* span;

  static constexpr Field nibbles(int g) { return {64 * (g / 8) + 16 * (g % 4), g & 4}; }
  static constexpr Field pairs(int g) { return {128 + 32 * (g / 8) + 16 * (g % 2), (g & 6) - 4}; }
  MORAINE_INLINE Factors factors() const {
    const Words8 run = eight_pairs(span + 192);
    const Floats8 scale = splat_half(span + 208);
    return {{scale * to_floats8(Ints8(run << 24) >> 24), scale * to_floats8(Ints8(run << 16) >> 24)}};
  }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    return (read_field<nibbles, kVector>(span) & 0x0f0f0f0fU) | (read_field<pairs, kVector>(span) & 0x30303030U);
  }
};

}  // namespace moraine::cpu::MORAINE_ISA
