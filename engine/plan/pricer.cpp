#include "engine/plan/pricer.h"

#include "engine/plan/placement.h"

namespace moraine {

Pricer::Pricer(const PlanInputs& inputs, Layout layout, const Appetite& first)
    : inputs_(inputs), layout_(std::move(layout)), first_(first), lean_(size_plan(inputs, layout_, first)) {
  known_[layout_.cuts][first] = outcome_of(lean_);
}

Plan Pricer::size(const Cuts& cuts, const Appetite& appetite) {
  if (cuts != layout_.cuts) layout_ = with_cuts(inputs_, layout_, cuts);
  return size_plan(inputs_, layout_, appetite);
}

const Pricer::Outcome& Pricer::price(const Cuts& cuts, const Appetite& appetite) {
  const auto [known, is_new] = known_[cuts].try_emplace(appetite);
  try {
    if (is_new) known->second = outcome_of(size(cuts, appetite));
  } catch (const Error& error) {
    if (error.fault() != Fault::kDoesNotFit) throw;
  }
  return known->second;
}

Pricer::Outcome Pricer::outcome_of(const Plan& plan) const {
  return {merit_of(inputs_, plan), plan.kv,
          plan.holds_everything() && plan.kv.context == planned_context(inputs_.model, inputs_.config),
          plan.host_mode().has_value(), plan.experts_on_disk > 0};
}

}  // namespace moraine
