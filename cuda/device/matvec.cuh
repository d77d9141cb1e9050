#pragma once

#include "cuda/device/weights.cuh"

// The inner step of the decode mat-vec, which projections and experts share.
//
// A thread block takes a *slab* of kSlabRows rows of weights, and each thread a *span* of their columns: 16 for a
// quantised format and 8 for floats. For a quantised format the thread quantises that span of the activations to int8
// in registers, and multiplies every row by it with dp4a. So no separate kernel quantises the activations, and the
// loads of all rows are in flight together.
//
// A token's sums have the same bits for any number of tokens: products are fused by name, and lanes are added in one
// order.
namespace moraine::cuda {

inline constexpr int kSlabRows = 8;
inline constexpr int kSlabThreads = 256;

MORAINE_HD int span_count(DType type, int cols) {
  return is_quantised(type) ? cols / quant::Group::kWeights : cols / 8;
}

// Sixteen activations, each scale * code.
struct QuantisedSpan {
  int codes[4];  // a signed byte each
  int code_sum;
  float scale;
};

__device__ __forceinline__ Sixteen read_span(const float* row, int span) {
  Sixteen x;
  read_eight<quant::F32>(x.values, row, 16 * span);
  read_eight<quant::F32>(x.values + 8, row, 16 * span + 8);
  return x;
}

__device__ __forceinline__ QuantisedSpan quantise_span(const float (&x)[16]) {
  float largest = 1e-30F;
#pragma unroll
  for (const float value : x) largest = fmaxf(largest, fabsf(value));
  const float inverse = __fdividef(127, largest);
  // Adding 1.5 * 2^23 rounds to an integer and leaves it, in two's complement, in the float's lowest byte.
  const auto code = [&](int i) { return __float_as_uint(fmaf(x[i], inverse, 0x1.8p23F)); };

  QuantisedSpan span{{}, 0, largest * (1.0F / 127)};
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    span.codes[w] = static_cast<int>(__byte_perm(__byte_perm(code(4 * w), code(4 * w + 1), 0x40),
                                                 __byte_perm(code(4 * w + 2), code(4 * w + 3), 0x40), 0x5410));
    span.code_sum = __dp4a(span.codes[w], 0x01010101, span.code_sum);
  }
  return span;
}

__device__ __forceinline__ float dot(const AnyGroup& group, const QuantisedSpan& x) {
  int sum = -group.zero * x.code_sum;
#pragma unroll
  for (int w = 0; w < 4; ++w) sum = __dp4a(static_cast<int>(group.words[w]), x.codes[w], sum);
  return fmaf(group.scale, static_cast<float>(sum), group.offset * static_cast<float>(x.code_sum));
}

// Other formats take so many loads that only half of a slab's rows can be in flight, without spilling registers.
template <class Format, class... Wide>
inline constexpr bool kIsAmong = (std::is_same_v<Format, Wide> || ...);
template <class Format>
inline constexpr bool kHasWideLoads = kIsAmong<Format, quant::Q4_K, quant::Q5_K, quant::Q8_0, quant::Q4_0, quant::MXFP4,
                                               quant::NVFP4, quant::IQ4_NL, quant::IQ4_XS>;

// A mat-vec passes what it has loaded of token t, from column `col`, through prepare(values, count, t, col).
struct AsLoaded {
  __device__ __forceinline__ void operator()(float* /*values*/, int /*count*/, int /*t*/, int /*col*/) const {}
};

// One thread's share of a slab's products with kTokens rows of activations.
template <int kTokens>
struct SlabSums {
  static constexpr int kCount = kTokens * kSlabRows;
  using Totals = float[kSlabThreads / kWarp][kCount];

  float sums[kCount] = {};  // [token][row]

  // Adds `factor` times one span of the slab that starts at row `first`. Rows past the end of the matrix or of `x`
  // repeat the last, which keeps branches away from the loads.
  //
  // `stride` is the matrix's row_bytes(). Were it worked out here for each format, the compiler would move every
  // format's row offsets out of the caller's loop, and spill them.
  template <class Prepare = AsLoaded>
  __device__ __forceinline__ void add_span(const Matrix& matrix, int stride, int first, Rows x, int span, float factor,
                                           Prepare prepare = {}) {
    // Offsets within the slab are summed in 32 bits, so that a row takes one register and not a pointer's two.
    const std::byte* slab = matrix.data + int64_t{first} * stride;
    const int last = unhoisted(matrix.rows - 1 - first);
    const auto weights = [&](int r, unsigned offset) { return slab + (min(r, last) * stride + offset); };
    const auto activations = [&](int t) { return x.row(min(t, x.count - 1)); };

    if (is_quantised(matrix.type)) {
      // The weights in flight need all the registers, so the activations come after them, mostly from the L1 cache.
      AnyGroup groups[kSlabRows] = {};
      visit_blocks(matrix.type, [&]<class Format>(Format) {
        constexpr unsigned kGroups = Format::kWeights / quant::Group::kWeights;
        constexpr int kAtOnce = kHasWideLoads<Format> ? kSlabRows : kSlabRows / 2;
#pragma unroll 1
        for (int done = 0; done < kSlabRows; done += kAtOnce) {
#pragma unroll
          for (int r = 0; r < kAtOnce; ++r) {
            groups[r] = groups[kSlabRows - kAtOnce + r];
            groups[kSlabRows - kAtOnce + r] =
                read_any_group<Format>(weights(done + r, span / kGroups * Format::kBytes), span % kGroups);
          }
        }
      });
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        Sixteen loaded = read_span(activations(t), span);
        prepare(loaded.values, 16, t, 16 * span);
        const QuantisedSpan in = quantise_span(loaded.values);
#pragma unroll
        for (int r = 0; r < kSlabRows; ++r) {
          sums[t * kSlabRows + r] = fmaf(factor * in.scale, dot(groups[r], in), sums[t * kSlabRows + r]);
        }
      }
      return;
    }
    visit_floats(matrix.type, [&](auto format) {
      float in[kTokens][8];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        read_eight<quant::F32>(in[t], activations(t), 8 * span);
        prepare(in[t], 8, t, 8 * span);
      }
#pragma unroll
      for (int r = 0; r < kSlabRows; ++r) {
        float row[8];
        read_eight<decltype(format)>(row, weights(r, 8 * span * decltype(format)::kBytes), 0);
#pragma unroll
        for (int i = 0; i < 8 * kTokens; ++i) {
          sums[i / 8 * kSlabRows + r] = fmaf(row[i % 8], factor * in[i / 8][i % 8], sums[i / 8 * kSlabRows + r]);
        }
      }
    });
  }

  // Adds spans `thread`, `thread + threads` and so on.
  template <class Prepare = AsLoaded>
  __device__ __forceinline__ void add_spans(const Matrix& matrix, int first, Rows x, int thread, int threads,
                                            Prepare prepare = {}) {
    const int stride = row_bytes(matrix.type, x.width);
#pragma unroll 1
    for (int span = thread; span < span_count(matrix.type, x.width); span += threads)
      add_span(matrix, stride, first, x, span, 1, prepare);
  }

  // Reduces the sums within each warp, and returns every warp's totals in shared memory. The whole block calls it.
  __device__ __forceinline__ const Totals& share() {
    fold<4, kSlabRows, 4>();
    fold<2, kSlabRows, 2>();
    fold<1, kSlabRows, 1>();
    fold<8, 16, 1>();
    fold<16, kWarp, 1>();
    auto& totals = block_shared<Totals>();
#pragma unroll
    for (int first = 0; first < kCount; first += kWarp) {
      if (lane_id() < kCount) totals[warp_id()][first + lane_id()] = sums[first];
    }
    __syncthreads();
    return totals;
  }

  // Sum number `index` over warps [first, end), always in the same order.
  __device__ __forceinline__ static float total(const Totals& totals, int index, int first, int end) {
    float sum = 0;
    for (int warp = first; warp < end; ++warp) sum += totals[warp][index];
    return sum;
  }

 private:
  // Adds the sums of lanes that are kApart apart. Of every kPeriod sums, the first kLive and those kApart after them
  // are still needed, and each lane keeps one of each such pair. In the end sums[32 n] of lane i is sum number 32 n +
  // i.
  template <int kApart, int kPeriod, int kLive>
  __device__ __forceinline__ void fold() {
    if constexpr (kApart >= kCount) {
      sums[0] += __shfl_xor_sync(kAllLanes, sums[0], kApart);
    } else {
      const bool upper = (lane_id() & kApart) != 0;
#pragma unroll
      for (int pair = 0; pair < kCount / kPeriod * kLive; ++pair) {
        const int i = pair / kLive * kPeriod + pair % kLive;
        const float low = sums[i];
        const float high = sums[i + kApart];
        sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kApart);
      }
    }
  }
};

// Stores one output of a projection, given the product.
__device__ __forceinline__ void store_product(const Projection& projection, int token, int row, float product) {
  if (projection.bias != nullptr) product += projection.bias[row];
  float& out = projection.out[int64_t{token} * projection.weights.rows + row];
  out = fmaf(projection.scale, product, projection.accumulate ? out : 0);
}

}  // namespace moraine::cuda
