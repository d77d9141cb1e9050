#pragma once

#include "engine/plan/plan.h"

// Placement: the part of make_plan() that searches for the best plan. It sizes each layout (layouts.h) for many
// appetites (sizing.h), and keeps the highest overall speed (overall_speed.h) among the results that decode nearly as
// fast as any.
//
// All of it is pure, and any thread may call it. Remedies, notes and advice call place() to try other settings.
namespace moraine {

inline constexpr int kLongestContext = 1 << 24;
inline constexpr int kShortestChunk = 32;
inline constexpr int kDefaultParallel = 8;
// A plan keeps this share of the fastest decode that its machine could give, whatever else the rest would buy.
inline constexpr double kDecodeKept = 0.96;

// The context that a plan aims for. An automatic one is then cut to what the KV tiers hold.
inline int planned_context(const ModelOutline& model, const Config& config) {
  return config.model.context.value_or(std::min(model.shape.trained_context, kLongestContext));
}

// Both functions throw Fault::kBadInput if the model's heads cannot be stored as kv.type.
DType kv_type_for(const ModelShape& shape, const Config& config);
BlockFormat format_for(const ModelShape& shape, const Config& config);

// A plan with its predictions, and without its notes. Throws Fault::kDoesNotFit with what is needed and what is there.
// `fastest_decode` is another plan's, if this one is to be held to the same least speed as far as it can.
Plan place(const ModelOutline& model, const Machine& machine, const Config& config,
           const Plan::Speculation& speculation = {}, std::optional<double> fastest_decode = std::nullopt);

// Whether place() would succeed, which is far quicker to tell.
bool can_place(const ModelOutline& model, const Machine& machine, const Config& config);

}  // namespace moraine
