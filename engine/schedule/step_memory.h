#pragma once

#include "core/carver.h"
#include "engine/models/model.h"

namespace moraine {

// The Activations of a runner's steps, cut from one piece of device memory. A pass has its own copy of what lives from
// one layer to the next, and shares the rest with the steps that run between its slices.
struct StepMemory {
  StepMemory(Carver& carver, const ModelShape& shape, const OpLimits& limits);

  Activations of_steps;
  Activations of_pass;
};

}  // namespace moraine
