#pragma once

#include <mutex>

#include "engine/profile/profiler.h"
#include "engine/schedule/pacer.h"
#include "engine/schedule/prefill_meter.h"
#include "engine/schedule/prompt_pass.h"
#include "engine/schedule/roster.h"
#include "engine/schedule/step_thread.h"
#include "engine/speculate/speculator.h"

namespace moraine {

// Continuous batching for one model. It runs on the StepThread, which alone touches the KV store, the expert cache and
// the primary device. Other threads submit requests and read counts.
//
// A *step* is one forward pass over some tokens of some sequences: one token of each that decodes, and chunks of the
// prompts that are in prefill. Each *turn* of the loop runs at most one:
//
//   take arrivals, end what was cancelled
//   admit     the scheduler says who holds a KV slot, and the rest are paged out      Roster
//   prepare   the store finds cached prefixes, and starts moving blocks               KvStore
//   grant     the step's rows are shared out                                          share_step, Turns, Pacer
//   draft     if all of them decode, each may get guesses at its next tokens          Speculator
//   run       the forward pass and the sampling                                       StepRunner
//   deliver   tokens go to each request's sink, and the KV of those is committed      Sequence
//
// Where experts are streamed over PCIe or read from disk, long prompts go through a *pass* instead (PromptPass), and a
// turn may then run a slice of that.
//
// A failure ends only the request that it belongs to. When a step of several sequences fails, each becomes a *suspect*
// and is tried again in a step of its own.
class StepLoop final : private StepThread::Lane {
 public:
  struct Counts {
    int running = 0;
    int queued = 0;
    ByTier<int> blocks = {};  // in use
    int borrowed_blocks = 0;  // from the expert cache
    ByTier<uint64_t> hit_tokens = {};
    ExpertCounts experts;
    RequestMeters requests;
    std::string fault;  // with device_lost, as in EngineStatus
    bool device_lost = false;
  };

  // `devices` are all the back ends that steps use. After a failure, each is checked for a sticky error.
  // `speculator` is null if speculation is off.
  StepLoop(StepThread& thread, StepRunner& runner, std::vector<Backend*> devices, KvStore& kv, Speculator* speculator,
           Recorder& recorder, Profiler& profiler, const ScheduleLimits& limits, int queue_limit,
           PromptCost prompt_cost);
  // Cancels what is left, and finishes writing the disk tier.
  ~StepLoop();

  // Throws QueueFull.
  void submit(std::unique_ptr<Sequence> sequence);
  Counts counts() const;
  std::vector<PromptProgress> prompts() const { return meter_.prompts(); }
  // See Engine.
  void on_device_lost(std::function<void()> listener);

  void run_between_steps(const std::function<void()>& task) { thread_.run_between_steps(task); }
  // From now on `hook` runs on the step thread after each turn. It must not throw.
  void after_each_turn(std::function<void()> hook);

  // On the step thread, between turns: checks the roster and the KV store, and that the published counts are theirs.
  void check_invariants() const;

 private:
  bool has_work() override;
  void take_turn(bool was_away) override;
  bool take_arrivals();
  void step();
  Sequence* hold_back_unmasked(std::span<Sequence* const> running, std::span<int> wanted);
  std::optional<std::vector<int>> prepare(const Roster::Running& running);
  SliceRequest next_slice(std::span<Sequence* const> running, bool others_are_ready);
  std::vector<int> grant(std::span<Sequence* const> running, std::vector<int> wanted);
  void draft(std::span<Sequence* const> running, std::span<const int> granted);
  bool is_needed();
  void run(std::span<Sequence* const> stepping, std::span<const Chunk> chunks,
           const std::optional<SliceRequest>& slice);
  void meter_prompts(std::span<Sequence* const> stepping, std::span<const Chunk> chunks);
  void blame(std::span<Sequence* const> stepping, const std::exception& error);
  std::vector<int> deliver(std::span<Sequence* const> stepping, std::span<const Chunk> chunks,
                           const StepResult& result);
  void take_outputs(Sequence& sequence, const Chunk& chunk, std::span<const Output> outputs, int& kept);
  void take_output(Sequence& sequence, const Output& output);
  void end_round();
  bool attempt(Sequence& sequence, const std::function<void()>& work);
  bool survives(const std::exception& error);
  void recover(const std::exception& error);
  void fail_all();
  void drop_finished();
  void publish_counts();

  StepThread& thread_;
  StepRunner& runner_;
  const std::vector<Backend*> devices_;
  KvStore& kv_;
  Speculator* const speculator_;
  Recorder& recorder_;
  Profiler& profiler_;
  const ScheduleLimits limits_;
  const int queue_limit_;
  PrefillMeter meter_;

  // Only the step thread uses these.
  Roster roster_;
  std::optional<std::string> lost_;  // why a device is lost, once one is
  Turns turns_;
  Pacer pacer_;
  PromptPass pass_{limits_, kv_};
  Clock::duration last_step_{};
  Profiler::Turn turn_;
  std::function<void()> after_turn_;

  mutable std::mutex mutex_;  // guards the rest
  std::vector<std::unique_ptr<Sequence>> arrivals_;
  Counts counts_;
  std::function<void()> lost_listener_;
  bool closing_ = false;
};

}  // namespace moraine
