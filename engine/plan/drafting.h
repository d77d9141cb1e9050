#pragma once

#include "engine/plan/plan.h"

// The part of make_plan() that chooses the drafter, and sizes and prices it.
namespace moraine {

// Given the plan without speculation, returns the best one that the settings allow. An automatic drafter is taken only
// if it fits, and costs little of the context and of the speeds. One that is asked for and does not fit
// throws DoesNotFit.
Plan with_best_drafter(const ModelOutline& model, const Machine& machine, const Config& config, Plan plain);

// Brings plan.speculation.sizes and the budgets' `drafter` in line with the plan's other sizes.
void settle_drafter(const ModelOutline& model, Plan& plan);

// The drafts, and what they are expected to earn. It starts as "up to 7 tokens a round, from the MTP block".
std::string describe_speculation(const Plan& plan);

}  // namespace moraine
