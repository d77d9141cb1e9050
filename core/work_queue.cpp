#include "core/work_queue.h"

#include <pthread.h>

#include <csignal>
#include <future>
#include <system_error>
#include <utility>

#include "core/first_failure.h"

namespace moraine {

WorkQueue::WorkQueue(const char* name, size_t most_threads) : name_(name), most_threads_(most_threads) {
  const std::lock_guard lock(mutex_);
  threads_.emplace_back(&WorkQueue::work, this);
}

WorkQueue::~WorkQueue() {
  wait();
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  pushed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void WorkQueue::push(std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  pushed_.notify_one();
}

void WorkQueue::wait() {
  std::unique_lock lock(mutex_);
  emptied_.wait(lock, [&] { return jobs_.empty() && running_ == 0; });
}

void WorkQueue::drain() {
  wait();
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

bool WorkQueue::idle() const {
  const std::lock_guard lock(mutex_);
  return jobs_.empty() && running_ == 0;
}

// The promise is broken when the job that holds it leaves its queue, whether or not it ran.
WorkQueue::Mark WorkQueue::mark() {
  auto reached = std::make_shared<std::promise<void>>();
  Mark result = reached->get_future().share();
  push([held = std::move(reached)] {});
  return result;
}

void WorkQueue::follow(Mark mark) {
  push([awaited = std::move(mark)] { awaited.wait(); });
}

// Workers start workers, since one started by push() would inherit the affinity of a caller that is bound to its core.
void WorkQueue::add_thread_if_all_are_busy() {
  if (running_ < threads_.size() || threads_.size() >= most_threads_) return;
  try {
    threads_.emplace_back(&WorkQueue::work, this);
  } catch (const std::system_error&) {
    most_threads_ = threads_.size();
  }
}

void WorkQueue::work() {
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGBUS, SIGSEGV, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  pthread_setname_np(pthread_self(), name_);

  std::unique_lock lock(mutex_);
  while (true) {
    pushed_.wait(lock, [&] { return closing_ || !jobs_.empty(); });
    if (closing_) return;
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    ++running_;
    add_thread_if_all_are_busy();
    const bool is_dropped = failure_ != nullptr;
    lock.unlock();
    std::exception_ptr failure = is_dropped ? nullptr : first_failure({std::ref(job)});
    job = nullptr;
    lock.lock();
    if (!failure_) failure_ = std::move(failure);
    if (--running_ == 0 && jobs_.empty()) emptied_.notify_all();
  }
}

}  // namespace moraine
