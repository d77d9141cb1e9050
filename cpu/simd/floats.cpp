// The product of F32, F16, BF16 or FP8 weights with any number of tokens, computed in float.

#include <type_traits>

#include "core/quant/formats.h"
#include "cpu/simd/entry.h"
#include "cpu/simd/prefetch.h"

namespace moraine::cpu::MORAINE_ISA {
namespace {

constexpr int kTileRows = 4;
constexpr int kTileTokens = kSumVectors / kTileRows;
constexpr int kMostStagedCols = 8192;  // 64 KiB of stack

template <class Format>
constexpr bool kIsFp8 = std::is_same_v<Format, quant::F8_E4M3>;

// FP8 weights as f16, divided by kE4m3PerHalf. The shift leaves the sign in the top two bits, of which the second is
// the exponent's.
MORAINE_INLINE LaneShorts fp8_to_halves(const std::byte* at) { return (read_i8(at) << 7) & 0xbfff; }

template <class Format>
MORAINE_INLINE Floats widen(const std::byte* at) {
  if constexpr (std::is_same_v<Format, quant::F16>) return read_f16(at);
  if constexpr (std::is_same_v<Format, quant::BF16>) return Floats(read_u16(at) << 16);
  if constexpr (kIsFp8<Format>) {
    const LaneShorts halves = fp8_to_halves(at);
    return read_f16(reinterpret_cast<const std::byte*>(&halves));
  }
  return read<Floats>(at);
}

// Multiplies kTileRows rows by kTokens tokens, and the sums by `unit`. `ahead`, if given, is where to prefetch as many
// bytes as the rows take.
template <class Format, int kTokens>
[[gnu::noinline]] void multiply_tile(const std::byte* const (&rows)[kTileRows], int cols, float unit,
                                     const std::byte* const* x, float* out, int stride, const std::byte* ahead) {
  Floats sums[kSumVectors] = {};
  const auto add = [&](int col, int count) __attribute__((always_inline)) {
    Floats weights[kTileRows];
    for (int r = 0; r < kTileRows; ++r) {
      weights[r] = read_partial<Format::kBytes>(rows[r] + col * Format::kBytes, count, widen<Format>);
    }
    for (int t = 0; t < kTokens; ++t) {
      const Floats values = read_partial<4>(x[t] + col * sizeof(float), count, read<Floats>);
      for (int r = 0; r < kTileRows; ++r) sums[t * kTileRows + r] = fused(weights[r], values, sums[t * kTileRows + r]);
    }
  };
  int col = 0;
  for (; col + kLanes <= cols; col += kLanes) {
    for (size_t line = 0; ahead != nullptr && line < kTileRows * kLanes * Format::kBytes; line += kCacheLine) {
      __builtin_prefetch(ahead + col * kTileRows * Format::kBytes + line, 0, 2);
    }
    add(col, kLanes);
  }
  if (col < cols) add(col, cols - col);
#ifdef MORAINE_NEON
  static_assert(kTileRows == kLanes);
  for (int t = 0; t < kTokens; ++t) {
    Floats own[kLanes];
    for (int r = 0; r < kTileRows; ++r) own[r] = sums[t * kTileRows + r];
    write(out + t * stride, row_sums(own) * unit);
  }
#else
  float totals[kLanes];
  write(totals, row_sums(sums) * unit);
  for (int t = 0; t < kTokens; ++t)
    __builtin_memcpy(out + t * stride, totals + t * kTileRows, kTileRows * sizeof(float));
#endif
}

// Multiplies the kTileRows rows from number `row` on, which are at `rows`, by the tokens [first, last).
template <class Format>
MORAINE_INLINE void multiply_tokens(const Product& product, const std::byte* const (&rows)[kTileRows], int row,
                                    int first, int last, const std::byte* ahead) {
  const float unit = product.weights.type == DType::kF8_E4M3 ? kE4m3PerHalf : 1;
  for (int token = first; token < last; token += kTileTokens) {
    unroll<kTileTokens>([&](auto fewer) {
      if (smaller(kTileTokens, last - token) != kTileTokens - fewer) return;
      multiply_tile<Format, kTileTokens - fewer>(rows, product.weights.cols, unit, product.operands + token,
                                                 product.out + token * product.stride + row, product.stride,
                                                 token == first ? ahead : nullptr);
    });
  }
}

// multiply_tokens() for FP8 rows that several tiles of tokens use: they become f16 once, and not in every tile. The
// sums are the same, bit for bit.
[[gnu::noinline]] void multiply_staged(const Product& product, const std::byte* const (&rows)[kTileRows], int row,
                                       int first, int last, const std::byte* ahead) {
  const int vectors = product.weights.cols / kLanes;
  alignas(kCacheLine) LaneShorts halves[kTileRows * kMostStagedCols / kLanes];
  for (int v = 0; v < vectors; ++v) {
    __builtin_prefetch(ahead + v * kTileRows * kLanes, 0, 2);
    unroll<kTileRows>([&](auto r) { halves[r * vectors + v] = fp8_to_halves(rows[r] + v * kLanes); });
  }
  const std::byte* staged[kTileRows];
  for (int r = 0; r < kTileRows; ++r) staged[r] = reinterpret_cast<const std::byte*>(halves + r * vectors);
  multiply_tokens<quant::F16>(product, staged, row, first, last, nullptr);
}

template <class Format>
void multiply_format(const Product& product) {
  const Matrix& weights = product.weights;
  const size_t row_bytes = static_cast<size_t>(weights.cols) * Format::kBytes;
  const bool can_stage = kIsFp8<Format> && weights.cols <= kMostStagedCols && weights.cols % kLanes == 0;
  // A block of tokens stays in the L2 cache while the rows pass.
  const int block = larger(1, 32768 / weights.cols / kTileTokens) * kTileTokens;
  for (int first = 0; first < product.tokens; first += block) {
    const int last = smaller(first + block, product.tokens);
    for (int row = 0; row < weights.rows; row += kTileRows) {
      const std::byte* rows[kTileRows];
      for (int r = 0; r < kTileRows; ++r) rows[r] = weights.data + smaller(row + r, weights.rows - 1) * row_bytes;
      const std::byte* ahead = ahead_of(product, weights.rows * row_bytes, row * row_bytes, kTileRows * row_bytes);
      if (can_stage && last - first > kTileTokens) {
        multiply_staged(product, rows, row, first, last, ahead);
      } else {
        multiply_tokens<Format>(product, rows, row, first, last, ahead);
      }
    }
  }
}

}  // namespace

void multiply_floats(const Product& product) {
  if (product.weights.type == DType::kF16) return multiply_format<quant::F16>(product);
  if (product.weights.type == DType::kBF16) return multiply_format<quant::BF16>(product);
  if (product.weights.type == DType::kF8_E4M3) return multiply_format<quant::F8_E4M3>(product);
  multiply_format<quant::F32>(product);
}

}  // namespace moraine::cpu::MORAINE_ISA
