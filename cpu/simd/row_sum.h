#pragma once

#include "cpu/simd/decoders.h"
#include "cpu/simd/sum_order.h"

// The dot product of one row of quantised weights with one token, by way of the format's Decoder.
namespace moraine::cpu::MORAINE_ISA {

// A span's codes in the order by_halves().
struct OperandHalves {
  int8_t codes[2][OperandSpan::kRuns][OperandSpan::kRun / 2];
};

// The products of kCount vectors of codes, from kFirst on, with 4 kCount of them summed in each lane. Where
// signs are stored apart, they go to the activations: the magnitudes then need no bias, and their sums fit fewer bits.
template <class Format, int kFirst, int kCount>
MORAINE_INLINE Ints products(const Decoder<Format>& decoder, const OperandSpan& x) {
  if constexpr (kCount == 1) {
    DotSum<Format::kBits> dot;
    const auto activations = read<Words>(x.codes + sizeof(Words) * kFirst);
    if constexpr (kHasSigns<Format>) {
      dot.add(decoder.template magnitudes<kFirst>(), with_signs<kFirst>(decoder, activations), 0);
    } else {
      dot.add(decoder.template codes<kFirst>(), activations, 0);
    }
    return dot.total();
  } else {
    constexpr int kLargestCode = kHasSigns<Format> ? Format::kZero : (1 << Format::kBits) - 1;
    constexpr int kLargest = 2 * kCount * 127 * kLargestCode;
    const Ints first = products<Format, kFirst, kCount / 2>(decoder, x);
    return add_neighbours<kLargest>(first, products<Format, kFirst + kCount / 2, kCount / 2>(decoder, x));
  }
}

#ifndef MORAINE_NEON
// The total of 16 chains.
MORAINE_INLINE float sum_of(const Floats (&chains)[16 / kLanes]) {
  Floats sum = chains[0];
  for (int v = 1; v < 16 / kLanes; ++v) sum += chains[v];
  return sum_of(fold(sum));
}
#endif

// A row's chains (see sum_order.h), with a vector for each part and a lane for each run.
template <class Format>
class RunChains {
 public:
  static constexpr int kChains = OperandSpan::kRuns * kParts<Format>;
  static constexpr bool kNeedsPairs = false;  // whether a span may be added alone only if it is a row's last
  static constexpr int chain_of(int /*span*/, int run, int part) { return OperandSpan::kRuns * part + run; }

  // Takes in a span's integer products, given for each part of each run.
  MORAINE_INLINE void add_terms(const Decoder<Format>& decoder, Ints8 (&dots)[2], const OperandSpan& x) {
    const Factors factors = decoder.factors();
    unroll<kParts<Format>>([&](auto part) __attribute__((always_inline)) {
      if constexpr (kNeedsBias<Format> && !kHasSigns<Format>) dots[part] += read<Ints8>(x.biases[part]);
      Floats8 term = to_floats8(dots[part]) * factors.of[part];
      if constexpr (Format::kHasOffset) {
        term = fused(factors.of[kParts<Format> + part], read<Floats8>(x.sums[part]), term);
      }
      chains_[part] = fused(term, read<Floats8>(x.scales), chains_[part]);
    });
  }

  MORAINE_INLINE float total() const {
    if constexpr (kParts<Format> == 2) return sum_of(chains_[0] + chains_[1]);
    return sum_of(chains_[0]);
  }

 private:
  Floats8 chains_[kParts<Format>] = {};
};

// A span's products. They stay integers until each lane holds all that share a scale, so a span is scaled once, eight
// runs at a time.
template <class Format>
class SpanProducts {
 public:
  MORAINE_INLINE SpanProducts(const Decoder<Format>& decoder, const OperandSpan& x, const OperandHalves& halves)
      : decoder_(decoder), x_(x) {
    unroll<kSums>([&](auto i) __attribute__((always_inline)) {
      if constexpr (kByHalves<Format>) {
        DotSum<Format::kBits> dot;
        dot.add(decoder.template codes<i, by_halves>(), read<Words>(halves.codes[0][i * kQuads]), 0);
        dot.add(decoder.template codes<kSums + i, by_halves>(), read<Words>(halves.codes[1][i * kQuads]), 1);
        sums_[i] = dot.total();
      } else {
        sums_[i] = products<Format, 4 * i, 4>(decoder, x);
      }
    });
  }

  MORAINE_INLINE void add_to(RunChains<Format>& chains) const {
    Ints8 dots[2] = {};
    if constexpr (kByHalves<Format>) {
      dots[0] = sum_runs<8 * 127 * ((1 << Format::kBits) - 1)>(sums_);
    } else {
      split_runs(sums_, dots);
      if constexpr (kParts<Format> == 1) dots[0] += dots[1];
    }
    chains.add_terms(decoder_, dots, x_);
  }

 private:
  static constexpr int kSums = kSpanVectors / (kByHalves<Format> ? 2 : 4);

  const Decoder<Format>& decoder_;
  const OperandSpan& x_;
  Ints sums_[kSums];
};

// The running dot product of one row. A format for which a benchmark shows a gain specialises it, in
// k_row_sums.h or lane_row_sum.h.
template <class Format>
class RowSum : public RunChains<Format> {
 public:
  // The operand's spans are followed by an array of these, of which arrange() writes the part for one run of a row of
  // `count` spans. Without that function, nothing follows.
  using Arranged = OperandHalves;

  MORAINE_INLINE static void arrange(const OperandSpan* x, int /*count*/, int span, int run, Arranged* halves)
    requires kByHalves<Format>
  {
    for (int half = 0; half < 2; ++half) write(halves[span].codes[half][run], half_of_run(x[span], run, half));
  }

  // Adds a row's spans i and i + 1, where i is even. One span's work is a dependency chain too long for out-of-order
  // execution to see past, so two go through each stage together.
  MORAINE_INLINE void add(const OperandSpan* x, const Arranged* halves, int i, Decoder<Format> first,
                          Decoder<Format> second) {
    const SpanProducts of_first(first, x[i], halves[i]);
    const SpanProducts of_second(second, x[i + 1], halves[i + 1]);
    of_first.add_to(*this);
    of_second.add_to(*this);
  }

  MORAINE_INLINE void add(const OperandSpan* x, const Arranged* halves, int i, Decoder<Format> decoder) {
    SpanProducts(decoder, x[i], halves[i]).add_to(*this);
  }
};

}  // namespace moraine::cpu::MORAINE_ISA
