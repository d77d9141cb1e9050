#pragma once

#include <span>
#include <vector>

#include "experts/expert_layer.h"
#include "io/async/pending_read.h"

namespace moraine {

// How a host cache divides its budget.
struct HostCacheLayout {
  struct Slots {
    uint64_t count = 0;
    uint64_t each = 0;  // bytes, in whole sectors

    uint64_t bytes() const { return count * each; }
  };

  // What a slot sets aside for a matrix: the sectors that it lies in, wherever in a sector it starts.
  static uint64_t matrix_room(uint64_t bytes) { return PendingRead::room(File::kDirectAlignment - 1, bytes); }

  // There is always at least one transit slot and one bounce slot. bytes() exceeds `budget` only if those two do.
  HostCacheLayout(std::span<const ExpertLayer> layers, uint64_t budget);

  uint64_t bytes() const;

  std::vector<Slots> kept;  // by layer: the cache proper
  Slots transit;            // for an expert of any layer that is read, computed and not kept
  Slots bounce;             // likewise, for one that is read and copied out
};

}  // namespace moraine
