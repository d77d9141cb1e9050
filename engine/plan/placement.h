#pragma once

#include "engine/plan/plan.h"

namespace moraine {

inline constexpr int kLongestContext = 1 << 24;

// Throws Fault::kBadInput if kv.type does not suit the model.
// Both throw Fault::kBadInput if the model's heads cannot be stored as kv.type.
DType kv_type_for(const ModelShape& shape, const Config& config);
BlockFormat format_for(const ModelShape& shape, const Config& config);

// A plan's sizes, without its predictions and notes. It reserves dense weights, worst-case scratch and explicit sizes,
// then automatic KV, and gives what is left to experts. Throws Fault::kDoesNotFit with what is needed and what is
// there.
Plan place(const ModelOutline& model, const Machine& machine, const Config& config);

}  // namespace moraine
