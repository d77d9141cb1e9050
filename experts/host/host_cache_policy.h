#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace moraine {

// Decides which experts of one layer have a slot in the host cache. It moves no bytes, and HostCache locks around it.
//
// LRU would thrash on the cyclic scan over the layers, so each layer has slots of its own. Within a layer, an expert
// that is needed takes the slot of an idle one whose decayed count of uses is lower. A prefill chunk that routes to
// every expert leaves none idle, and so evicts nothing.
class HostCachePolicy {
 public:
  static constexpr int kNoSlot = -1;

  struct Place {
    int expert;
    int slot;
  };

  // The outcome of one layer's routes in one step. It lists every expert that was routed to, once.
  struct Visit {
    std::vector<Place> hits;
    std::vector<Place> misses;  // first those that were given a slot, then those that only pass through
    size_t admitted = 0;        // how many misses were given a slot
  };

  // The last `paged` experts need no slot of the cache. They have numbers from `slots` on, and are always hits.
  HostCachePolicy(int experts, int slots, int paged = 0);

  // `routes` may hold repeats and -1. A slot that is given out counts as empty until filled() says otherwise.
  void visit(std::span<const int32_t> routes, Visit& visit);
  void filled(Place place);

  bool holds(int expert) const { return experts_[expert].slot != kNoSlot; }
  // Returns the expert's slot, which is not evicted until give_back(), or kNoSlot. A loan does not count as a use.
  int lend(int expert);
  void give_back(int slot) { --slots_[slot].loans; }

 private:
  static constexpr int kNoExpert = -1;

  struct Expert {
    int slot = kNoSlot;
    int routes = 0;   // in this visit
    float score = 0;  // its uses, the older counting less
  };
  struct Slot {
    int expert = kNoExpert;
    int loans = 0;
  };

  void score(std::span<const int32_t> routes);
  void admit(Visit& visit);

  std::vector<Expert> experts_;
  std::vector<Slot> slots_;
  std::vector<int> spare_;  // scratch: slots that may be given out
};

}  // namespace moraine
