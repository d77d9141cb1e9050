#pragma once

#include "tiers/block_lost.h"
#include "tiers/disk/disk_queue.h"
#include "tiers/kv_memory.h"

namespace moraine {

// Reads the slices of a spilled sequence's disk blocks in the order that a step needs them, layer by layer, as far
// ahead as its pinned ring allows: the next layer's are on their way while this one's experts run. Only the step thread
// calls it.
class SliceStream {
 public:
  struct Source {
    int index;  // in the sequence
    int disk_slot;
  };

  SliceStream(Backend& backend, const BlockFormat& format, DiskQueue& disk);
  ~SliceStream() { stop(); }

  // `reads` are the step's, in order, and stay until stop().
  void start(std::vector<Source> sources, std::span<const KvRead> reads);
  // Waits for the next slice, or throws BlockLost. The slice stays valid until recycle(); at most half of the ring may
  // be held so.
  const std::byte* next();
  // Frees the slices that next() has returned, and starts further reads into their buffers.
  void recycle();
  // Waits for the reads that are under way, and starts no more.
  void stop();

 private:
  enum class State { kReading, kReady, kFailed };

  std::byte* buffer(size_t count) const { return ring_.data() + count % states_.size() * format_.largest_slice(); }

  const BlockFormat& format_;
  DiskQueue& disk_;
  std::vector<State> states_;  // by place in the ring
  PinnedPages ring_;
  std::vector<Source> sources_;
  std::span<const KvRead> reads_;
  size_t started_ = 0;  // `started_` and `taken_` count slices since start()
  size_t taken_ = 0;
};

}  // namespace moraine
