#pragma once

#include "engine/profile/balance.h"
#include "tiers/block.h"

namespace moraine {

// The bytes of KV that attention read: from beyond the primary tier, and in all.
inline uint64_t spilled_kv_bytes(const ByTraffic& bytes) {
  return bytes[kInPlaceKvBytes] + bytes[kCpuKvBytes] + bytes[kStagedKvBytes] + bytes[kStreamedKvBytes];
}
inline uint64_t kv_bytes(const ByTraffic& bytes) { return bytes[kPrimaryKvBytes] + spilled_kv_bytes(bytes); }

// The detailed record of a period of serving. Its size is bounded however long the period was.
struct Capture {
  struct Step {
    int tokens = 0;
    int64_t begin = 0;
    int64_t end = 0;
    std::vector<Span> spans;
  };
  struct Phase {
    Balance balance;
    uint64_t most_kv_bytes = 0;  // of one step
    std::vector<Shares> layers;
    std::vector<Step> steps;  // the first ones
    size_t spans = 0;         // in `steps`
  };
  struct Occupancy {
    int64_t time = 0;
    ByTier<int> blocks{};
  };

  int64_t begin = 0;
  Phase prefill;
  Phase decode;
  std::vector<std::vector<int16_t>> routes;  // by MoE layer: the experts of the first decoded tokens, in order
  std::vector<Occupancy> occupancy;
};

}  // namespace moraine
