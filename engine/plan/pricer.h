#pragma once

#include <map>

#include "engine/plan/overall_speed.h"
#include "engine/plan/sizing.h"

namespace moraine {

// What each appetite makes of one layout, and of its other splits. It sizes and prices each once, however many climbs
// come by.
class Pricer {
 public:
  struct Outcome {
    Merit merit;  // 0 if it does not fit
    KvSizes kv;
    bool holds_everything = false;
    bool has_host_experts = false;
    bool reads_experts = false;  // from disk

    bool fits() const { return merit.decode > 0; }
  };

  // `first` is the appetite at the lowest rung. Throws Fault::kDoesNotFit if even that is too much.
  Pricer(const PlanInputs& inputs, Layout layout, const Appetite& first);

  const PlanInputs& inputs() const { return inputs_; }
  const Appetite& first() const { return first_; }
  const Plan& lean() const { return lean_; }  // of first()

  Plan size(const Cuts& cuts, const Appetite& appetite);
  const Outcome& price(const Cuts& cuts, const Appetite& appetite);

 private:
  Outcome outcome_of(const Plan& plan) const;

  const PlanInputs& inputs_;
  Layout layout_;  // with the split that was sized last
  Appetite first_;
  Plan lean_;
  std::map<Cuts, std::map<Appetite, Outcome>> known_;
};

}  // namespace moraine
