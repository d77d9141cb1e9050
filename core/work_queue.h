#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace moraine {

// Runs jobs that may block, on threads of its own. It starts with one thread, and adds more, up to `most_threads`,
// while all are busy. With a single thread, jobs run in order, as on a CUDA stream. After a job throws, the jobs behind
// it are dropped until drain().
//
// The threads take no signals but their own faults, such as SIGBUS from a mapped file that has shrunk. So a write past
// the file size limit is an error and not the end of the process. Every
// member is safe from any thread.
class WorkQueue {
 public:
  // `name` is what profilers call the threads, in at most 15 characters.
  explicit WorkQueue(const char* name, size_t most_threads = 1);
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;
  // Waits for the jobs that were pushed, and for any that they push.
  ~WorkQueue();

  void push(std::function<void()> job);
  // Sleeps until no job is left, and throws what the first failed one did.
  void drain();
  // Sleeps until no job is left, and keeps a failure for drain().
  void wait();
  bool idle() const;
  // For queues of one thread each. A mark is reached once this queue's present jobs are done or dropped, and a queue's
  // later jobs wait for the marks that it follows.
  using Mark = std::shared_future<void>;
  Mark mark();
  void follow(Mark mark);

 private:
  void work();
  void add_thread_if_all_are_busy();

  const char* name_;
  size_t most_threads_;
  mutable std::mutex mutex_;  // guards the rest
  std::condition_variable pushed_;
  std::condition_variable emptied_;
  std::deque<std::function<void()>> jobs_;  // that have not started
  size_t running_ = 0;
  std::exception_ptr failure_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace moraine
