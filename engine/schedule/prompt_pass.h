#pragma once

#include <span>
#include <vector>

#include "engine/schedule/scheduler.h"
#include "engine/schedule/sequence.h"
#include "tiers/kv_store.h"

namespace moraine {

// The pass that is under way, if any, as the step loop sees it: whose tokens it has, how far it has come, and whose
// turn it is. pass_slice.h says what a pass is. Its *members* keep the blocks that they reserved for it, and the KV
// store must not prepare them again until it is over.
class PromptPass {
 public:
  PromptPass(const ScheduleLimits& limits, const KvStore& kv) : limits_(limits), kv_(kv) {}

  bool is_open() const { return !members_.empty(); }
  // How many of the sequence's tokens it has; 0 unless that is a member.
  int tokens_of(const Sequence& sequence) const;
  size_t next_part() const { return next_part_; }

  // Opens a pass if none is open and a prompt calls for one, and then clears `wanted` for every such prompt: one that
  // is no member waits for the next pass, unless it fits a few steps between the slices of this one.
  // `first_spills` is for the first sequence, which then has a pass to itself.
  void gather(std::span<Sequence* const> running, std::span<int> wanted, bool first_spills);
  // Whether the next step is a slice. If others are ready too, they and the pass get equal time.
  bool has_turn(bool others_are_ready);
  void charge(double seconds) { turns_.charge(seconds); }

  void advance(size_t parts) { next_part_ += parts; }
  // Ends the pass, whether or not it is complete. What it has computed of an incomplete one is lost.
  void close() { members_.clear(); }
  // Gives the pass up if a member has finished or been paged out. Call it before a finished sequence is destroyed.
  void close_if_broken();

 private:
  struct Member {
    const Sequence* sequence;
    int tokens;
  };

  bool repeats(const Sequence& sequence, const Sequence& earlier) const;

  const ScheduleLimits limits_;
  const KvStore& kv_;
  std::vector<Member> members_;
  size_t next_part_ = 0;
  Turns turns_;
  bool was_broken_ = false;  // the last pass was given up, so the next has one member, which none can hold back
  bool spilling_had_last_ = false;
};

}  // namespace moraine
