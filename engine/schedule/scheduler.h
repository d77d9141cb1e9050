#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

// The scheduling policy: which sequences run, and what a step is made of. It is a function of lengths and limits, and
// touches neither the KV store nor a device. It only decides, and the step loop acts, on the step thread.
//
// Terms:
//   client    one call to the server, which may have many sequences: its choices, its prompts or its inputs to embed.
//   running   holding one of the KV store's slots. A sequence that loses its slot is preempted, or *paged out*.
//   spill     to keep some KV blocks in the slower tiers while running. Only the oldest sequence may.
//   ready     tokens that the next step could take: one in decode, and what the KV store allows of a prompt in prefill.
//   row       one token of a step.
namespace moraine {

struct ScheduleLimits {
  int slots = 0;   // sequences that run at once
  int blocks = 0;  // in the KV store's primary tier
  int block_tokens = 0;
  int rows = 0;                 // tokens in a step; at least `slots`
  int busy_rows = 0;            // prompt tokens in a step that also decodes, which bounds the pause in other streams
  int all_blocks = 0;           // in all tiers: the most that a sequence which spills can have
  int pass_rows = 0;            // tokens in a pass (see pass_slice.h); 0 if there are no passes
  bool overlaps_masks = false;  // a step runs on a GPU, so a grammar's mask can be computed meanwhile
};

// What the scheduler knows of a sequence.
struct Demand {
  int length = 0;  // of the prompt and what has been generated
  bool running = false;
  uint64_t client = 0;    // 0 is a client of its own
  bool may_yield = true;  // as the oldest, it may spill to make room for others
};

// How many leading blocks two sequences, by their indices, have in common or would have if both ran.
using SharedBlocks = std::function<int(int, int)>;

struct Admission {
  std::vector<int> running;  // the oldest first
  int others = 0;            // primary blocks that the oldest must leave to the rest
};

// Which of the sequences, listed oldest first, run now.
//
// Each client's first sequence comes before any client's second, and so on; among equals the older comes first. In that
// order each gets a slot and the room in the primary tier that is left, where a shared block counts once. So a newcomer
// takes a slot from the client that has most, and a sequence that has to wait for room is passed by shorter ones, which
// are paged out again if it needs their room. The oldest always runs, if need be spilling, so every sequence finishes.
// However long it is, the others may have a quarter of the primary tier, as long as the slower tiers can take what that
// displaces.
Admission choose_running(std::span<const Demand> sequences, const ScheduleLimits& limits,
                         const SharedBlocks& shared = {});

// How many tokens of each running sequence the next step takes, given how many each has ready. This is chunked prefill:
// every decoding sequence gets its token, and prompts share what is left evenly, so a short one never waits for a long
// one.
std::vector<int> share_step(std::span<const int> wanted, const ScheduleLimits& limits);

// How many tokens of each running sequence the next pass takes; none at all if no prompt calls for one. A prompt does
// if it has more than `busy_rows` tokens ready. They share the pass evenly, but if one of several would fit a single
// step, the pass is no longer than that, so that this one does not wait for the others' tokens.
std::vector<int> share_pass(std::span<const int> wanted, const ScheduleLimits& limits);

// A sequence that spills has steps of its own. It and the others get equal time, however long their steps are. So do
// a pass and the steps between its slices.
class Turns {
 public:
  // Clears the grants of the side whose turn it is not. The first sequence is the one that may spill.
  void choose(std::span<int> granted, bool first_spills);
  void charge(double seconds) { lead_ += sign_ * seconds; }

 private:
  double lead_ = 0;  // seconds that the spilling sequence has had beyond the others
  int sign_ = 0;     // whose turn it is: 1 for the spilling sequence, -1 for the others, 0 if they do not compete
};

}  // namespace moraine
