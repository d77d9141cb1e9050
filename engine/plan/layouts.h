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

// Indices in ModelShape::boundaries, from the model's end back to its start: the GPU at place i has the layers from
// cuts[i + 1] to cuts[i].
using Cuts = std::vector<int>;

// All of a plan but its sizes.
struct Layout {
  Plan skeleton;  // the order of the GPUs, their partitions, and every memory's capacity
  Cuts cuts;
  bool caches_experts = true;  // in VRAM. Where that is RAM too, they may do better in the host's store alone
};

// Each choice of the GPUs that run layers, of their order, and of where their runs meet. The first has the best card
// alone. Throws Fault::kBadInput for a gpu.layers that the model cannot follow.
std::vector<Layout> list_layouts(const PlanInputs& inputs, const BlockFormat& format,
                                 const Plan::Speculation& speculation);

// The same cards in the same order, with another split.
Layout with_cuts(const PlanInputs& inputs, const Layout& layout, const Cuts& cuts);

// The splits in which one GPU's run is `steps` boundaries longer, and another's that much shorter.
std::vector<Cuts> list_recuts(const Cuts& cuts, int steps);

}  // namespace moraine
