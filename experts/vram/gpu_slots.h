#pragma once

#include <span>

#include "core/backend.h"
#include "experts/expert_layer.h"

namespace moraine {

// Shares `budget` bytes of slots among the layers, so that their totals are as even as whole experts allow. `held`, if
// given, counts the slots that each layer has already. Returns how many slots each layer gains.
std::vector<int> share_slots(std::span<const ExpertLayer> layers, uint64_t budget, std::span<const int> held = {});

// The device memory that so many experts of each layer take.
uint64_t slot_bytes(std::span<const ExpertLayer> layers, std::span<const int> counts);

uint64_t largest_expert(std::span<const ExpertLayer> layers);

// `count` slots in the count * layer.expert_bytes() bytes at `memory`.
ExpertSlots lay_out_slots(const ExpertLayer& layer, int count, std::byte* memory);

// One GPU's room for experts: counts[l] slots for layer l. Each layer's follow those of the one before in memory,
// and a slot is in one piece, so that a layer's last slots can be lent.
class GpuSlots {
 public:
  // The most device memory that it takes beyond slot_bytes(), for addresses, biases and scales.
  static uint64_t table_bytes(std::span<const ExpertLayer> layers);

  GpuSlots(std::span<const ExpertLayer> layers, std::span<const int> counts, Backend& backend);

  const ExpertSlots& slots(int layer) const { return slots_[layer]; }
  // A table whose addresses are by slot, for routes that name slots instead of experts. Its biases and scales are by
  // expert.
  const ExpertTable& table(int layer) const { return tables_[layer]; }

  // For a layer whose experts are all here: makes the addresses of its table() those of the experts.
  void address_by_expert(int layer, std::span<const int> occupants);
  // Reads expert occupants[l][s] from the model's files into slot s of layer l.
  void load(const std::vector<std::span<const int>>& occupants);

 private:
  std::span<const ExpertLayer> layers_;
  Backend* backend_;
  Buffer memory_;
  std::vector<ExpertSlots> slots_;
  std::vector<ExpertTable> tables_;
};

}  // namespace moraine
