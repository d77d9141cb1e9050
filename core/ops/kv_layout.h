#pragma once

#include "core/dtype.h"
#include "core/ops/kv_q8.h"

namespace moraine {

// One layer's slice of a KV block: the keys of each head, then the values of each, which count as further heads.
// In f16 a head is [block_tokens][head_size]. In q8_0 it is such an array of codes and then their scales, so that every
// row of codes starts at a multiple of 16 bytes.
//
// A *latent* layout, as MLA needs, has one head and no values: a key's first `latent_values` are its value too. Only
// there can a key stand for several tokens. A `position` here counts keys.
struct KvLayout {
  int block_tokens = 0;  // the keys in a block: a multiple of 16, unless `ratio` is above 1
  int kv_heads = 0;
  int head_size = 0;  // a multiple of 8 (of 32 in q8_0), at most kMaxHeadSize or kMaxLatentSize
  size_t offset = 0;  // of the slice from the start of its block; a multiple of 16
  DType type = DType::kF16;
  int latent_values = 0;  // a multiple of 8; 0 unless the layout is latent
  int ratio = 1;          // tokens for each key
  int narrow_values = 0;  // the size of a head of values, if that is less than head_size; a multiple as head_size is

  static constexpr int kMaxHeadSize = 512, kMaxLatentSize = 576, kMaxLatentValues = 512;

  MORAINE_HD bool latent() const { return latent_values > 0; }
  MORAINE_HD int value_size() const { return latent() ? latent_values : narrow_values > 0 ? narrow_values : head_size; }
  // Of a head of keys or, from `kv_heads` on, of values.
  MORAINE_HD int size_of(int head) const { return head < kv_heads ? head_size : value_size(); }
  // How many keys the token at `position` sees: all that exist once it has been stored. Here `position` counts tokens.
  MORAINE_HD int keys_at(int position) const { return (position + 1) / ratio; }
  MORAINE_HD bool quantized() const { return type == DType::kQ8_0; }
  MORAINE_HD size_t slice_bytes() const {
    const size_t values = values_before((latent() ? 1 : 2) * kv_heads);
    return quantized() ? quantized_bytes(values) : sizeof(uint16_t) * values;
  }

  // The address of one head of one token: halves() in f16, codes() and scales() in q8_0. `block` is the block that
  // holds `position`.
  MORAINE_HD uint16_t* halves(std::byte* block, int head, int position) const {
    return reinterpret_cast<uint16_t*>(block + offset) + values_before(head) + first_value(head, position);
  }
  MORAINE_HD uint8_t* codes(std::byte* block, int head, int position) const {
    return reinterpret_cast<uint8_t*>(block + offset) + quantized_bytes(values_before(head)) +
           first_value(head, position);
  }
  MORAINE_HD uint16_t* scales(std::byte* block, int head, int position) const {
    return reinterpret_cast<uint16_t*>(codes(block, head, 0) + block_tokens * size_of(head)) +
           first_value(head, position) / kv_q8::kGroup;
  }

  // Convert one head of one token from and to size_of(head) floats, in either type.
  void write(std::byte* block, int head, int position, const float* values) const;
  void read(std::byte* block, int head, int position, float* values) const;

 private:
  MORAINE_HD size_t values_before(int head) const {
    const int of_values = head > kv_heads ? head - kv_heads : 0;
    return static_cast<size_t>(block_tokens) * ((head - of_values) * head_size + of_values * value_size());
  }
  MORAINE_HD size_t first_value(int head, int position) const {
    return static_cast<size_t>(position % block_tokens) * size_of(head);
  }
  MORAINE_HD static size_t quantized_bytes(size_t values) { return values + values / kv_q8::kGroup * sizeof(uint16_t); }
};

// Paged attention's block table. It holds addresses, so a block may lie in any memory that the device can read.
struct BlockTable {
  std::byte* const* blocks = nullptr;  // [slots][stride]
  int stride = 0;

  MORAINE_HD std::byte* block(int slot, int index) const { return blocks[static_cast<size_t>(slot) * stride + index]; }

  void each_buffer(auto&& visit) { visit(blocks, stride); }
};

// The keys [begin, end) of each sequence, for attention that is done in several parts. Both bounds are multiples of the
// keys in a block, or else of 16. `end` may also be where the sequence ends.
struct KvRun {
  BlockTable table;
  int begin = 0;
  int end = 0;
  // Whether the op before this one ended where this begins, and whether the next one goes on from its end, with the
  // same queries. If so, a back end may keep part of the result to itself until the last, as the CPU does to keep its
  // bits.
  bool resumes = false;
  bool goes_on = false;
};

}  // namespace moraine
