#pragma once

#include "core/quant/iq_blocks.h"
#include "cpu/simd/entries.h"

// The SIMD decoders of the i-quants that index a codebook. Each works out a whole span's indices and signs at once.
namespace moraine::cpu::MORAINE_ISA {

// Holds computed signs in memory, from where a load alone broadcasts them to every lane.
class ParkedSigns {
 public:
  MORAINE_INLINE explicit ParkedSigns(Words8 bits) { park(bits_, bits); }
  MORAINE_INLINE explicit operator const std::byte*() const { return reinterpret_cast<const std::byte*>(bits_); }

 private:
  uint32_t bits_[8];
};

// Tops each byte's seven signs with the one that makes the number of negatives even.
MORAINE_INLINE Words8 complete_signs(Words8 sevens) {
  return sevens | pick_bytes8(0x8000008000808000, 0x0080800080000080, (sevens ^ (sevens >> 4)) & 0x0f0f0f0fU);
}

// complete_signs() for lanes that each pack four fields of seven bits.
MORAINE_INLINE Words8 unpack_signs(Words8 fields) {
  const Words8 halves = blend_shorts(fields, fields << 2);
  return complete_signs((halves & 0x007f007fU) | ((halves << 1) & 0x7f007f00U));
}

// `unit` times 2 s + 1.
MORAINE_INLINE Floats8 odd_scales(Floats8 unit, Words8 stored) { return (unit + unit) * to_floats8(stored) + unit; }

// The scales of IQ2_XS and IQ2_S, a nibble each from `nibbles` on.
MORAINE_INLINE Factors iq2_scales(const std::byte* span, int nibbles) {
  const Words8 run = eight_bytes(span + nibbles);
  const Floats8 unit = splat_half(span) * 0.125F;
  return {{odd_scales(unit, run & 15), odd_scales(unit, run >> 4)}};
}

template <>
struct Decoder<quant::IQ1_S> {
  const std::byte* span;
  Words8 runs = eight_pairs(span + 34);
  Words8 halves = (runs & 0x3f) | ((runs & 0xfc0) << 10);
  Entries<quant::kIq1, SplitIndices> entries{{span + 2, (halves | (halves << 5)) & 0x07070707U}};

  MORAINE_INLINE Factors factors() const {
    const Floats8 scales = odd_scales(splat_half(span), (runs >> 12) & 7);
    return {{scales, scales * (to_floats8(runs >> 15) * -0.25F - 0.875F)}};
  }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    return entries.values<kVector>();
  }
};

template <>
struct Decoder<quant::IQ1_M> {
  const std::byte* span;
  Words8 nibbles = spread(span + 32);
  Entries<quant::kIq1, SplitIndices> entries{{span, nibbles & 0x07070707U}};
  Words8 raises = (~nibbles >> 2) & 0x02020202U;

  // 32 nibbles, a byte each and not masked.
  MORAINE_INLINE static Words8 spread(const std::byte* at) {
    const Words8 wide = sixteen_bytes(at);
    return wide | (wide << 4);
  }
  MORAINE_INLINE Factors factors() const {
    const auto all = read<uint64_t>(span + 48);
    const Words8 run = four_of_each_word(all) >> Words8{0, 6, 16, 22, 0, 6, 16, 22};
    const Floats8 unit = splat_half(quant::IQ1_M::scale_bits(all)) * 0.125F;
    return {{odd_scales(unit, run & 7), odd_scales(unit, (run >> 3) & 7)}};
  }
  template <int kVector>
  MORAINE_INLINE Words codes() const {
    return (entries.values<kVector>() << 3) |
           join_runs<kVector>([&](int run) __attribute__((always_inline)) { return repeat_bytes(raises[run]); });
  }
};

template <>
struct Decoder<quant::IQ2_XXS> {
  const std::byte* span;
  Entries<quant::kIq2Xxs, ByteIndices<8>> entries{{span + 2}};
  Words8 rest = odd_words(span + 2);
  ParkedSigns signs{unpack_signs(rest)};

  MORAINE_INLINE Factors factors() const { return {{odd_scales(splat_half(span) * 0.125F, rest >> 28)}}; }
  template <int kVector>
  MORAINE_INLINE Words magnitudes() const {
    return entries.values<kVector>();
  }
};

template <>
struct Decoder<quant::IQ2_XS> {
  const std::byte* span;
  Entries<quant::kIq2Xs, NineBitIndices> entries{{span + 2}};
  Words8 sevens = top_seven_bits(span + 2);
  ParkedSigns signs{complete_signs(sevens)};

  MORAINE_INLINE Factors factors() const { return iq2_scales(span, 66); }
  template <int kVector>
  MORAINE_INLINE Words magnitudes() const {
    return entries.values<kVector>();
  }
};

template <>
struct Decoder<quant::IQ2_S> {
  const std::byte* span;
  Words8 halves = eight_bytes(span + 66) | (eight_bytes(span + 66) << 12);
  Entries<quant::kIq2S, SplitIndices> entries{{span + 2, (halves | (halves << 6)) & 0x03030303U}};
  const std::byte* signs = span + 34;

  MORAINE_INLINE Factors factors() const { return iq2_scales(span, 74); }
  template <int kVector>
  MORAINE_INLINE Words magnitudes() const {
    return entries.values<kVector>();
  }
};

template <>
struct Decoder<quant::IQ3_XXS> {
  const std::byte* span;
  Entries<quant::kIq3Xxs, ByteIndices<4>> first{{span + 2}};
  Entries<quant::kIq3Xxs, ByteIndices<4>> second{{span + 34}};
  ParkedSigns signs{unpack_signs(read<Words8>(span + 66))};

  MORAINE_INLINE Factors factors() const {
    return {{odd_scales(splat_half(span) * 0.25F, read<Words8>(span + 66) >> 28)}};
  }
  template <int kVector>
  MORAINE_INLINE Words magnitudes() const {
    return values_of<kVector>(first, second);
  }
};

template <>
struct Decoder<quant::IQ3_S> {
  const std::byte* span;
  Entries<quant::kIq3S, SplitIndices> first{{span + 2, bits_to_bytes(read<uint32_t>(span + 66)) & 0x01010101U}};
  Entries<quant::kIq3S, SplitIndices> second{{span + 34, bits_to_bytes(read<uint32_t>(span + 70)) & 0x01010101U}};
  const std::byte* signs = span + 74;

  MORAINE_INLINE Factors factors() const {
    return {{odd_scales(splat_half(span), eight_fields<4>(read<uint32_t>(span + 106)))}};
  }
  template <int kVector>
  MORAINE_INLINE Words magnitudes() const {
    return values_of<kVector>(first, second);
  }
};

}  // namespace moraine::cpu::MORAINE_ISA
