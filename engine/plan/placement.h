#pragma once

#include "engine/plan/plan.h"

// Placement: the part of make_plan() that searches for the best plan. It sizes each layout (layouts.h) for several
// appetites (sizing.h), and prices each result with the speed model (prediction.h).
//
// Decode comes first: a plan must write a short reply nearly as fast as the leanest plan of any layout does. So no
// hand-set size can do much better there. Among such plans, the best is that whose turns of a conversation are the
// quickest, from short ones to a full context.
//
// All of it is pure, and any thread may call it. Remedies, notes and advice call place() to try other settings.
namespace moraine {

inline constexpr int kLongestContext = 1 << 24;
inline constexpr int kShortestChunk = 32;

// The context that a plan aims for. An automatic one is then cut to what the KV tiers hold.
inline int planned_context(const ModelOutline& model, const Config& config) {
  return config.model.context.value_or(std::min(model.shape.trained_context, kLongestContext));
}

// Both functions throw Fault::kBadInput if the model's heads cannot be stored as kv.type.
DType kv_type_for(const ModelShape& shape, const Config& config);
BlockFormat format_for(const ModelShape& shape, const Config& config);

// A plan with its predictions, and without its notes. Throws Fault::kDoesNotFit with what is needed and what is there.
// `least_decode`, if it can be reached, is the speed to keep in place of this search's own margin.
Plan place(const ModelOutline& model, const Machine& machine, const Config& config,
           const Plan::Speculation& speculation = {}, std::optional<double> least_decode = {});

// Whether place() would succeed, which is far quicker to tell.
bool can_place(const ModelOutline& model, const Machine& machine, const Config& config);

}  // namespace moraine
