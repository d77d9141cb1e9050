#include "engine/schedule/step_thread.h"

#include <algorithm>
#include <future>
#include <utility>

#include "core/clock.h"

namespace moraine {

StepThread::StepThread() : thread_([this] { work(); }) {}

StepThread::~StepThread() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake();
  thread_.join();
}

void StepThread::wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
  }
  wake_.notify_one();
}

void StepThread::run_between_steps(const std::function<void()>& task) {
  if (std::this_thread::get_id() == thread_.get_id()) return task();
  const auto job = std::make_shared<std::packaged_task<void()>>(task);
  std::future<void> done = job->get_future();
  {
    const std::lock_guard lock(mutex_);
    tasks_.emplace_back([job] { (*job)(); });
  }
  wake();
  done.get();
}

void StepThread::add(Lane& lane) { accounts_.push_back({&lane}); }

void StepThread::remove(Lane& lane) {
  std::erase_if(accounts_, [&](const Account& account) { return account.lane == &lane; });
}

bool StepThread::has_other_work(const Lane& lane) const {
  return std::ranges::any_of(accounts_,
                             [&](const Account& other) { return other.lane != &lane && other.lane->has_work(); });
}

bool StepThread::is_wanted(const Lane& lane) const {
  if (has_other_work(lane)) return true;
  const std::lock_guard lock(mutex_);
  return !tasks_.empty();
}

void StepThread::work() {
  for (bool worked = false;;) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return worked || woken_; });
    if (closing_) return;
    woken_ = false;
    const auto tasks = std::exchange(tasks_, {});
    lock.unlock();

    for (const auto& task : tasks) task();
    worked = give_turn(!worked || !tasks.empty());
  }
}

// A lane saves up no time while it has no work, and one that is alone runs up no debt.
bool StepThread::give_turn(bool was_away) {
  Account* next = nullptr;
  for (Account& account : accounts_) {
    if (account.lane->has_work() && (next == nullptr || account.seconds < next->seconds)) next = &account;
  }
  if (next == nullptr) return false;
  const double least = next->seconds;
  for (Account& account : accounts_) account.seconds = std::max(account.seconds - least, 0.0);

  const Clock::time_point start = Clock::now();
  next->lane->take_turn(std::exchange(last_, next->lane) != next->lane || was_away);
  next->seconds = seconds_since(start);
  return true;
}

}  // namespace moraine
