#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "core/work_queue.h"

namespace moraine::cpu {

// The *mailbox thread*: it leads a team beside a GPU, and polls for work from several sources in turn. One thread
// serves them all, since a second that polled would take a core from the team. One other thread makes all the calls.
class Poller {
 public:
  // Does what work has come, and returns whether more may. It must not throw.
  using Source = std::function<bool()>;

  // `prepare` runs first, on the new thread.
  explicit Poller(std::function<void()> prepare) { thread_.push(std::move(prepare)); }

  // Polls `source` until it is done, or until stop().
  void watch(Source source);
  // Ends the polling of every source, and waits for the work that is under way.
  void stop();
  bool idle() const { return thread_.idle(); }

 private:
  void poll();

  std::mutex mutex_;
  std::vector<Source> arrivals_;  // guarded by `mutex_`
  std::atomic<bool> has_arrivals_ = false;
  std::atomic<bool> stopping_ = false;
  WorkQueue thread_{"moraine-mailbox"};  // last, so that it ends first
};

}  // namespace moraine::cpu
