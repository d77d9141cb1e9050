#pragma once

#include "engine/plan/sizing.h"

namespace moraine {

// The lengths of prefill's steps that the search tries, as *rungs* from the least that works to the most that is of
// use. Each takes about half as much scratch again as the one below.
class Ladder {
 public:
  static constexpr int kTop = 18;

  // `lean` is the layout's plan at the lowest rung, which tells whether weights will cross PCIe or come from disk.
  static Ladder suiting(const Plan& lean);
  // The longest steps, as for weights that do.
  static Ladder longest(const ModelOutline& model, const Plan& lean);

  // With the rung's chunk, pass and staging buffers, the last halved so many times, and its least KV.
  Appetite at(int rung, int halvings, Appetite appetite) const;

 private:
  Ladder(const Plan& lean, bool moves_experts, bool moves_dense);

  int chunk_;  // at the top, as the next is
  int pass_;
};

}  // namespace moraine
