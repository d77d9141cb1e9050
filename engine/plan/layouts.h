#pragma once

#include <vector>

#include "engine/plan/plan.h"

// The ways in which a model can be laid over a machine, for placement.cpp to choose among. All of it is pure.
namespace moraine {

struct PlanInputs {
  const ModelOutline& model;
  const Machine& machine;
  const Config& config;
};

// All of a plan but its sizes.
struct Layout {
  enum class HostExperts { kBest, kUnpinned, kMapped };

  Plan skeleton;                // the order of the GPUs, their partitions, and every memory's capacity
  bool caches_experts = true;   // in VRAM. Where that is RAM too, they may do better in the host's store alone
  bool lends = false;           // the expert cache lends VRAM to the KV cache
  bool streams_experts = true;  // a GPU has staging buffers for experts that cross PCIe
  HostExperts host_experts = HostExperts::kBest;
};

// Each choice of the GPUs that run layers, of their order, and of where their runs meet. The first has the best card
// alone. Throws Fault::kBadInput for a gpu.layers that the model cannot follow.
std::vector<Layout> list_layouts(const PlanInputs& inputs, const BlockFormat& format,
                                 const Plan::Speculation& speculation);

}  // namespace moraine
