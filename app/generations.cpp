#include "app/generations.h"

#include <mutex>
#include <utility>

#include "app/choices.h"

namespace moraine {
namespace {

std::vector<bool> find_repeats(const std::vector<GenerationRequest>& requests) {
  constexpr size_t kShortestWorthWaitingFor = 256;
  std::vector<bool> repeats(requests.size());
  for (size_t i = 1, last_given = 0; i < requests.size(); ++i) {
    const GenerationRequest& request = requests[i];
    const std::vector<TokenId>& before = requests[last_given].prompt;
    repeats[i] = request.uses_cache && !request.embeds && !request.scores_prompt &&
                 before.size() >= kShortestWorthWaitingFor && (is_further_choice(request) || request.prompt == before);
    if (!is_further_choice(request)) last_given = i;
  }
  return repeats;
}

}  // namespace

// Shared with the sinks, which may outlive the Generations.
struct Generations::Inbox {
  std::mutex mutex;
  std::vector<Event> events;
  Wakeup wakeup;
};

Generations::Generations(Engine& engine, std::vector<GenerationRequest> requests, Wake wake, size_t at_once)
    : engine_(engine),
      requests_(std::move(requests)),
      wake_(wake),
      at_once_(at_once),
      inbox_(std::make_shared<Inbox>()),
      repeats_(find_repeats(requests_)) {
  static std::atomic<uint64_t> last_client = 0;
  client_ = ++last_client;
  for (GenerationRequest& request : requests_) request.client = client_;
  flags_.reserve(requests_.size());
  try {
    submit_more();
  } catch (...) {
    cancel();
    throw;
  }
}

std::optional<PromptProgress> Generations::progress() const {
  const std::vector<PromptProgress> prompts = engine_.status().prompts;
  const auto own = std::ranges::find(prompts, client_, &PromptProgress::client);
  return own == prompts.end() ? std::nullopt : std::optional(*own);
}

void Generations::submit_more() {
  while (!reading_ && flags_.size() < requests_.size() && flags_.size() - finished_ < at_once_) {
    const size_t index = flags_.size();
    const bool leads = !repeats_[index] && index + 1 < requests_.size() && repeats_[index + 1];
    auto sink = [inbox = inbox_, index, wake = wake_, awaited = leads](GenerationEvent event) mutable {
      bool wanted = std::exchange(awaited, false) || wake == Wake::kEveryToken || event.finish;
      {
        const std::lock_guard lock(inbox->mutex);
        inbox->events.push_back({std::move(event), index});
        wanted |= inbox->events.size() == kMostUnannounced;
      }
      if (wanted) inbox->wakeup.set();
    };
    GenerationRequest& request = requests_[index];
    try {
      flags_.push_back(engine_.submit(request, std::move(sink)));
    } catch (const QueueFull&) {
      if (flags_.empty()) throw;
      return;
    }
    if (index + 1 < requests_.size() && is_further_choice(requests_[index + 1])) hand_on(request, requests_[index + 1]);
    request = {};
    if (leads) reading_ = index;
  }
}

Clock::time_point Generations::retry_time() const {
  constexpr std::chrono::milliseconds kPause{20};
  return flags_.size() == finished_ ? Clock::now() + kPause : kNever;
}

const Wakeup& Generations::wakeup() const { return inbox_->wakeup; }

size_t Generations::waiting_events() const {
  const std::lock_guard lock(inbox_->mutex);
  return inbox_->events.size();
}

std::vector<Generations::Event> Generations::take() {
  inbox_->wakeup.clear();
  std::vector<Event> events;
  {
    const std::lock_guard lock(inbox_->mutex);
    events.swap(inbox_->events);
  }
  for (const Event& event : events) {
    if (event.index == reading_) reading_.reset();
    if (!event.finish) continue;
    if (event.finish->reason == FinishReason::kFailed) throw Error(Fault::kInternal, event.finish->detail);
    ++finished_;
  }
  submit_more();
  return events;
}

void Generations::cancel() {
  for (const CancelFlag& flag : flags_) flag->store(true);
  requests_.erase(requests_.begin() + std::ssize(flags_), requests_.end());
}

}  // namespace moraine
