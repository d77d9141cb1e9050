#pragma once

#include "core/quant/formats.h"
#include "cuda/device/kernel.cuh"

// Reading and dequantising weights of any format in device code.
namespace moraine::cuda {

// with_format() for device code: for the float formats and for the block formats. The format is chosen inside kernels,
// so one launch can mix formats.
#define MORAINE_ROW(Format, ...) \
  case DType::k##Format:         \
    return visitor(quant::Format{});

template <class Visitor>
__device__ __forceinline__ void visit_floats(DType type, Visitor visitor) {
  switch (type) {
    MORAINE_FLOAT_FORMATS(MORAINE_ROW)
    default:
      __builtin_unreachable();
  }
}

template <class Visitor>
__device__ __forceinline__ void visit_blocks(DType type, Visitor visitor) {
  switch (type) {
    MORAINE_BLOCK_FORMATS(MORAINE_ROW)
    default:
      __builtin_unreachable();
  }
}

#undef MORAINE_ROW

template <class Format>
__device__ __forceinline__ int row_bytes(int cols) {
  return cols / Format::kWeights * Format::kBytes;
}

__device__ __forceinline__ int row_bytes(DType type, int cols) {
  int bytes = 0;
  const auto measure = [&](auto format) { bytes = row_bytes<decltype(format)>(cols); };
  is_quantised(type) ? visit_blocks(type, measure) : visit_floats(type, measure);
  return bytes;
}

// The 16 bytes at any address, cut from the three aligned pairs of words around them. Each pair that is read holds at
// least one of them.
__device__ __forceinline__ uint4 sixteen_bytes(const std::byte* at) {
  const auto skew = static_cast<unsigned>(reinterpret_cast<uintptr_t>(at) & 7U);
  const auto* pairs = reinterpret_cast<const uint2*>(at - skew);
  const uint2 first = pairs[0];
  const uint2 second = pairs[1];
  const uint2 third = pairs[skew == 0 ? 1 : 2];
  const bool is_late = skew >= 4;
  const uint32_t words[5] = {is_late ? first.y : first.x, is_late ? second.x : first.y, is_late ? second.y : second.x,
                             is_late ? third.x : second.y, is_late ? third.y : third.x};
  const auto cut = [&](int w) { return __funnelshift_r(words[w], words[w + 1], 8 * skew); };
  return {cut(0), cut(1), cut(2), cut(3)};
}

// The codes of the lowest four nibbles of a word. A byte permutation is a table of eight: two look the low three bits
// up, and a third picks between them.
__device__ __forceinline__ uint32_t look_up(quant::Levels levels, uint32_t nibbles) {
  const auto among = [&](uint64_t eight) {
    return __byte_perm(static_cast<uint32_t>(eight), static_cast<uint32_t>(eight >> 32), nibbles & 0x7777U);
  };
  return __byte_perm(among(levels.low), among(levels.high), ((nibbles >> 1) & 0x4444U) | 0x3210U);
}

// Decodes group g of a block. Some formats have decoders of their own here, with wider loads, since a load of two bytes
// costs a GPU about as much as one of sixteen. The others use the decoder in core/quant/, against which the tests check
// these.
template <class Format>
__device__ __forceinline__ quant::Group unpack(Format, const std::byte* block, unsigned g) {
  if constexpr (requires { Format::kLevels; }) {
    constexpr quant::Levels kLevels = Format::kLevels;
    const uint4 bytes = sixteen_bytes(Format::nibbles(block, static_cast<int>(g)));
    const auto codes = [&](uint32_t word) {
      const uint32_t own = (word >> (4 * (g % 2))) & 0x0f0f0f0fU;
      return look_up(kLevels, __byte_perm(own | (own >> 4), 0, 0x4420));
    };
    return {
        {codes(bytes.x), codes(bytes.y), codes(bytes.z), codes(bytes.w)}, Format::scale(block, static_cast<int>(g)), 0};
  } else {
    return Format::unpack(block, static_cast<int>(g));
  }
}

// A word's nibbles are looked up in the order in which they lie, and the codes are then sorted into low and high.
__device__ __forceinline__ quant::Group unpack(quant::NVFP4, const std::byte* block, unsigned g) {
  constexpr quant::Levels kLevels = quant::NVFP4::kLevels;
  const auto* words = reinterpret_cast<const uint32_t*>(quant::NVFP4::nibbles(block, static_cast<int>(g)));
  quant::Group group{{}, quant::NVFP4::scale(block, static_cast<int>(g)), 0};
#pragma unroll
  for (int w = 0; w < 2; ++w) {
    const uint32_t first = look_up(kLevels, words[w]);
    const uint32_t second = look_up(kLevels, words[w] >> 16);
    group.words[w] = __byte_perm(first, second, 0x6420);
    group.words[2 + w] = __byte_perm(first, second, 0x7531);
  }
  return group;
}

__device__ __forceinline__ void add_codes(quant::Group& group, uint4 packed, unsigned shift, uint32_t mask, int place) {
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int w = 0; w < 4; ++w) group.words[w] |= ((words[w] >> shift) & (mask * 0x01010101U)) << place;
}

__device__ __forceinline__ quant::Group unpack(quant::Q8_0, const std::byte* block, unsigned g) {
  constexpr uint32_t kSigns = 0x80 * quant::kEachByte;
  const uint4 codes = sixteen_bytes(block + 2 + 16 * g);
  return {{codes.x ^ kSigns, codes.y ^ kSigns, codes.z ^ kSigns, codes.w ^ kSigns}, quant::half_at(block), 0};
}

__device__ __forceinline__ quant::Group unpack(quant::Q4_0, const std::byte* block, unsigned g) {
  quant::Group group{{}, quant::half_at(block), 0};
  add_codes(group, sixteen_bytes(block + quant::Q4_0::kNibblesAt), 4 * g, 15, 0);
  return group;
}

// The header and the low four bits of Q4_K and Q5_K. The nibbles start `skip` times 16 bytes into the block.
__device__ __forceinline__ quant::Group unpack_nibbles(const std::byte* block, unsigned g, unsigned skip) {
  const auto* pieces = reinterpret_cast<const uint4*>(block);
  const uint4 header = pieces[0];
  // The run's scale and minimum side by side, a byte each. The last four runs have theirs in two places.
  const unsigned bytes = g / 2 % 4 * 0x11U + 0x40U;
  const bool is_split = g >= 8;
  const uint32_t both =
      ((__byte_perm(header.y, header.z, bytes) >> (is_split ? 2 : 0)) & (is_split ? 0x3030U : 0x3f3fU)) |
      (__byte_perm(header.w, header.w >> 4, bytes) & (is_split ? 0x0f0fU : 0));
  quant::Group group{{},
                     half_to_float(static_cast<uint16_t>(header.x)) * static_cast<float>(both & 0xffU),
                     -half_to_float(static_cast<uint16_t>(header.x >> 16)) * static_cast<float>((both >> 8) & 0xffU)};
  add_codes(group, pieces[skip + g / 4 * 2 + g % 2], 2 * (g & 2), 15, 0);
  return group;
}

__device__ __forceinline__ quant::Group unpack(quant::Q4_K, const std::byte* block, unsigned g) {
  return unpack_nibbles(block, g, 1);
}

__device__ __forceinline__ quant::Group unpack(quant::Q5_K, const std::byte* block, unsigned g) {
  quant::Group group = unpack_nibbles(block, g, 3);
  add_codes(group, reinterpret_cast<const uint4*>(block)[1 + g % 2], g / 2, 1, 4);
  return group;
}

// Every other block starts in the middle of a word. Sixteen bytes are cut from the five words around them, which lie
// within the block, or in the end of the one before.
__device__ __forceinline__ quant::Group unpack(quant::Q6_K, const std::byte* block, unsigned g) {
  const auto skew = static_cast<unsigned>(reinterpret_cast<uintptr_t>(block) & 2U);
  const auto sixteen = [&](unsigned piece) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(block - skew) + 4 * piece;
    const auto cut = [&](int w) { return __funnelshift_r(words[w], words[w + 1], 8 * skew); };
    return uint4{cut(0), cut(1), cut(2), cut(3)};
  };
  const float scale = half_to_float(*reinterpret_cast<const uint16_t*>(block + 208));
  quant::Group group{{}, scale * static_cast<float>(reinterpret_cast<const int8_t*>(block)[192 + g]), 0};
  add_codes(group, sixteen(g / 8 * 4 + g % 4), g & 4, 15, 0);
  add_codes(group, sixteen(8 + g / 8 * 2 + g % 2), g & 6, 3, 4);
  return group;
}

// The last group has only four bytes. They are read as the end of the 16 that precede the scale.
__device__ __forceinline__ quant::Group unpack(quant::TQ1_0, const std::byte* block, unsigned g) {
  using Format = quant::TQ1_0;
  const auto digits = [&](int w) { return Format::digits_of(static_cast<int>(g), w); };
  const bool is_last = g == 15;
  const uint4 bytes = sixteen_bytes(block + (is_last ? Format::kScaleAt - 16 : digits(0).offset));
  const auto codes = [&](int w, uint32_t word) { return Format::codes_of(is_last ? bytes.w : word, digits(w).power); };
  return {{codes(0, bytes.x), codes(1, bytes.y), codes(2, bytes.z), codes(3, bytes.w)},
          quant::half_at(block + Format::kScaleAt),
          0};
}

__device__ __forceinline__ quant::Group unpack(quant::TQ2_0, const std::byte* block, unsigned g) {
  quant::Group group{{}, quant::half_at(block + quant::TQ2_0::kScaleAt), 0};
  add_codes(group, sixteen_bytes(block + 32 * (g / 8) + 16 * (g % 2)), g & 6, 3, 0);
  return group;
}

// Weights [16 group, 16 group + 16) of a quantised row.
template <class Format>
__device__ __forceinline__ quant::Group read_group(const std::byte* row, unsigned group) {
  constexpr unsigned kGroups = Format::kWeights / quant::Group::kWeights;
  return unpack(Format{}, row + group / kGroups * Format::kBytes, group % kGroups);
}

// Weights [first, first + 8) of a row of floats, in 16-byte loads.
template <class Format>
__device__ __forceinline__ void read_eight(float* out, const void* row, int first) {
  constexpr int kPerLoad = 16 / Format::kBytes;
#pragma unroll
  for (int done = 0; done < 8; done += kPerLoad) {
    const uint4 loaded = static_cast<const uint4*>(row)[static_cast<unsigned>(first + done) / kPerLoad];
    const uint32_t words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < kPerLoad; ++i) {
      const uint32_t bits = words[i * Format::kBytes / 4] >> (i * Format::kBytes % 4 * 8);
      out[done + i] = Format::value(reinterpret_cast<const std::byte*>(&bits));
    }
  }
}

// Eight FP8 weights are only 8 bytes, and a row need be aligned to no more.
template <>
__device__ __forceinline__ void read_eight<quant::F8_E4M3>(float* out, const void* row, int first) {
  const uint64_t bytes = static_cast<const uint64_t*>(row)[static_cast<unsigned>(first) / 8];
#pragma unroll
  for (int i = 0; i < 8; ++i) out[i] = e4m3_to_float(static_cast<uint32_t>(bytes >> (8 * i)));
}

// A group of any format, ready for dp4a: weight = scale * (signed byte - zero) + offset. Only the step that makes one
// is compiled for each format.
struct AnyGroup {
  uint32_t words[4];
  float scale;
  float offset;
  int zero;
};

template <class Format>
__device__ __forceinline__ AnyGroup read_any_group(const std::byte* row, unsigned index) {
  constexpr int kShift = Format::kBits == 8 ? 128 : 0;
  const quant::Group group = read_group<Format>(row, index);
  AnyGroup any{{}, group.scale, group.offset, Format::kZero - kShift};
#pragma unroll
  for (int w = 0; w < 4; ++w) any.words[w] = group.words[w] ^ (kShift * quant::kEachByte);
  return any;
}

struct Sixteen {
  float values[16];

  // Values [8 half, 8 half + 8) as f16.
  __device__ __forceinline__ uint4 halves(int half) const {
    const float* v = values + 8 * half;
    return {pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7])};
  }
};

// Dequantises 16 weights of each of `rows`, from column `first`, a multiple of 16, and calls use(i, weights) for
// rows[i]. Weights past the end of a row are zero. The rows' loads are in flight together.
template <int kRows, class Use>
__device__ __forceinline__ void decode_sixteens(const Matrix& matrix, const int64_t (&rows)[kRows], int first,
                                                Use use) {
  const auto start = [&](auto format, int r) {
    return matrix.data + rows[r] * row_bytes<decltype(format)>(unhoisted(matrix.cols));
  };
  Sixteen out[kRows] = {};
  if (first < matrix.cols && is_quantised(matrix.type)) {
    quant::Group groups[kRows];
    float zero = 0;
    visit_blocks(matrix.type, [&](auto format) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) groups[r] = read_group<decltype(format)>(start(format, r), first / 16);
      zero = 0x1p23F + decltype(format)::kZero;
    });
#pragma unroll
    for (int i = 0; i < 16 * kRows; ++i) {
      // A code placed in the lowest byte of the float 2^23 is converted by a subtraction, which is faster.
      const quant::Group& group = groups[i / 16];
      const float code = __uint_as_float(__byte_perm(group.words[i % 16 / 4], 0x4b000000U, 0x7440U + i % 4));
      out[i / 16].values[i % 16] = group.scale * (code - zero) + group.offset;
    }
  } else if (first < matrix.cols) {
    visit_floats(matrix.type, [&](auto format) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        read_eight<decltype(format)>(out[r].values, start(format, r), first);
        if (first + 8 < matrix.cols) read_eight<decltype(format)>(out[r].values + 8, start(format, r), first + 8);
      }
    });
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) use(r, out[r]);
}

__device__ __forceinline__ Sixteen decode_sixteen(const Matrix& matrix, int64_t row, int first) {
  Sixteen out{};
  decode_sixteens(matrix, {row}, first, [&](int, const Sixteen& decoded) { out = decoded; });
  return out;
}

// Null unless route number `pair` of the step leads to an expert that this device holds.
__device__ __forceinline__ const ExpertAddress* resident(const Routes& routes, const ExpertTable& table, int pair) {
  const int expert = routes.experts[pair];
  return table.holds(expert) ? table.addresses + expert : nullptr;
}

}  // namespace moraine::cuda
