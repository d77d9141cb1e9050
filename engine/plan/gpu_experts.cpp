#include "engine/plan/gpu_experts.h"

#include <algorithm>

#include "core/units.h"
#include "engine/plan/scratch.h"
#include "experts/vram/gpu_slots.h"

namespace moraine {

std::vector<uint64_t> further_rooms(const Plan& plan, const ModelOutline& model, const Config& config) {
  std::vector<uint64_t> rooms;
  for (size_t i = 1; i < plan.choice.gpus.size(); ++i) {
    const Machine::Gpu& gpu = plan.choice.gpus[i];
    const uint64_t free = gpu.memory - std::min(gpu.memory, further_scratch(model, plan, gpu));
    rooms.push_back(gpu.fault.empty() ? config.experts.vram.resolve(gpu.memory).value_or(free) : 0);
  }
  return rooms;
}

void place_gpu_experts(Plan& plan, const ModelOutline& model, uint64_t first_room, std::span<const uint64_t> further) {
  ExpertPlacement& experts = plan.experts;
  experts.slots = {share_slots(model.layers, first_room)};
  plan.device.value().experts = slot_bytes(model.layers, experts.slots.front());
  for (size_t i = 0; i < further.size(); ++i) {
    std::vector<int> slots = share_slots(model.layers, further[i], experts.held(model.layers.size()));
    plan.further[i].experts = slot_bytes(model.layers, slots);
    if (plan.further[i].experts > 0) experts.slots.push_back(std::move(slots));
  }
  const bool all_held = plan.experts_in_vram() == model.expert_bytes();
  experts.host = all_held ? std::nullopt : std::optional(HostMode::kPinned);
  if (all_held) experts.piece_bytes = 0;
}

std::vector<int> fix_experts(const ModelOutline& model, const Plan& plan, uint64_t bytes) {
  if (plan.experts_in_vram() < bytes) return {};
  const std::vector<int> held = plan.experts.held(model.layers.size());
  std::vector<int> fixed(held.size());
  for (uint64_t total = 0, turn = 0; total < bytes; ++turn) {
    const size_t l = turn % held.size();
    if (fixed[l] == held[l]) continue;
    ++fixed[l];
    total += model.layers[l].expert_bytes();
  }
  return fixed;
}

uint64_t piece_bytes_for(const ModelOutline& model, uint64_t absent, uint64_t spare, bool cache_is_sized) {
  // A piece of this size keeps the fastest PCIe link busy for longer than a layer's attention takes.
  constexpr uint64_t kLargestPiece = kGiB;
  const uint64_t expert = largest_expert(model.layers);
  if (spare < 8 * expert) return 0;
  // A piece needs room for no more than twice the experts that the mean layer lacks, and a few.
  const uint64_t layer = std::min<uint64_t>(model.shape.experts, 4 + 2 * absent / model.layers.size() / expert);
  return expert * std::clamp<uint64_t>(std::min(kLargestPiece, spare / (cache_is_sized ? 8 : 24)) / expert, 1, layer);
}

}  // namespace moraine
