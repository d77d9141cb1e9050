#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/progress.h"

namespace moraine {

// What a prompt is expected to cost, in seconds. A token costs more the more keys it attends to.
struct PromptCost {
  double per_token = 1;
  double per_key = 0;

  // Of the tokens from one position to another.
  double seconds(double first, double end) const { return (end - first) * (per_token + per_key * (first + end) / 2); }
};

// How far the prefill of one long prompt has come. It counts only the tokens that were not cached.
struct PromptProgress {
  int tokens = 0;
  double done = 0;     // in a pass, the tokens of which that much work would have been done
  double seconds = 0;  // since its first step
  double seconds_left = 0;
  double seconds_done = 0;  // until `done` last grew
  int cached = 0;           // the tokens before those
  uint64_t client = 0;      // of its request

  // Opens the display if need be. A long prompt is then shown at once, before its first step has ended.
  void show_on(std::optional<ProgressDisplay>& display) const;
  // Such as "prompt: 25% of 32768 tokens, 310 tok/s, 1:20 left".
  std::string sentence() const;
  std::string bar(size_t columns) const;
};

}  // namespace moraine
