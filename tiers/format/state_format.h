#pragma once

#include <algorithm>

#include "tiers/format/kv_shape.h"

namespace moraine {

// The layout of one sequence's state: its recurrent floats, and then a ring of blocks, each with a slice for every
// sliding-window layer. A short sequence thus uses only the start of it.
class StateFormat {
 public:
  static constexpr int kBlockTokens = 32;
  // The ring holds a window and this many tokens more, so prefill passes through it so many tokens at a time.
  static constexpr int kStride = 128;

  StateFormat(const StateShape& shape, DType type)
      : window_(shape.window), float_bytes_(round_up(shape.floats * sizeof(float), kAlignment)) {
    for (const KvShape& window : shape.windows) {
      layouts_.push_back(window.layout(kBlockTokens, block_bytes_, type));
      block_bytes_ += round_up(layouts_.back().slice_bytes(), kAlignment);
    }
  }

  bool has_windows() const { return !layouts_.empty(); }
  int window() const { return window_; }
  const KvLayout& layout(int window) const { return layouts_[window]; }
  size_t float_bytes() const { return float_bytes_; }
  // Where a window's slice starts in a block of the ring. One past the last window gives the block's size.
  size_t slice_offset(size_t window) const { return window < layouts_.size() ? layouts_[window].offset : block_bytes_; }
  // The ring's blocks that are in use after so many tokens.
  int blocks_for(int tokens) const { return std::min(ceil_div(tokens, +kBlockTokens), ring_blocks()); }
  int ring_blocks() const { return ceil_div(window_ - 1 + kStride, +kBlockTokens); }

  // The bytes that are in use after so many tokens.
  size_t bytes(int tokens) const { return float_bytes_ + blocks_for(tokens) * block_bytes_; }

 private:
  static constexpr size_t kAlignment = 256;

  int window_;
  size_t float_bytes_;
  size_t block_bytes_ = 0;
  std::vector<KvLayout> layouts_;
};

}  // namespace moraine
