#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "core/backend.h"
#include "core/error.h"
#include "core/recorder.h"
#include "cpu/threads/team.h"

namespace moraine {

// The device stopped waiting for the host in a replayed step, whose results are therefore wrong. Nothing is broken: the
// step is to be run again, and will not be replayed.
class StepAbandoned : public Error {
 public:
  explicit StepAbandoned(const std::string& cause) : Error(Fault::kInternal, cause) {}
};

// The host's side of a Mailbox. It answers the device's posts on the team's mailbox thread, which never calls the
// device, so the thread that enqueues a step may block on a full queue without stalling the answers.
//
// A GPU that waits spins in a kernel, which a display's watchdog would kill. So only a replayed step has the GPU wait,
// and only for Mailbox::patience_ms. In any other step the step thread waits instead, in await(). The step thread makes
// all the public calls.
class MailboxServer {
 public:
  // The most that a request or a reply holds.
  struct Sizes {
    int rows = 0;
    int width = 0;
    int routes_per_row = 1;
  };

  // Does one layer's work on the mailbox thread, and adds the results to `reply`, which starts as zeros. It may change
  // the routes.
  using Answer = std::function<void(int layer, Rows reply, Rows x, Routes routes)>;

  static size_t host_bytes(const Sizes& sizes, int layers);

  // `layers` lists the layers that post: at least one, in ascending order, as a step runs them.
  MailboxServer(Backend& backend, cpu::Team& team, const Sizes& sizes, std::vector<int> layers, Answer answer);
  ~MailboxServer();

  const Mailbox& mailbox() const { return mailbox_; }
  // Whether the next decode step may be a replay, in which the device has to wait for the host.
  bool may_replay() const { return eager_steps_ == 0; }

  // Starts answering the posts of a step that is about to be enqueued, and that begins at `first_layer`.
  void begin(uint32_t step, int first_layer = 0);
  // Sleeps until a layer whose post has been enqueued has its answer, or needs none. Throws if the device has failed.
  void await(int layer);
  // Call it before the op that takes a layer's answer. Unless that is being recorded it waits, so that the op finds the
  // answer ready. That also keeps a later op from making a library load a kernel meanwhile. Such a load would wait for
  // this GPU, while holding locks that the secondary GPUs' thread needs.
  void await_if_eager(int layer, Recorder& recorder, int model_layer);
  // Called once the device has drained, whether or not all of the step reached it. Throws if an answer failed.
  void end();
  // After end(): throws StepAbandoned if the device gave up waiting in a step that `succeeded` otherwise. A step that
  // `decoded` tokens also decides whether the next may be a replay.
  void require_answers(bool decoded, bool succeeded);

  // Of the last step: whether the device gave up waiting, so that its results are wrong.
  bool abandoned() const { return abandoned_; }
  // Of the last step: whether the step thread did the waiting, in the device's place.
  bool host_waited() const { return host_waited_; }
  // Of the last step: the time that the answers took.
  double busy_seconds() const { return busy_seconds_; }
  // Of the last step: null unless the device waited for that layer's answer.
  const Mailbox::Slot* awaited(int layer) const;

  // Between steps: the thread is idle, layers were posted in order, and each post that was served has its answer.
  void check_invariants() const;

 private:
  bool serve();
  void answer(int layer, bool computes);
  bool is_posted(int layer) const;

  Backend& backend_;
  cpu::Team& team_;
  cpu::Poller& poller_;
  std::vector<int> layers_;
  Answer answer_;
  Sizes sizes_;
  Buffer memory_;
  Mailbox mailbox_;
  int eager_steps_;  // decode steps to come that are not to be replayed

  uint32_t step_ = 0;
  bool is_in_step_ = false;
  int first_layer_ = 0;
  bool abandoned_ = false;
  bool host_waited_ = false;

  // During a step, these belong to the mailbox thread.
  std::span<const int> unserved_;
  double busy_seconds_ = 0;
  std::exception_ptr failure_;

  std::mutex mutex_;
  std::condition_variable progressed_;
  int served_ = -1;  // the last layer that this step is done with; guarded by `mutex_`
};

}  // namespace moraine
