// Unpacks weights into panels. A new format needs only its Decoder, and adds nothing to the kernels that multiply
// panels.

#include "cpu/simd/decoders.h"
#include "cpu/simd/panel.h"

namespace moraine::cpu::MORAINE_ISA {

// One span of kLanes rows, decoded but not yet transposed.
struct DecodedSpans {
  Words codes[kSpanVectors][kLanes];
  Floats8 factors[kLanes][4];
};

namespace {

template <class Format>
[[gnu::flatten]] void decode_spans(const std::byte* const* spans, DecodedSpans& out) {
#pragma GCC unroll 1
  for (int row = 0; row < kLanes; ++row) {
    const Decoder<Format> decoder{spans[row]};
    unroll<kSpanVectors>([&](auto v)
                             __attribute__((always_inline)) { out.codes[v][row] = unsigned_codes<v>(decoder); });
    const Factors factors = decoder.factors();
    for (int i = 0; i < kParts<Format> * (Format::kHasOffset ? 2 : 1); ++i) out.factors[row][i] = factors.of[i];
  }
}

// Transposes the vectors that lie `from_step` bytes apart into those from to[0][vector] on.
template <class Vector>
MORAINE_INLINE void move_across(const void* from, size_t from_step, Vector (*to)[kVectors], int vector) {
  Vector rows[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = read<Vector>(static_cast<const std::byte*>(from) + i * from_step);
  transpose(rows);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) to[i][vector] = rows[i];
}

}  // namespace

const BlockFormat& block_format(DType type) {
#define MORAINE_ROW(Format, ...)                                                                 \
  {kSpanBytes<quant::Format>, quant::Format::kBits, quant::Format::kZero, kParts<quant::Format>, \
   decode_spans<quant::Format>},
  static constexpr BlockFormat kFormats[] = {MORAINE_BLOCK_FORMATS(MORAINE_ROW)};
#undef MORAINE_ROW
  return kFormats[block_format_index(type)];
}

void fill_panel(const BlockFormat& format, const Spans& spans, const std::byte* const (&rows)[kPanelRows],
                int first_span, int count, PanelSpan* panel) {
  const int factors = OperandSpan::kRuns * format.parts * (format.zero == 0 ? 2 : 1);
  DecodedSpans decoded;
  for (int vector = 0; vector < kVectors; ++vector) {
    for (int i = 0; i < count; ++i) {
      const std::byte* of_lane[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        of_lane[lane] = spans.at(rows[vector * kLanes + lane] + (first_span + i) * format.span_bytes);
      }
      format.decode(of_lane, decoded);
#pragma GCC unroll 1
      for (int v = 0; v < kSpanVectors; ++v) {
        move_across(decoded.codes[v], sizeof(Words), &panel[i].codes[v * kLanes], vector);
      }
#pragma GCC unroll 1
      for (int first = 0; first < factors; first += kLanes) {
        const auto* from = reinterpret_cast<const float*>(&decoded.factors[0][first / 8]) + first % 8;
        move_across(from, sizeof decoded.factors[0], &panel[i].factors[first], vector);
      }
    }
  }
}

}  // namespace moraine::cpu::MORAINE_ISA
