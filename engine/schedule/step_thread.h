#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace moraine {

// The one thread that runs every loaded model's steps, and so the only one that leads the CPU's team or the mailbox
// thread. Each model is a *lane*. The lanes that have work take turns, and get equal shares of the time. With nothing
// to do, the thread sleeps.
class StepThread {
 public:
  class Lane {
   public:
    // Both are called on the step thread, and must not throw.
    virtual bool has_work() = 0;
    // `was_away` says that the thread has slept or done something else since the lane's last turn.
    virtual void take_turn(bool was_away) = 0;

   protected:
    ~Lane() = default;
  };

  StepThread();
  // No lane may be left.
  ~StepThread();

  // Call it after giving a lane work.
  void wake();
  // Runs `task` on the step thread, between turns, and waits for it. Throws what it throws. A task may call it too.
  void run_between_steps(const std::function<void()>& task);

  // The rest are for the step thread.
  void add(Lane& lane);
  void remove(Lane& lane);
  bool has_other_work(const Lane& lane) const;
  // Whether a turn that can be cut short should be: for a task, or for another lane.
  bool is_wanted(const Lane& lane) const;

 private:
  struct Account {
    Lane* lane;
    double seconds = 0;  // by which it is ahead of the lane that has had least
  };

  void work();
  bool give_turn(bool was_away);

  std::vector<Account> accounts_;
  const Lane* last_ = nullptr;

  mutable std::mutex mutex_;  // guards the rest
  std::condition_variable wake_;
  std::vector<std::function<void()>> tasks_;
  bool woken_ = false;
  bool closing_ = false;

  std::thread thread_;
};

}  // namespace moraine
