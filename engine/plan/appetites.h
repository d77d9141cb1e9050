#pragma once

#include "engine/plan/sizing.h"

namespace moraine {

// The tokens in a prefill chunk and in a pass.
struct Steps {
  int chunk = 0;
  int pass = 0;

  // By about an eighth, and at last none.
  Steps shorter() const;
};

// The appetites that the search tries, as *rungs* from the least that works to the most that is of use. Each takes
// about a tenth more memory than the one below, so a little more memory changes a plan only a little.
class Ladder {
 public:
  static constexpr int kTop = 72;
  static constexpr int kAmple = 42;  // a chunk of 1,024 tokens and a pass of 4,096, beyond which prompts gain little

  // Here and below, no rung has shorter steps than `least`.
  static Appetite lowest(const Config& config, const Steps& least = {});

  // `lean` is the layout's plan at the lowest rung, which tells whether weights will cross PCIe or come from disk.
  Ladder(const PlanInputs& inputs, const Plan& lean, bool lends, const Steps& least = {});

  Appetite at(int rung) const;

 private:
  const Config& config_;
  Steps least_;
  Appetite top_;
  double sequences_per_row_;  // that take as much memory as a row of a prefill step
};

}  // namespace moraine
