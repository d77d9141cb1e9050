#pragma once

#include <algorithm>

#include "tiers/block.h"
#include "tiers/format/kv_portion.h"

namespace moraine {

// The sizes of the KV store, and what follows from them. Any tier may have no blocks.
struct KvSizes {
  // The fewest blocks that steps can work in.
  static constexpr int kLeastPrimaryBlocks = 4;

  int vram_blocks = 0;
  int host_blocks = 0;
  int disk_blocks = 0;
  int slots = 0;      // sequences that run at once
  int context = 0;    // tokens in one of them; at most longest_context()
  int rows = 0;       // tokens in a step
  int pass_rows = 0;  // tokens in a prompt's pass; 0 if there are no passes
  // Of `vram_blocks`, those whose memory is the expert cache's until running sequences need them.
  int borrowed_blocks = 0;

  // Steps write to the primary tier, which is VRAM or else the host. Where neither has kLeastPrimaryBlocks, they write
  // to a working pool in the device's memory, which counts as scratch and takes the place of the VRAM tier.
  int working_blocks() const {
    return vram_blocks >= kLeastPrimaryBlocks || (vram_blocks == 0 && host_blocks >= kLeastPrimaryBlocks)
               ? 0
               : 2 * kLeastPrimaryBlocks;
  }
  int device_blocks() const { return vram_blocks + working_blocks(); }
  int own_device_blocks() const { return device_blocks() - borrowed_blocks; }
  Tier primary_tier() const { return device_blocks() > 0 ? kDeviceTier : kHostTier; }
  int primary_blocks() const { return device_blocks() > 0 ? device_blocks() : host_blocks; }
  // The primary blocks that a spilled sequence keeps for the tokens that it is writing.
  int window_blocks(const BlockFormat& format) const {
    return std::max(2, std::min(primary_blocks() / 2, format.blocks_for(rows) + 1));
  }

  // The longest sequence that the tiers hold together. One beyond primary_blocks() spills.
  int64_t longest_context(const BlockFormat& format) const {
    const int64_t all = int64_t{device_blocks()} + host_blocks + disk_blocks;
    return std::max<int64_t>(primary_blocks(), all - window_blocks(format)) * format.tokens();
  }

  // The running sequences' states are addressed as further slots of the device's tier, so that the Mover can copy them
  // to and from snapshots.
  Place state_of(int slot, const BlockFormat& format) const {
    return {kDeviceTier, device_blocks() + slot * format.state_blocks(context)};
  }

  // ring_slices() is how many slices a spilled sequence stages on the device at a time. bounce_blocks() is how many
  // blocks can be on their way between the device and the disk.
  static int ring_slices(const BlockFormat& format) {
    return static_cast<int>(std::clamp<size_t>((size_t{8} << 20) / format.largest_slice(), 2, 128));
  }
  static int bounce_blocks(const BlockFormat& format) {
    return static_cast<int>(std::clamp<size_t>((size_t{32} << 20) / format.bytes(), 2, 32));
  }

  // What the store takes beyond its tiers: tables, the staging ring, the working pool, states, bounce buffers and the
  // index.
  size_t device_scratch(const BlockFormat& format, const KvPortion& portion) const {
    return table_bytes(format, slots + 1) + window_table_bytes(format) + ring_slices(format) * format.largest_slice() +
           working_blocks() * portion.block_bytes() + slots * portion.state_bytes(format, context);
  }
  size_t host_scratch(const BlockFormat& format) const {
    const size_t index_entry = 640 + 8 * format.tokens() + 8 * format.layers();
    return view_host_scratch(format) + bounce_blocks(format) * format.bytes() +
           index_entry * (static_cast<size_t>(device_blocks()) + host_blocks + disk_blocks);
  }
  // The part of host_scratch() that each further GPU with layers takes again.
  size_t view_host_scratch(const BlockFormat& format) const {
    return table_bytes(format, slots + 1) + window_table_bytes(format) +
           2 * ring_slices(format) * format.largest_slice();
  }

  size_t table_bytes(const BlockFormat& format, int table_rows) const {
    return sizeof(std::byte*) * table_rows * format.blocks_for(context);
  }
  size_t window_table_bytes(const BlockFormat& format) const {
    return format.state().has_windows() ? sizeof(std::byte*) * slots * ceil_div(context, +StateFormat::kBlockTokens)
                                        : 0;
  }
};

}  // namespace moraine
