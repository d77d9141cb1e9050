#pragma once

#include <algorithm>
#include <cmath>

namespace moraine {

// A cost that starts from the plan's figure, and follows what steps measure.
struct Estimate {
  explicit Estimate(double expected) : planned(expected), value(expected) {}

  // An exponential moving average, in which the sample has the share `gain`. It counts as at most twice or half the
  // estimate, so a preempted thread hardly moves that. A sample that is not positive is what a subtraction of another
  // estimate has left, and is ignored.
  void observe(double sample, double gain) {
    if (sample <= 0) return;
    value *= 1 + (std::clamp(sample / value, 0.5, 2.0) - 1) * gain;
    value = std::clamp(value, planned / 64, planned * 1024);
  }

  // Call it once a step. A way that is priced out is never measured again, so its cost drifts back to the plan's.
  void relax() { value *= std::pow(planned / value, 1.0 / 256); }

  double planned;
  double value;
};

}  // namespace moraine
