#pragma once

#include "cpu/simd/row_sum.h"

// RowSum specialised for Q2_K, Q4_K and Q6_K, of which most models consist. The general RowSum spends nearly as much on
// a span's scales as on its codes. Here a run's own scale is applied by the instruction that makes its last sum, the
// block's f16 scale comes last, and no value leaves its quad: the operand is arranged in the order in which the sums
// end up. A run's integer product times its own scale has at most 24 bits, so the terms are those of sum_order.h.
namespace moraine::cpu::MORAINE_ISA {

constexpr uint32_t kNoByte = 0x80;  // the index for which a pick gives zero
constexpr uint32_t lane_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d) { return a | b << 8 | c << 16 | d << 24; }

// A quad of Q2_K's bytes holds four groups of 16 weights, one in each pair of bits, and lane j sums pair j. In step t
// it takes that pair from lane j ^ t. Odd pairs are masked where they lie, so their sums are four times too large.
namespace q2_k_lanes {
constexpr int place_of(int run, int half) { return run / 4 * 8 + half * 4 + run % 4; }  // among a span's 16 lanes
template <int kVector>
constexpr uint32_t scale_byte(int lane) {
  const int place = kVector * kLanes + lane;
  return lane_of(place / 8 * 8 + place % 4 * 2 + place / 4 % 2, kNoByte, kNoByte, kNoByte);
}
constexpr uint32_t shifts(int lane) { return lane % 4 / 2 * 4; }
constexpr uint32_t masks(int lane) { return lane % 2 == 0 ? 0x03030303 : 0x0c0c0c0c; }
template <int kStep>
constexpr int partner(int lane) {
  return lane ^ kStep;
}
}  // namespace q2_k_lanes

template <>
class RowSum<quant::Q2_K> {
  using Q2_K = Decoder<quant::Q2_K>;

 public:
  struct Arranged {
    uint32_t codes[4][16];  // by step and place
    float scales[16];
    int32_t sums[16];  // of the codes, and as much too large as the products are
  };
  static_assert(sizeof(Arranged) <= kArrangedSpanBytes);

  static constexpr int kChains = 16;
  static constexpr bool kNeedsPairs = false;
  static constexpr int chain_of(int /*span*/, int run, int part) { return q2_k_lanes::place_of(run, part); }

  MORAINE_INLINE static void arrange(const OperandSpan* x, int /*count*/, int span, int run, Arranged* all) {
    for (int half = 0; half < 2; ++half) {
      const int place = q2_k_lanes::place_of(run, half);
      const int8_t* group = x[span].codes + OperandSpan::kRun * run + 16 * half;
      for (int step = 0; step < 4; ++step) all[span].codes[step][place] = read<uint32_t>(group + 4 * (run % 4 ^ step));
      all[span].scales[place] = x[span].scales[run] * (run % 2 == 0 ? 1 : 0.25F);
      all[span].sums[place] = static_cast<int>(x[span].sums[half][run]) * (run % 2 == 0 ? 1 : 4);
    }
  }

  MORAINE_INLINE void add(const OperandSpan* /*spans*/, const Arranged* all, int i, Q2_K block) {
    const Arranged& x = all[i];
    const __m128 wholes = _mm_cvtph_ps(_mm_cvtsi32_si128(read<int32_t>(block.span + 80)));
    unroll<16 / kLanes>([&](auto v) __attribute__((always_inline)) {
      const Words factors = pick_bytes(read<__m128i>(block.span), constant<q2_k_lanes::scale_byte<v>>());
      const Ints scaled = add_short_products(Words(products<v>(block, x)), factors & 15);
      const Ints minimums = add_short_products(read<Words>(x.sums + v * kLanes), factors >> 4);
      const Floats term = fused(to_floats(minimums), -splat(wholes[1]), to_floats(scaled) * wholes[0]);
      chains_[v] = fused(term, read<Floats>(x.scales + v * kLanes), chains_[v]);
    });
  }

  MORAINE_INLINE float total() const { return sum_of(chains_); }

 private:
  // No sum exceeds 16 * 127 * 12, so each fits 16 bits.
  template <int kVector>
  MORAINE_INLINE static Ints products(Q2_K block, const Arranged& x) {
    using namespace q2_k_lanes;
    const auto bytes = read<Words>(block.span + 16 + sizeof(Words) * kVector);
    const Words shifted[2] = {bytes >> constant<shifts>(), shuffle<partner<2>>(bytes, bytes) >> constant<shifts>()};
    DotSum<4> dot;
    unroll<4>([&](auto step) __attribute__((always_inline)) {
      const Words codes = shuffle<partner<step % 2>>(shifted[step / 2], shifted[step / 2]) & constant<masks>();
      dot.add(codes, read<Words>(x.codes[step] + kVector * kLanes), step);
    });
    return dot.total();
  }

  Floats chains_[16 / kLanes] = {};
};

// Q4_K is taken kLanes runs at a time, as two pieces: two spans, or the halves of one. A piece's runs 2k and 2k + 1
// share their bytes, and have quad k: lanes 0 and 1 for the first piece, and 2 and 3 for the second.
namespace q4_k_lanes {
constexpr int kPieceRuns = kLanes / 2;
constexpr int lane_of_run(int run) { return run % kPieceRuns / 2 * 4 + run / kPieceRuns * 2 + run % 2; }
constexpr int run_in_span(int lane) {
  return (lane / 2 % 2 * kPieceRuns + lane / 4 * 2 + lane % 2) % OperandSpan::kRuns;
}

// A lane gets its run's scale and minimum, times kUnit, as two shorts. Each is a weighted sum of the masked fields of
// two bytes of the header, which needs no shifts.
constexpr int kUnit = 16;
constexpr uint32_t sources(int lane) {
  const int run = run_in_span(lane);
  return run < 4 ? lane_of(4 + run, 0, 8 + run, 0) : lane_of(8 + run, run, 8 + run, 4 + run);
}
constexpr uint32_t masks(int lane) {
  return run_in_span(lane) < 4 ? lane_of(0x3f, 0, 0x3f, 0) : lane_of(0x0f, 0xc0, 0xf0, 0xc0);
}
constexpr uint32_t weights(int lane) { return run_in_span(lane) < 4 ? lane_of(16, 0, 16, 0) : lane_of(16, 4, 1, 4); }
constexpr uint32_t scale_twice(int lane) { return lane_of(0, 1, 0, 1) + lane % 4 * lane_of(4, 4, 4, 4); }
constexpr int even_lane(int lane) { return lane & ~1; }
constexpr int odd_lane(int lane) { return lane | 1; }
}  // namespace q4_k_lanes

template <>
class RowSum<quant::Q4_K> {
  using Q4_K = Decoder<quant::Q4_K>;
  static constexpr int kSpans = kLanes / OperandSpan::kRuns;  // taken at a time
  struct Piece {
    int8_t codes[2][2][kQuads][16];  // by the run's parity, its half and its quad
  };

 public:
  struct Arranged {
    float scales[kLanes];     // over kUnit
    int16_t sums[kLanes][2];  // 0 to meet the scale, and the sum of the run's codes to meet the minimum
    Piece pieces[2];          // A last span that has no partner needs room for the first alone.
  };
  static_assert(sizeof(Arranged) - (kSpans - 1) * sizeof(Piece) <= kArrangedSpanBytes);

  static constexpr int kChains = kLanes;
  static constexpr bool kNeedsPairs = kSpans == 2;
  static constexpr int chain_of(int span, int run, int /*part*/) {
    return q4_k_lanes::lane_of_run(span % kSpans * OperandSpan::kRuns + run);
  }

  MORAINE_INLINE static void arrange(const OperandSpan* x, int count, int span, int run, Arranged* all) {
    using namespace q4_k_lanes;
    Arranged& arranged = all[span / kSpans];
    const int place = span % kSpans * OperandSpan::kRuns + run;
    const int lane = lane_of_run(place);
    for (int half = 0; half < 2; ++half) {
      write(arranged.pieces[place / kPieceRuns].codes[run % 2][half][lane / 4], half_of_run(x[span], run, half));
    }
    const __m256i eights = sums_of_eight(read<Words8>(x[span].codes + OperandSpan::kRun * run));
    arranged.sums[lane][0] = 0;
    arranged.sums[lane][1] = static_cast<int16_t>(eights[0] + eights[1] + eights[2] + eights[3]);
    arranged.scales[lane] = x[span].scales[run] / kUnit;
    if (span >= count / kSpans * kSpans) arranged.scales[lane + 2] = 0;
  }

#ifdef MORAINE_512
  MORAINE_INLINE void add(const OperandSpan* /*spans*/, const Arranged* all, int i, Q4_K first, Q4_K second) {
    const Arranged& x = all[i / 2];
    add_spans(first, second,
              pack_shorts(products(first.span + 16, x.pieces[0]), products(second.span + 16, x.pieces[1])), x);
  }

  MORAINE_INLINE void add(const OperandSpan* /*spans*/, const Arranged* all, int i, Q4_K last) {
    const Arranged& x = all[i / 2];
    add_spans(last, last, pack_shorts(products(last.span + 16, x.pieces[0]), Ints{}), x);
  }
#else
  MORAINE_INLINE void add(const OperandSpan* /*spans*/, const Arranged* all, int i, Q4_K block) {
    const Arranged& x = all[i];
    add_terms(pack_shorts(products(block.span + 16, x.pieces[0]), products(block.span + 80, x.pieces[1])),
              pick_bytes(read<__m128i>(block.span), constant<q4_k_lanes::sources>()),
              _mm256_cvtph_ps(_mm_set1_epi32(read<int32_t>(block.span))), x);
  }
#endif

  MORAINE_INLINE float total() const { return sum_of(fold(chains_)); }

 private:
  // Returns two lanes of sums for each run of a piece. No sum exceeds 16 * 127 * 15, so each fits 16 bits.
  MORAINE_INLINE static Ints products(const std::byte* nibbles, const Piece& x) {
    // Where whole bytes cost no more, the high nibbles stay in place, and one shift serves their sum.
    constexpr int kLateShift = DotSum<8>::kCentres ? 0 : 4;
    DotSum<4> even;
    DotSum<4 + kLateShift> odd;
    unroll<2>([&](auto half) __attribute__((always_inline)) {
      const Words bytes = alternate_quads<half>(nibbles);
      even.add(bytes & 0x0f0f0f0fU, read<Words>(x.codes[0][half]), half);
      odd.add((bytes >> (4 - kLateShift)) & (0x0f0f0f0fU << kLateShift), read<Words>(x.codes[1][half]), half);
    });
    return add_neighbours<8 * 127 * 15>(even.total(), odd.total() >> kLateShift);
  }

  // Scales the integer products and adds them to the row's sum. `wholes` has the block's f16 scale in each even lane,
  // and its scale of minimums in each odd one.
  MORAINE_INLINE void add_terms(Words products, Words fields, Floats wholes, const Arranged& x) {
    using namespace q4_k_lanes;
    const Words factors = add_byte_products(fields & constant<masks>(), constant<weights>());
    const Ints scaled = add_short_products(products, pick_within_quads(factors, constant<scale_twice>()));
    const Ints minimums = add_short_products(factors, read<Words>(x.sums));
    const Floats term = fused(to_floats(minimums), -shuffle<odd_lane>(wholes, wholes),
                              to_floats(scaled) * shuffle<even_lane>(wholes, wholes));
    chains_ = fused(term, read<Floats>(x.scales), chains_);
  }

#ifdef MORAINE_512
  MORAINE_INLINE void add_spans(Q4_K first, Q4_K second, Words products, const Arranged& x) {
    const auto a = read<__m128i>(first.span);
    const auto b = read<__m128i>(second.span);
    add_terms(products, pick_bytes_from_two(a, b, constant<q4_k_lanes::sources>()),
              Floats(in_each_quad(__m128i(_mm_cvtph_ps(_mm_unpacklo_epi32(a, b))))), x);
  }
#endif

  Floats chains_{};
};

// Q6_K has a scale for each group of 16 weights, which is a quad of a vector of codes. Four such vectors make one of
// sums, in which lane j of quad k has vector j's quad k.
namespace q6_k_lanes {
constexpr int kUnit = 256;  // A signed scale is widened by making it the upper byte of a short.
template <int kSum>
constexpr uint32_t scale_twice(int lane) {
  const int group = kSum * kLanes + lane % 4 * kQuads + lane / 4;
  return lane_of(kNoByte, group, kNoByte, group);
}
}  // namespace q6_k_lanes

template <>
class RowSum<quant::Q6_K> {
  using Q6_K = Decoder<quant::Q6_K>;
  static constexpr int kSums = kSpanVectors / 4;

 public:
  struct Arranged {
    int32_t biases[kSpanVectors / 2][kQuads][2][2];  // -kZero times each sum of eight codes; see biased()
    float scales[kSums][kQuads][4];                  // over kUnit
  };
  static_assert(sizeof(Arranged) <= kArrangedSpanBytes);

  static constexpr int kChains = 16;
  static constexpr bool kNeedsPairs = false;
  static constexpr int chain_of(int /*span*/, int run, int part) {
    const int group = 2 * run + part;
    return group / kLanes * kLanes + group % kQuads * 4 + group % kLanes / kQuads;
  }

  MORAINE_INLINE static void arrange(const OperandSpan* x, int /*count*/, int span, int run, Arranged* all) {
    const __m256i eights = sums_of_eight(read<Words8>(x[span].codes + OperandSpan::kRun * run));
    for (int eight = 0; eight < 4; ++eight) {
      const int group = 2 * run + eight / 2;
      const int vector = group / kQuads;
      all[span].biases[vector / 2][group % kQuads][vector % 2][eight % 2] =
          -quant::Q6_K::kZero * static_cast<int>(eights[eight]);
      all[span].scales[vector / 4][group % kQuads][vector % 4] = x[span].scales[run] / q6_k_lanes::kUnit;
    }
  }

  MORAINE_INLINE void add(const OperandSpan* x, const Arranged* all, int i, Q6_K block) {
    const float whole = _mm_cvtph_ps(_mm_loadu_si64(block.span + 202))[3];
    unroll<kSums>([&](auto s) __attribute__((always_inline)) {
      const Words scales = pick_bytes(read<__m128i>(block.span + 192), constant<q6_k_lanes::scale_twice<s>>());
      const Words dots = pack_shorts(biased<2 * s>(x[i], all[i], block), biased<2 * s + 1>(x[i], all[i], block));
      const Floats term = to_floats(add_short_products(dots, scales)) * whole;
      chains_[s] = fused(term, read<Floats>(all[i].scales[s]), chains_[s]);
    });
  }

  MORAINE_INLINE float total() const { return sum_of(chains_); }

 private:
  // Returns two lanes of sums for each group of two vectors. With its bias no sum exceeds 8 * 127 * 32, which fits 16
  // bits; two such sums times 128 kUnit just fit a lane.
  template <int kPair>
  MORAINE_INLINE static Ints biased(const OperandSpan& x, const Arranged& arranged, Q6_K block) {
    return add_short_products(
        pack_shorts(products<quant::Q6_K, 2 * kPair, 1>(block, x), products<quant::Q6_K, 2 * kPair + 1, 1>(block, x)),
        Words(Shorts{} + 1), read<Ints>(arranged.biases[kPair]));
  }

  Floats chains_[kSums] = {};
};

}  // namespace moraine::cpu::MORAINE_ISA
