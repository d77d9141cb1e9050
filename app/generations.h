#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "app/wakeup.h"
#include "engine/engine.h"

namespace moraine {

// Requests that one caller has in the engine. Their events wait here, so that a slow caller never holds the engine up.
// Whatever is unfinished is cancelled on destruction.
class Generations {
 public:
  // A caller that only wants whole replies is left asleep, since waking it takes a core from the CPU's compute threads.
  enum class Wake { kEveryToken, kOnFinish };

  struct Event : GenerationEvent {
    size_t index = 0;  // of the request
  };

  // Even with kOnFinish the caller is woken once so many events wait, since they take far more memory than their
  // tokens.
  static constexpr size_t kMostUnannounced = 128;

  // The engine has at most `at_once` of the requests, and each of the others joins the back of its queue when one ends,
  // so that a large batch takes turns with other callers. To the scheduler they are one client. A request that repeats
  // a long prompt waits until the one before has finished its prefill, and then finds the prompt in the prefix cache.
  // Throws as Engine::submit does, but QueueFull only if the first finds no room.
  Generations(Engine& engine, std::vector<GenerationRequest> requests, Wake wake, size_t at_once = SIZE_MAX);
  Generations(const Generations&) = delete;
  Generations& operator=(const Generations&) = delete;
  ~Generations() { cancel(); }

  // Set when take() has something to give.
  const Wakeup& wakeup() const;
  // When to call take() even so: soon if a full queue has left nothing running, and otherwise never.
  Clock::time_point retry_time() const;
  // How many events take() would give now.
  size_t waiting_events() const;
  // Of the oldest of its prompts that are in prefill, unless they are all short.
  std::optional<PromptProgress> progress() const;
  // The events since the last call. Throws if a request has failed.
  std::vector<Event> take();
  bool done() const { return finished_ == requests_.size(); }

  // A request that the engine has still ends with a `finish` event. The others are dropped.
  void cancel();
  // Cancels one request, which must have had an event.
  void cancel(size_t index) { flags_[index]->store(true); }

 private:
  struct Inbox;

  void submit_more();

  Engine& engine_;
  std::vector<GenerationRequest> requests_;
  Wake wake_;
  size_t at_once_;
  uint64_t client_ = 0;
  std::shared_ptr<Inbox> inbox_;
  std::vector<CancelFlag> flags_;  // of the requests that have been submitted
  size_t finished_ = 0;
  std::vector<bool> repeats_;      // whether each request has the long prompt of the one before
  std::optional<size_t> reading_;  // the request whose first event the next one waits for
};

}  // namespace moraine
