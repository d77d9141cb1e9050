#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "core/progress.h"
#include "engine/schedule/prompt_progress.h"

namespace moraine {

// Follows the prompts that are in prefill, estimates the time that each has left, and shows the oldest on standard
// error. The estimate starts from the plan's cost, and is scaled by how long the prompt has really taken so far, waits
// for other requests included. Any thread may call prompts(), and only the step thread the rest.
class PrefillMeter {
 public:
  using Owner = const void*;
  // One prompt's part in a step: `count` tokens from `first`, of `length` in all.
  struct Chunk {
    Owner owner;
    int first;
    int count;
    int length;
    uint64_t client = 0;
  };

  // `clock` gives seconds.
  PrefillMeter(PromptCost cost, std::function<double()> clock) : cost_(cost), clock_(std::move(clock)) {}

  // A pass calls it before each slice, with the same chunks.
  void begin_step(const std::vector<Chunk>& chunks);
  // So much of the step, or of its whole pass, is done. A prompt that is then complete is no longer shown.
  void advance(double share);
  void forget(Owner owner);

  std::vector<PromptProgress> prompts() const;

 private:
  struct Prompt {
    Chunk chunk;
    bool is_stepping = true;
    double position = 0;  // within the chunk
    double done = 0;      // tokens
    double expected = 0;  // the seconds that those should have taken
    double began = 0;
    double advanced = 0;  // when `done` last grew
  };

  PromptProgress progress_of(const Prompt& prompt, double now) const;
  void show();

  const PromptCost cost_;
  const std::function<double()> clock_;
  std::optional<ProgressDisplay> display_;
  mutable std::mutex mutex_;  // guards `prompts_`
  std::vector<Prompt> prompts_;
};

}  // namespace moraine
