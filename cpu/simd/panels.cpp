// The prefill GEMM for quantised weights without AMX. Weights are unpacked into panels (see panel.h), so the inner loop
// knows only a panel's Layout and not the format, and never sums across lanes.

#include "cpu/simd/entry.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/prefetch.h"

namespace moraine::cpu::MORAINE_ISA {
namespace {

// As many tokens as there are registers for their integer products. The chains are in memory.
constexpr int kTileTokens = kLanes == 8 ? 4 : 6;

// A row that is longer than a panel needs every token's chains kept from one panel to the next. There is room for so
// many tiles' chains, and more tokens than that unpack the weights again.
constexpr int kKeptTiles = 96 / kTileTokens;

// One tile's chains. See sum_order.h.
struct Chains {
  static constexpr int kStep = kTileTokens * kVectors;

  Floats sums[kMostChains * kStep];

  MORAINE_INLINE Floats* of(int chain, int token = 0) { return sums + chain * kStep + token * kVectors; }
};

// What the inner loop needs to know of a format.
template <int kBits_, int kParts_, bool kHasOffset_>
struct Layout {
  static constexpr int kBits = kBits_, kParts = kParts_;
  static constexpr bool kHasOffset = kHasOffset_, kBiased = !kHasOffset && !DotSum<kBits>::kCentres;
};

template <class L, int kTokens>
MORAINE_INLINE void multiply_run(const PanelSpan& panel, const OperandSpan* const (&x)[kTokens], int span, int run,
                                 const uint8_t (&chain_of)[2], Chains& chains) {
  constexpr int kSteps = OperandSpan::kRun / L::kParts / 4;
#pragma GCC unroll 2
  for (int part = 0; part < L::kParts; ++part) {
    const int group = L::kParts * run + part;
    DotSum<L::kBits> dots[kTokens][kVectors];
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      for (auto& dot : dots[t]) dot = DotSum<L::kBits>(Ints{} + (L::kBiased ? x[t][span].biases[part][run] : 0));
    }
#ifdef MORAINE_NEON
    // SDOT broadcasts a lane itself, so one load of a token's codes serves four steps.
    unroll<kSteps * kTokens>([&](auto i) __attribute__((always_inline)) {
      constexpr int kStep = i / kTokens, kToken = i % kTokens;
      const auto sixteen = read<Words>(x[kToken][span].codes + 4 * kSteps * group + kStep / 4 * 16);
      for (int v = 0; v < kVectors; ++v) {
        dots[kToken][v].template add_lane<kStep % 4>(panel.codes[kSteps * group + kStep][v], sixteen);
      }
    });
#else
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        const Words four = Words{} + read<uint32_t>(x[t][span].codes + 4 * (kSteps * group + step));
        for (int v = 0; v < kVectors; ++v) dots[t][v].add(panel.codes[kSteps * group + step][v], four, step);
      }
    }
#endif
    Floats* chain = chains.of(chain_of[part]);
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      for (int v = 0; v < kVectors; ++v) {
        add_term<L::kParts, L::kHasOffset>(chain[t * kVectors + v], dots[t][v].total(), panel, v, x[t][span], part,
                                           run);
      }
    }
  }
}

template <class L, int kTokens>
[[gnu::noinline]] void multiply_tile(Pass& pass, const std::byte* const* operands, Chains& __restrict chains) {
  const OperandSpan* x[kTokens];
  for (int t = 0; t < kTokens; ++t) x[t] = reinterpret_cast<const OperandSpan*>(operands[t]) + pass.first_span;
  const SumOrder& order = *pass.order;
  for (int chain = 0; pass.first_span == 0 && chain < order.chains; ++chain) {
    unroll<kTokens * kVectors>([&](auto i) { chains.of(chain)[i] = Floats{}; });
  }
  Trickle trickle = pass.trickle;
  for (int span = 0; span * OperandSpan::kRuns < pass.runs; ++span) {
    const int runs = smaller(OperandSpan::kRuns, pass.runs - span * OperandSpan::kRuns);
#pragma GCC unroll 1
    for (int run = 0; run < runs; ++run) {
      trickle.step();
      multiply_run<L, kTokens>(pass.panel[span], x, span, run, order.chain_of[span % 2][run], chains);
    }
  }
  pass.trickle = trickle;
}

MORAINE_INLINE void write_totals(Chains& chains, int count, int tokens, float* out, int stride) {
  for (int t = 0; t < tokens; ++t) {
    for (int v = 0; v < kVectors; ++v) {
      const Floats* first = chains.of(0, t) + v;
      write(out + t * stride + v * kLanes, count == kMostChains ? butterfly_sum<kMostChains>(first, Chains::kStep)
                                                                : butterfly_sum<kMostChains / 2>(first, Chains::kStep));
    }
  }
}

using Tile = void (*)(Pass& pass, const std::byte* const* operands, Chains& __restrict chains);

// The kernels for one layout, for 1 to kTileTokens tokens.
struct LayoutKernels {
  int bits;
  int parts;
  bool has_offset;
  Tile tiles[kTileTokens];
};

template <int kBits, int kRunParts, bool kHasOffset>
constexpr LayoutKernels kKernelsFor = []<int... kFewer>(std::integer_sequence<int, kFewer...>) {
  return LayoutKernels{
      kBits, kRunParts, kHasOffset, {multiply_tile<Layout<kBits, kRunParts, kHasOffset>, kFewer + 1>...}};
}(std::make_integer_sequence<int, kTileTokens>{});

// A format takes the first layout that serves it. VNNI's speed does not depend on the codes' width, so AVX-512 needs
// few. SDOT's depends only on whether they must be centred.
constexpr LayoutKernels kLayouts[] = {
#ifdef MORAINE_512
    kKernelsFor<8, 1, false>,
    kKernelsFor<8, 1, true>,
    kKernelsFor<8, 2, false>,
    kKernelsFor<8, 2, true>,
#elif defined(MORAINE_NEON)
    kKernelsFor<7, 1, false>, kKernelsFor<8, 1, false>, kKernelsFor<7, 1, true>,
    kKernelsFor<7, 2, false>, kKernelsFor<7, 2, true>,
#else
    kKernelsFor<4, 1, false>, kKernelsFor<5, 1, false>, kKernelsFor<7, 1, false>, kKernelsFor<8, 1, false>,
    kKernelsFor<4, 1, true>,  kKernelsFor<5, 1, true>,  kKernelsFor<5, 2, false>, kKernelsFor<6, 2, false>,
    kKernelsFor<7, 2, false>, kKernelsFor<5, 2, true>,
#endif
};

MORAINE_INLINE const LayoutKernels& kernels_for(const BlockFormat& format) {
  for (const LayoutKernels& layout : kLayouts) {
    if (format.bits <= layout.bits && format.parts == layout.parts && (format.zero == 0) == layout.has_offset)
      return layout;
  }
  __builtin_trap();  // The tests run every format.
}

// Multiplies `tokens` of the product's tokens, from `first` on, by all its rows.
[[gnu::noinline]] void multiply_tokens(const Product& product, int first, int tokens) {
  const Matrix& weights = product.weights;
  const BlockFormat& format = block_format(weights.type);
  const LayoutKernels& kernels = kernels_for(format);
  const SumOrder& order = sum_order(weights.type);
  const int runs = weights.cols / OperandSpan::kRun;
  const size_t row_bytes = static_cast<size_t>(runs) * format.span_bytes / OperandSpan::kRuns;
  const size_t panel_bytes = kPanelRows * row_bytes;
  const Spans spans(weights, row_bytes, format.span_bytes);
  const int tiles = ceil_div(tokens, kTileTokens);
  const int lines = ceil_div(static_cast<int>(panel_bytes / kCacheLine) + 1, runs * tiles);
  PanelSpan panel[kPanelSpans];
  Chains kept[kKeptTiles];
  for (int row = 0; row < weights.rows; row += kPanelRows) {
    const std::byte* rows[kPanelRows];
    for (int i = 0; i < kPanelRows; ++i) rows[i] = weights.data + smaller(row + i, weights.rows - 1) * row_bytes;
    const std::byte* ahead = ahead_of(product, weights.rows * row_bytes, row * row_bytes, panel_bytes);
    Pass pass{panel, &order, 0, 0, {ahead, ahead + panel_bytes, lines}};
    for (int left = runs; left > 0; left -= pass.runs, pass.first_span += kPanelSpans) {
      pass.runs = smaller(kPanelSpans * OperandSpan::kRuns, left);
      fill_panel(format, spans, rows, pass.first_span, ceil_div(pass.runs, OperandSpan::kRuns), panel);
      // Tiles are of nearly equal size, since a small one cannot hide the latency of its sums.
      for (int tile = 0, token = first; tile < tiles; ++tile) {
        const int count = ceil_div(first + tokens - token, tiles - tile);
        Chains& chains = kept[pass.runs == runs ? 0 : tile];
        kernels.tiles[count - 1](pass, product.operands + token, chains);
        if (pass.runs == left) {
          write_totals(chains, order.chains, count, product.out + token * product.stride + row, product.stride);
        }
        token += count;
      }
    }
  }
}

}  // namespace

void multiply_panels(const Product& product) {
  const bool fits_panel = product.weights.cols <= kPanelSpans * kSpanWeights;
  for (int first = 0, left = fits_panel ? 1 : ceil_div(product.tokens, kKeptTiles * kTileTokens); left > 0; --left) {
    const int tokens = ceil_div(product.tokens - first, left);
    multiply_tokens(product, first, tokens);
    first += tokens;
  }
}

}  // namespace moraine::cpu::MORAINE_ISA
