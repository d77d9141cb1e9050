#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

// The kernels for block formats work on *spans* of 256 weights: one large block, such as a k-quant's, or up to eight
// small ones. A span is eight *runs* of 32 weights, and a run has one or two *parts*, each with a scale of its own.
namespace moraine::cpu::MORAINE_ISA {

constexpr int kSpanWeights = OperandSpan::kValues;
constexpr int kSpanVectors = kSpanWeights / (4 * kLanes);
template <class Format>
constexpr int kSpanBytes = kSpanWeights / Format::kWeights * Format::kBytes;

// How many parts a run has.
template <class Format>
constexpr int kParts = OperandSpan::kRun / Format::kScaleSpan;

// A span's scales for each part and then, if it has any, its offsets for each part. A lane is a run.
struct Factors {
  Floats8 of[4];
};

// Whether an operand's biases must be added to products with this format's codes.
template <class Format>
constexpr bool kNeedsBias = Format::kZero != 0 && !DotSum<Format::kBits>::kCentres;

// A format's place in MORAINE_BLOCK_FORMATS.
MORAINE_INLINE int block_format_index(DType type) { return static_cast<int>(type) - static_cast<int>(DType::kQ8_0); }

MORAINE_INLINE Quad half_of_run(const OperandSpan& span, int run, int half) {
  return read<Quad>(span.codes + OperandSpan::kRun * run + OperandSpan::kRun / 2 * half);
}

struct DecodedSpans;

// What code that is not specialised for a block format knows of it. See quant::Blocks.
struct BlockFormat {
  int span_bytes;
  int bits;
  int zero;
  int parts;
  void (*decode)(const std::byte* const* spans, DecodedSpans& out);
};

const BlockFormat& block_format(DType type);

// Finds a matrix's spans. If a row is no multiple of 256 long, its last span runs on into the next row, whose weights
// meet the operand's zeros. Spans that would pass the end of the matrix are read from a padded copy.
class Spans {
 public:
  MORAINE_INLINE Spans(const Matrix& weights, size_t row_bytes, size_t span_bytes)
      : copied_(weights.data + weights.rows * row_bytes) {
    if (weights.cols % kSpanWeights == 0) return;
    const size_t bytes = smaller(span_bytes, weights.rows * row_bytes);
    copied_ -= bytes;
    __builtin_memcpy(copy_, copied_, bytes);
    __builtin_memset(copy_ + bytes, 0, span_bytes);
  }

  MORAINE_INLINE const std::byte* at(const std::byte* span) const {
    return span < copied_ ? span : copy_ + (span - copied_);
  }

 private:
  const std::byte* copied_;
  alignas(kCacheLine) std::byte copy_[2 * bytes_of(DType::kQ8_0, kSpanWeights)];  // No span is longer than Q8_0's.
};

}  // namespace moraine::cpu::MORAINE_ISA
