#pragma once

#include "tiers/format/block_format.h"

namespace moraine {

// The bytes of every KV block, and of every sequence's state, that belong to one GPU's layers. The GPU keeps them
// packed together. In host RAM and on disk a block is always whole, so what is stored does not depend on how layers are
// split.
class KvPortion {
 public:
  // A place between two layers, as the counts of what lies before it.
  struct Edge {
    int caches = 0;
    int windows = 0;
    size_t floats = 0;
  };

  KvPortion() = default;
  explicit KvPortion(const BlockFormat& format) : KvPortion(format, {}, {INT32_MAX, INT32_MAX, SIZE_MAX}) {}
  KvPortion(const BlockFormat& format, const Edge& first, const Edge& end)
      : slices_{format.slice_offset(first.caches), format.slice_offset(end.caches)},
        floats_{float_offset(format, first), float_offset(format, end)},
        windows_{format.state().slice_offset(first.windows), format.state().slice_offset(end.windows)} {}

  size_t block_bytes() const { return slices_.size(); }
  size_t state_bytes(const BlockFormat& format, int context) const {
    return floats_.size() + format.state().blocks_for(context) * windows_.size();
  }

  // Ops add a slice's offset in a whole block to the block's address. So these give where the whole would start,
  // counted from the start of this portion's bytes: of a block, of a state's floats, and of the block `index` of its
  // windows.
  ptrdiff_t block_origin() const { return -static_cast<ptrdiff_t>(slices_.first); }
  ptrdiff_t float_origin() const { return -static_cast<ptrdiff_t>(floats_.first); }
  ptrdiff_t window_origin(const BlockFormat& format, int index) const {
    return static_cast<ptrdiff_t>(floats_.size() + index % format.state().ring_blocks() * windows_.size()) -
           static_cast<ptrdiff_t>(windows_.first);
  }

  // Bytes that are adjacent both in a whole block or piece of state, and in this portion of it.
  struct Run {
    size_t in_whole;
    size_t in_portion;
    size_t bytes;
  };
  Run block_run() const { return {slices_.first, 0, slices_.size()}; }
  // This portion's part of one piece of a state, which is moved as a block is. `in_whole` counts from the piece's
  // start.
  std::vector<Run> state_runs(const BlockFormat& format, int context, int piece) const;

 private:
  struct Range {
    size_t first = 0;
    size_t end = 0;

    size_t size() const { return end - first; }
  };

  static size_t float_offset(const BlockFormat& format, const Edge& edge) {
    return sizeof(float) * std::min(edge.floats, format.state().float_bytes() / sizeof(float));
  }

  Range slices_;   // of a block
  Range floats_;   // of a state
  Range windows_;  // of each block of a state's ring
};

}  // namespace moraine
