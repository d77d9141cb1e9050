#pragma once

#include <cmath>

#include "core/host_device.h"

namespace moraine {

// How attention over two sets of keys makes attention over both, given the log of each set's sum of exp(score). That
// is minus infinity for an empty set.
struct LogSumMerge {
  MORAINE_HD LogSumMerge(float first, float second) : log_sum(second) {
    if (first == -INFINITY) return;
    const float top = fmaxf(first, second);
    const float first_sum = expf(first - top);
    const float second_sum = expf(second - top);
    first_share = first_sum / (first_sum + second_sum);
    second_share = second_sum / (first_sum + second_sum);
    log_sum = top + logf(first_sum + second_sum);
  }

  float first_share = 0;
  float second_share = 1;
  float log_sum;
};

}  // namespace moraine
