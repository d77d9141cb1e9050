#pragma once

#include "engine/plan/plan.h"

// The part of a plan that shares experts among its GPUs.
namespace moraine {

// The bytes of experts that each secondary GPU may hold: experts.vram, or all that its scratch leaves.
std::vector<uint64_t> further_rooms(const Plan& plan, const ModelOutline& model, const Config& config);

// Fills the primary GPU's room and then the secondary GPUs' in turn, until every expert has a place. It sets the slots
// and the budgets' `experts`, and assumes a pinned store for what is left.
void place_gpu_experts(Plan& plan, const ModelOutline& model, uint64_t first_room, std::span<const uint64_t> further);

// ExpertPlacement::piece_bytes: the size of each of the two staging buffers for experts that cross PCIe. `absent` bytes
// of experts are on no GPU, and the primary GPU has `spare` bytes left. `cache_is_sized` says that experts.vram is
// explicit, so that the buffers take their room from KV and not from the expert cache.
uint64_t piece_bytes_for(const ModelOutline& model, uint64_t absent, uint64_t spare, bool cache_is_sized);

// ExpertPlacement::fixed, for at least `bytes` of the experts in VRAM, as evenly over the layers as their slots allow.
// Empty if the GPUs hold too few.
std::vector<int> fix_experts(const ModelOutline& model, const Plan& plan, uint64_t bytes);

}  // namespace moraine
