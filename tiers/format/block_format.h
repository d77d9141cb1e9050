#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "tiers/format/state_format.h"

namespace moraine {

// A KV block is a fixed run of tokens for all layers. Each layer's slice is contiguous, and aligned for direct I/O.
// Here a layer is one KvShape: a model's layer may have none, or two.
class BlockFormat {
 public:
  static constexpr int kDefaultTokens = 32;
  static constexpr size_t kSliceAlignment = 4096;

  // A block is lengthened, if need be, to hold a whole number of each layer's keys. Without `reads`, a step reads each
  // layer once, whole and in order.
  explicit BlockFormat(std::span<const KvShape> layers, DType type = DType::kF16, int tokens = kDefaultTokens,
                       const StateShape& state = {}, std::span<const KvRead> reads = {})
      : tokens_(tokens), state_(state, type), reads_(reads.begin(), reads.end()) {
    for (const KvShape& shape : layers) tokens_ = std::lcm(tokens_, shape.ratio * shape.key_block);
    for (const KvShape& shape : layers) {
      if (reads.empty()) reads_.push_back({static_cast<int>(layouts_.size())});
      layouts_.push_back(shape.layout(tokens_, bytes_, type));
      bytes_ += round_up(layouts_.back().slice_bytes(), kSliceAlignment);
      largest_slice_ = std::max(largest_slice_, bytes_ - layouts_.back().offset);
    }
  }

  int tokens() const { return tokens_; }
  size_t bytes() const { return bytes_; }
  int layers() const { return static_cast<int>(layouts_.size()); }
  // With its padding.
  size_t slice_bytes(int layer) const { return round_up(layouts_[layer].slice_bytes(), kSliceAlignment); }
  // Where a slice starts. One past the last layer gives bytes().
  size_t slice_offset(int layer) const { return layer < layers() ? layouts_[layer].offset : bytes_; }
  size_t largest_slice() const { return largest_slice_; }
  const KvLayout& layout(int layer) const { return layouts_[layer]; }
  int blocks_for(int tokens) const { return ceil_div(tokens, tokens_); }

  // In a step's order.
  std::span<const KvRead> reads() const { return reads_; }
  // The format as one GPU's layers use it, which make only the reads [first, end).
  BlockFormat with_reads(int first, int end) const {
    BlockFormat part = *this;
    part.reads_.assign(reads_.begin() + first, reads_.begin() + end);
    return part;
  }
  // The bytes that a step reads for each block of a sequence of `length` tokens: of all its keys, and of those that
  // one token needs. They are more than bytes() where layers share a cache.
  size_t bytes_streamed() const { return bytes_needed(1); }
  size_t bytes_needed(int64_t length) const {
    size_t total = 0;
    for (const KvRead& read : reads_) {
      const int64_t keys = length / layouts_[read.cache].ratio;
      const bool is_sparse = read.most_keys > 0 && keys > read.most_keys;
      total += is_sparse ? slice_bytes(read.cache) * read.most_keys / keys : slice_bytes(read.cache);
    }
    return total;
  }

  // Of the reads that the CPU can take a part of: the bytes of a block, and the multiply-adds for one query token.
  size_t shareable_bytes() const {
    size_t total = 0;
    for (const KvRead& read : reads_) total += read.shareable_products > 0 ? slice_bytes(read.cache) : 0;
    return total;
  }
  double shareable_products() const {
    double total = 0;
    for (const KvRead& read : reads_) total += read.shareable_products * layouts_[read.cache].block_tokens;
    return total;
  }

  const StateFormat& state() const { return state_; }
  // The blocks that the recurrent and windowed state of a sequence of so many tokens fills.
  int state_blocks(int tokens) const { return static_cast<int>(ceil_div(state_.bytes(tokens), bytes_)); }

 private:
  int tokens_;
  StateFormat state_;
  std::vector<KvRead> reads_;
  size_t bytes_ = 0;
  size_t largest_slice_ = 0;
  std::vector<KvLayout> layouts_;
};

}  // namespace moraine
