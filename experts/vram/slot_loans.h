#pragma once

#include <span>
#include <vector>

#include "experts/expert_layer.h"

// The terms on which the expert cache lends VRAM to the KV cache. A *loan* is one KV block's worth of memory, from the
// end of one layer's slots. Loans are made in a fixed order and given back in reverse, so their addresses never change.
namespace moraine {

struct SlotLoan {
  static constexpr uint64_t kAlignment = 256;

  int layer = 0;
  int number = 0;  // among the layer's loans, from 1
  int slots = 0;   // that the layer is without, once this loan has been made
};

// How many blocks the layers can lend, if each may be left with kept[l] of its slots[l]. `kept` may be empty.
int64_t count_loans(std::span<const ExpertLayer> layers, std::span<const int> slots, std::span<const int> kept,
                    uint64_t block_bytes);

// The first `count` of those loans. They thin the layers out evenly, so that each keeps its hottest experts.
std::vector<SlotLoan> order_loans(std::span<const ExpertLayer> layers, std::span<const int> slots,
                                  std::span<const int> kept, uint64_t block_bytes, int count);

}  // namespace moraine
