#pragma once

#include "engine/plan/layouts.h"

// The one figure by which plans are compared. It follows from a plan's predictions and from the context, and not from
// the sizes of the machine's memories, so plans for other machines and other settings can be compared by it too.
namespace moraine {

// Speeds that are within this factor are equal.
inline constexpr double kTie = 1 + 1e-12;

// The context that a user will reach.
int likely_context(const ModelOutline& model, const Config& config);

// The depths that stand for it, in order: at even steps through a stated context, and otherwise at even ratios.
std::array<int, 5> likely_depths(const ModelOutline& model, const Config& config);

// Decode's tokens a second, as the mean over those depths. It is of speeds and not of times, since few go on with a
// text once it crawls. In a stated context a text is as likely to end at one depth as at another, so each counts once
// for every text that passes it.
double mean_decode(const PlanInputs& inputs, const Plan& plan);

// The share of the headroom in RAM that the plan leaves free, or to the page cache.
double spared_headroom(const Plan& plan);

// mean_decode(), weighed with the time of a long prompt and with all else that a plan may spend memory on. Only its
// ratios mean anything.
double overall_speed(const PlanInputs& inputs, const Plan& plan);

}  // namespace moraine
