#pragma once

#include <climits>

#include "core/units.h"
#include "engine/plan/layouts.h"

// Gives one layout its sizes. A size is *explicit* if the settings give it, and is then obeyed or refused. It is
// *automatic* if they say "auto". All of it is pure.
//
// VRAM goes first to scratch, to explicit sizes and to the KV that the Appetite asks for, then to the dense weights,
// then to experts, and what is left to more KV. RAM goes to the dense weights that VRAM lacks, to experts, and to KV.
namespace moraine {

inline bool is_automatic(const Size& size) { return size.kind == Size::Kind::kAuto; }

inline bool may_lend(const PlanInputs& in) {
  return is_automatic(in.config.experts.vram) && is_automatic(in.config.kv.vram) && !in.machine.host.is_unified;
}

// What automatic sizes leave of RAM for the rest of the machine.
inline uint64_t headroom(uint64_t ram) { return std::min(ram / 32, 2 * kGiB); }

// On disk, and in pinned RAM.
inline constexpr int kMostAutomaticBlocks = 1 << 20;

// All that the search chooses for a layout. Nothing in it is a share of a memory, so an appetite that fits one machine
// gives a plan at least as fast on a larger one.
struct Appetite {
  // The first way to hold experts in RAM that is tried. See hold_copy().
  enum class HostExperts { kPinned, kUnpinned, kMapped, kCached };
  // The RAM that KV may take for the likely context: what the experts leave with a margin, all of that, theirs too, or
  // even half of the headroom.
  enum class KvRam { kAmple, kSpare, kExperts, kHeadroom };

  int chunk = 0;             // tokens in a prefill step
  int pass = 0;              // tokens in a prompt's pass; 0 for none
  int sequences = 1;         // at once
  uint64_t piece_bytes = 0;  // ExpertPlacement::piece_bytes, if a few experts are not more

  bool streams_experts = true;  // a GPU has staging buffers for experts that cross PCIe
  bool lends = false;           // the expert cache lends VRAM to the KV cache
  bool keeps_lookup = false;    // the embedding table stays in VRAM even if that has another use
  // The most GPUs that cache experts and run no layers. Each needs some RAM, and adds a wait to every layer.
  int secondaries = INT_MAX;
  // The most of each GPU's dense weights that stay there. Where experts are read from disk, VRAM may do more for them:
  // it needs no buffers for reading, and can be lent to KV.
  double dense_share = 1;
  HostExperts host_experts = HostExperts::kPinned;

  // The tokens that automatic KV tiers hold at the weights' expense.
  int kv_before_dense = 0;  // in the primary tier
  int kv_before_cache = 0;  // in VRAM, as far as the dense weights leave room
  int kv_in_memory = 0;     // in VRAM and RAM together, whatever it takes
  KvRam kv_ram = KvRam::kAmple;
  bool kv_follows_chunk = true;  // the Ladder raises `kv_before_dense` to a few chunks
  bool has_vram_kv = true;       // without it, kv.vram is 0

  // The most blocks that automatic tiers have beyond what is needed or claimed above. Their page tables in VRAM and
  // their index in RAM are paid for in full, so that a tier which grows with its own memory takes nothing from another.
  int pinned_blocks = 0;
  int disk_blocks = 0;

  auto operator<=>(const Appetite&) const = default;
};

// A plan without predictions. Throws Fault::kDoesNotFit with what is needed and what is there.
Plan size_plan(const PlanInputs& inputs, const Layout& layout, const Appetite& appetite);

}  // namespace moraine
