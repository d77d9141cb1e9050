#pragma once

#include <cmath>

#include "engine/plan/layouts.h"

// The figures by which plans are compared. They follow from a plan's predictions and from the context, and not from the
// sizes of the machine's memories, so plans for other machines and other settings can be compared by them too.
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

// Only the ratios of these mean anything.
struct Merit {
  // mean_decode(), weighed with decode at the deepest. A context that is cut short counts against it, as does
  // taking RAM that the rest of the machine needs.
  double decode = 0;
  // That, weighed with the time of a long prompt and with all else that a plan may spend memory on.
  double overall = 0;
};

Merit merit_of(const PlanInputs& inputs, const Plan& plan);

// What a search makes the most of: the overall speed, among the plans that decode fast enough. Any other plan scores
// below all of those, and by its decode alone, so that a search which starts there is led towards them.
struct Goal {
  static Goal fastest_decode() { return {INFINITY}; }

  double least_decode = 0;

  bool admits(const Merit& merit) const { return merit.decode >= least_decode; }
  double score(const Merit& merit) const { return admits(merit) ? merit.overall : 1e-6 * merit.decode; }
};

}  // namespace moraine
