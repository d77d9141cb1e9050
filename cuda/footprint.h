#pragma once

#include <algorithm>

#include "core/ops/arguments.h"
#include "core/units.h"

// The memory that the CUDA back end takes, so that a plan can be made without opening it. The driver's and the
// libraries' shares are estimates.
namespace moraine::cuda {

// VRAM for the context, the kernels and cuBLAS, which an open back end has already taken.
inline constexpr uint64_t kContextBytes = 640 * kMiB;
// VRAM that the driver takes later: graphs, kernels' local memory, and the rounding of allocations.
inline constexpr uint64_t kLateDriverBytes = 256 * kMiB;
// VRAM that each loaded model keeps of that for its own streams, graphs and cuBLAS handle.
inline constexpr uint64_t kBackendBytes = 64 * kMiB;
// VRAM left free, in place of kLateDriverBytes, on a card with a display, whose desktop takes more with each window.
inline constexpr uint64_t kDisplayBytes = kGiB;
// VRAM for each layer of each further CUDA graph: those of the steps that verify drafts are recorded when first needed.
inline constexpr uint64_t kGraphLayerBytes = 48 * kKiB;
// For each pinned page of 4 KiB, the driver keeps 8 bytes of VRAM on every GPU, and about 32 of RAM.
inline uint64_t page_table_vram(uint64_t pinned) { return ceil_div<uint64_t>(pinned, 512); }
inline uint64_t page_table_ram(uint64_t pinned) { return ceil_div<uint64_t>(pinned, 128); }
// RAM for the driver and cuBLAS, and for each secondary GPU's context.
inline constexpr uint64_t kHostBytes = 768 * kMiB, kFurtherHostBytes = 256 * kMiB;

// Scratch for the experts' intermediate results. A step that needs more takes its experts a few at a time.
inline size_t expert_window_bytes(const OpLimits& limits) { return limits.rows > 2048 ? 192 * kMiB : 96 * kMiB; }

// Scratch for the scores that ops::SelectTopK chooses among. A step that needs more is taken a few rows at a time.
inline constexpr size_t kSelectionPassBytes = 64 * kMiB;

// An upper bound on Backend::workspace_bytes, on any GPU. Ops bound their passes and panels by a fixed size, beyond
// which only a step's inputs in f16 and the products and scores of a few rows grow with the model.
inline size_t workspace_bound(const OpLimits& limits) {
  constexpr size_t kFixedBytes = 34 * kMiB, kPanelRows = 64, kLeastRows = 16;
  const size_t row = sizeof(uint16_t) * limits.input_cols + 16;
  return kFixedBytes + std::max(expert_window_bytes(limits), kSelectionPassBytes) +
         size_t{12} * limits.most_rows() * limits.experts_per_token + size_t{16} * limits.indexer_keys +
         row * (limits.rows + kPanelRows + kLeastRows * 7 * limits.experts_per_token);
}

}  // namespace moraine::cuda
