#include "engine/schedule/prefill_meter.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace moraine {
namespace {

constexpr int kLeastTokens = 64;  // of a prompt that is followed

std::string pace_of(const PromptProgress& prompt) {
  const std::string left = format_time_left(prompt.seconds_left);
  if (prompt.done == 0) return fmt::format("about {} left", left);
  const double speed = prompt.done / prompt.seconds_done;
  return fmt::format("{:.{}f} tok/s, {} left", speed, speed < 10 ? 1 : 0, left);
}

}  // namespace

std::string PromptProgress::sentence() const {
  return fmt::format("prompt: {}% of {} tokens, {}", static_cast<int>(100 * done / tokens), tokens, pace_of(*this));
}

std::string PromptProgress::bar(size_t columns) const {
  return progress_bar("prompt", done / tokens, pace_of(*this), columns);
}

void PromptProgress::show_on(std::optional<ProgressDisplay>& display) const {
  constexpr double kLongWait = 10;  // seconds
  if (!display) {
    display.emplace();
    if (seconds_left > kLongWait) display->show_at_once();
  }
  display->show(seconds, *this);
}

void PrefillMeter::begin_step(const std::vector<Chunk>& chunks) {
  {
    const std::lock_guard lock(mutex_);
    for (Prompt& prompt : prompts_) prompt.is_stepping = false;
    for (const Chunk& chunk : chunks) {
      const auto known =
          std::ranges::find(prompts_, chunk.owner, [](const Prompt& prompt) { return prompt.chunk.owner; });
      if (known != prompts_.end()) {
        if (known->chunk.first != chunk.first) known->position = chunk.first;
        known->chunk = chunk;
        known->is_stepping = true;
      } else if (chunk.length - chunk.first >= kLeastTokens) {
        prompts_.push_back({.chunk = chunk, .position = 1.0 * chunk.first, .began = clock_(), .advanced = clock_()});
      }
    }
  }
  show();
}

void PrefillMeter::advance(double share) {
  {
    const std::lock_guard lock(mutex_);
    for (Prompt& prompt : prompts_) {
      const Chunk& chunk = prompt.chunk;
      const double more = chunk.first + share * chunk.count - prompt.position;
      if (!prompt.is_stepping || more <= 0) continue;
      prompt.position += more;
      prompt.done += more;
      prompt.expected += more / chunk.count * cost_.seconds(chunk.first, chunk.first + chunk.count);
      prompt.advanced = clock_();
    }
    std::erase_if(prompts_, [](const Prompt& prompt) { return prompt.position > prompt.chunk.length - 0.5; });
  }
  show();
}

void PrefillMeter::forget(Owner owner) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(prompts_, [&](const Prompt& prompt) { return prompt.chunk.owner == owner; });
  }
  show();
}

// Within a step the estimate counts down, but not below what the later steps will take.
PromptProgress PrefillMeter::progress_of(const Prompt& prompt, double now) const {
  const Chunk& chunk = prompt.chunk;
  const int end = chunk.first + chunk.count;
  const double scale = prompt.expected > 0 ? (prompt.advanced - prompt.began) / prompt.expected : 1;
  const double in_step = scale * (end - prompt.position) / chunk.count * cost_.seconds(chunk.first, end);
  const auto tokens = static_cast<int>(std::lround(prompt.done + chunk.length - prompt.position));
  return {.tokens = tokens,
          .done = prompt.done,
          .seconds = now - prompt.began,
          .seconds_left = std::max(in_step - (now - prompt.advanced), 0.0) + scale * cost_.seconds(end, chunk.length),
          .seconds_done = prompt.advanced - prompt.began,
          .cached = std::max(chunk.length - tokens, 0),
          .client = chunk.client};
}

std::vector<PromptProgress> PrefillMeter::prompts() const {
  const std::lock_guard lock(mutex_);
  std::vector<PromptProgress> all;
  all.reserve(prompts_.size());
  for (const Prompt& prompt : prompts_) all.push_back(progress_of(prompt, clock_()));
  return all;
}

void PrefillMeter::show() {
  const std::vector<PromptProgress> all = prompts();
  if (all.empty()) return display_.reset();
  all.front().show_on(display_);
}

}  // namespace moraine
