#pragma once

#include <optional>

#include "experts/host/host_store.h"
#include "experts/misses/miss_model.h"

namespace moraine {

// What a plan says of the routed experts.
struct ExpertPlacement {
  // By GPU in use, then by layer: how many experts it has room for. Empty without a GPU.
  std::vector<std::vector<int>> slots;
  std::optional<HostMode> host;  // none when the GPUs always hold them all
  HostCacheBudget host_cache;    // for HostMode::kCached
  // The size of each of the primary GPU's two staging buffers, for experts that cross PCIe. 0 leaves all misses to the
  // CPU.
  uint64_t piece_bytes = 0;
  ExpertPaces paces;
  // By layer, or empty: how many experts stay in VRAM for good, so that the host's copy can leave them out.
  std::vector<int> fixed;
  // How many KV blocks, of so many bytes, the first GPU's slots may be lent as. See slot_loans.h. It needs a `host`.
  int loans = 0;
  uint64_t loan_bytes = 0;

  // How many experts of each layer the GPUs have room for together.
  std::vector<int> held(size_t layers) const {
    std::vector<int> counts(layers);
    for (const std::vector<int>& gpu : slots) {
      for (size_t l = 0; l < layers; ++l) counts[l] += gpu[l];
    }
    return counts;
  }

  // Whether the primary GPU leaves experts to the CPU or to other GPUs.
  bool is_hybrid() const { return slots.size() > 1 || (host && !slots.empty()); }
};

}  // namespace moraine
