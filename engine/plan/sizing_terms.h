#pragma once

#include <optional>

#include "core/units.h"
#include "engine/plan/sizing.h"

// What the parts of size_plan() share: vram_sizes.cpp, host_sizes.cpp, and sizing.cpp, which calls them in turn.
namespace moraine::sizing {

inline constexpr int64_t kMostBlocks = 1 << 28;  // in a tier, so that their sum is an int

inline uint64_t minus(uint64_t from, uint64_t taken) { return from - std::min(from, taken); }

struct Terms {
  const ModelOutline& model;
  const Machine& machine;
  const Config& config;
  const Layout& layout;
  const Appetite& appetite;
  int least_context = 0;  // that the KV tiers must hold together
  // The explicit sizes. That of the experts in VRAM is each GPU's own, and stays in `config`.
  std::optional<uint64_t> vram_kv, host_kv, disk_kv, host_experts;

  bool sizes_vram_experts() const { return config.experts.vram.kind != Size::Kind::kAuto; }
};

int blocks_in(const Plan& plan, uint64_t bytes);
// The most blocks that an automatic tier in memory has a use for.
int64_t wanted_blocks(const Terms& terms, const Plan& plan);
// The host memory that the store's index takes for a block of any tier.
uint64_t index_bytes(const Plan& plan);
// How many more blocks the least context needs, in any tier.
int64_t missing_blocks(const Terms& terms, const Plan& plan);
// Throws unless the budget is within its capacity. `place` is none for the host's.
void require_room(const Terms& terms, const Plan& plan, const Plan::Budget& budget, std::optional<int> place);

// Places the dense weights and the experts on the GPUs, and sizes a VRAM tier of at least `least_blocks`.
void fill_gpus(const Terms& terms, Plan& plan, int64_t least_blocks);
// Lets the VRAM tier grow into as many of the expert cache's slots as it has a use for and may take.
void allow_loans(const Terms& terms, Plan& plan);

// Chooses how the host holds the experts, and sizes the automatic KV tiers in RAM and on disk.
void fill_host(const Terms& terms, Plan& plan);

}  // namespace moraine::sizing
