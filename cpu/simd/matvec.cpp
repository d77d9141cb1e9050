// The decode mat-vec: quantised weights times a few tokens, with the format's decoder fused into the loop.

#include "cpu/simd/entry.h"
#include "cpu/simd/prefetch.h"
#include "cpu/simd/row_sum.h"

// These specialisations are built around x86's 16-bit multiplications and shuffles. On NEON the general RowSum serves.
#ifndef MORAINE_NEON
#include "cpu/simd/k_row_sums.h"
#include "cpu/simd/lane_row_sum.h"
#endif

namespace moraine::cpu::MORAINE_ISA {
namespace {

// Walks one row of weights, span by span, and prefetches what follows.
template <class Format>
class RowReader {
 public:
  MORAINE_INLINE RowReader(const Product& product, const Spans& spans, size_t row_bytes, int row)
      : spans_(spans),
        span_(product.weights.data + row * row_bytes),
        ahead_(ahead_of(product, row_bytes * product.weights.rows, row * row_bytes, kPrefetchDistance)) {}

  MORAINE_INLINE void prefetch(size_t spans) {
    for (size_t line = 0; line < spans * kSpanBytes<Format>; line += kCacheLine) __builtin_prefetch(ahead_ + line);
    ahead_ += spans * kSpanBytes<Format>;
  }

  MORAINE_INLINE Decoder<Format> take() {
    const std::byte* taken = std::exchange(span_, span_ + kSpanBytes<Format>);
    return {Format::kWeights < kSpanWeights ? spans_.at(taken) : taken};
  }

 private:
  const Spans& spans_;
  const std::byte* span_;
  const std::byte* ahead_;
};

// A token's operand, as its format's RowSum reads it.
template <class Format>
struct Operand {
  using Sum = RowSum<Format>;

  const OperandSpan* spans;
  const typename Sum::Arranged* arranged;

  MORAINE_INLINE void add_to(Sum& sum, int i, Decoder<Format> decoder) const { sum.add(spans, arranged, i, decoder); }
  MORAINE_INLINE void add_to(Sum& sum, int i, Decoder<Format> first, Decoder<Format> second) const {
    if constexpr (requires { sum.add(spans, arranged, i, first, second); }) {
      sum.add(spans, arranged, i, first, second);
    } else {
      add_to(sum, i, first);
      add_to(sum, i + 1, second);
    }
  }
};

// Weights are read strictly in order. Taking two rows at once, to share the activations, upsets the hardware's
// prefetchers and costs 7% of a step.
//
// Every token takes a span before the next span is read, and nothing is stored meanwhile. So the compiler decodes the
// span once, and each further token costs only its products.
template <class Format, int kTokens>
[[gnu::noinline, gnu::flatten]] void multiply_rows(const Product& product) {
  const int count = ceil_div(product.weights.cols, kSpanWeights);
  const size_t row_bytes = static_cast<size_t>(product.weights.cols / Format::kWeights) * Format::kBytes;
  const Spans spans(product.weights, row_bytes, kSpanBytes<Format>);
  Operand<Format> x[kTokens];
  unroll<kTokens>([&](auto token) {
    const auto* first = reinterpret_cast<const OperandSpan*>(product.operands[token]);
    x[token] = {first, reinterpret_cast<const typename RowSum<Format>::Arranged*>(first + count)};
  });
  for (int row = 0; row < product.weights.rows; ++row) {
    RowReader<Format> reader(product, spans, row_bytes, row);
    RowSum<Format> sums[kTokens];
    const auto add = [&](int i, auto... decoders) __attribute__((always_inline)) {
      unroll<kTokens>([&](auto token) __attribute__((always_inline)) { x[token].add_to(sums[token], i, decoders...); });
    };
    int i = 0;
    if constexpr (kTokens == 1 || RowSum<Format>::kNeedsPairs) {
      for (; i + 1 < count; i += 2) {
        reader.prefetch(2);
        const Decoder<Format> first = reader.take();
        add(i, first, reader.take());
      }
      if (i < count) {
        reader.prefetch(1);
        add(i, reader.take());
      }
    } else {
      for (; i < count; ++i) {
        reader.prefetch(1);
        add(i, reader.take());
      }
    }
    unroll<kTokens>([&](auto token) { product.out[token * product.stride + row] = sums[token].total(); });
  }
}

template <class Format>
void arrange_runs(OperandSpan* x, int count, int begin, int end) {
  using Sum = RowSum<Format>;
  auto* arranged = reinterpret_cast<typename Sum::Arranged*>(x + count);
  if constexpr (requires { Sum::arrange(x, count, 0, 0, arranged); }) {
    for (int run = begin; run < end; ++run) {
      Sum::arrange(x, count, run / OperandSpan::kRuns, run % OperandSpan::kRuns, arranged);
    }
  }
}

template <class Format>
constexpr SumOrder order_of() {
  SumOrder order{RowSum<Format>::kChains, {}};
  for (int i = 0; i < 2 * OperandSpan::kRuns * kParts<Format>; ++i) {
    const int span = i % 2, run = i / 2 % OperandSpan::kRuns, part = i / 2 / OperandSpan::kRuns;
    order.chain_of[span][run][part] = static_cast<uint8_t>(RowSum<Format>::chain_of(span, run, part));
  }
  return order;
}

struct MatVec {
  void (*multiply[kMostMatVecTokens])(const Product&);  // by one token, by two, and so on
  decltype(&arrange_runs<quant::Q8_0>) arrange;
  SumOrder order;
};

template <class Format>
constexpr MatVec kMatVecFor = []<int... kFewer>(std::integer_sequence<int, kFewer...>) {
  return MatVec{{multiply_rows<Format, kFewer + 1>...}, arrange_runs<Format>, order_of<Format>()};
}(std::make_integer_sequence<int, kMostMatVecTokens>{});

#define MORAINE_ROW(Format, ...) kMatVecFor<quant::Format>,
constexpr MatVec kMatVecs[] = {MORAINE_BLOCK_FORMATS(MORAINE_ROW)};
#undef MORAINE_ROW

}  // namespace

void arrange(DType type, OperandSpan* spans, int count, int begin, int end) {
  kMatVecs[block_format_index(type)].arrange(spans, count, begin, end);
}

const SumOrder& sum_order(DType type) { return kMatVecs[block_format_index(type)].order; }

void multiply_few(const Product& product) {
  kMatVecs[block_format_index(product.weights.type)].multiply[product.tokens - 1](product);
}

}  // namespace moraine::cpu::MORAINE_ISA
