#include "engine/schedule/scheduler.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "core/host_device.h"

namespace moraine {

namespace {

// Round-robin over the clients: every client's first sequence, oldest first, then every second one, and so on.
std::vector<int> fair_order(std::span<const Demand> sequences) {
  std::unordered_map<uint64_t, int> seen;  // by client
  std::vector<int> place_in_client;
  place_in_client.reserve(sequences.size());
  for (const Demand& sequence : sequences)
    place_in_client.push_back(sequence.client == 0 ? 0 : seen[sequence.client]++);
  std::vector<int> order(sequences.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int i) { return std::pair(place_in_client[i], i); });
  return order;
}

// The blocks of the chosen sequences other than the oldest, counted in two ways.
struct Others {
  int beyond_oldest = 0;  // that the oldest does not have too
  int in_all = 0;         // that stay in the primary tier, even if the oldest spills
};

}  // namespace

// A greedy pass in fair_order(), after the oldest sequence. A candidate is admitted if the primary tier holds it
// together with all that are chosen (`fits`), or if the oldest can spill to make room (`displaces`). Blocks shared with
// the oldest are free in the first case. In the second they are not, since the oldest may move its own out.
Admission choose_running(std::span<const Demand> sequences, const ScheduleLimits& limits, const SharedBlocks& shared) {
  if (sequences.empty()) return {};
  const int oldest = ceil_div(sequences[0].length, limits.block_tokens);
  std::vector<int> running = {0};
  // Blocks form a tree, so what a sequence shares with several is the most that it shares with one.
  const auto with = [&](Others others, int sequence) {
    int with_oldest = 0;
    int with_rest = 0;
    for (const int chosen : running) {
      int& most = chosen == 0 ? with_oldest : with_rest;
      if (shared) most = std::max(most, shared(sequence, chosen));
    }
    const int blocks = ceil_div(sequences[sequence].length, limits.block_tokens);
    return Others{.beyond_oldest = others.beyond_oldest + blocks - std::max(with_oldest, with_rest),
                  .in_all = others.in_all + blocks - with_rest};
  };

  Others taken;
  for (const int i : fair_order(sequences)) {
    if (std::ssize(running) >= limits.slots) break;
    if (i == 0) continue;
    const Others others = with(taken, i);
    // A newcomer leaves a block for each of the others to grow into, or it would soon be sent back.
    const int spare = sequences[i].running ? 0 : static_cast<int>(running.size());
    const bool fits = oldest + others.beyond_oldest + spare <= limits.blocks;
    // The others count twice, since their blocks may wait in a slower tier while the oldest's move there.
    const bool slower_tiers_have_room = oldest + 2 * others.in_all + spare <= limits.all_blocks;
    const bool displaces = sequences[0].may_yield && others.in_all <= limits.blocks / 4 && slower_tiers_have_room;
    if (!fits && !displaces) continue;
    running.push_back(i);
    taken = others;
  }
  const bool all_fit = oldest + taken.beyond_oldest <= limits.blocks;
  return {.running = std::move(running), .others = all_fit ? taken.beyond_oldest : taken.in_all};
}

std::vector<int> share_step(std::span<const int> wanted, const ScheduleLimits& limits) {
  std::vector<int> granted(wanted.begin(), wanted.end());
  std::vector<int> prompts;
  int decode_rows = 0;
  for (int i = 0; i < std::ssize(wanted); ++i) {
    if (wanted[i] > 1) {
      prompts.push_back(i);
    } else {
      decode_rows += wanted[i];
    }
  }
  auto waiting = static_cast<int>(prompts.size());
  int budget = limits.rows - decode_rows;
  if (decode_rows > 0) budget = std::min(budget, std::max(limits.busy_rows, waiting));
  // The shortest goes first, so that what it leaves of its share is spread over the others.
  std::ranges::sort(prompts, {}, [&](int i) { return std::pair(wanted[i], i); });
  for (const int i : prompts) {
    granted[i] = std::min(wanted[i], budget / waiting--);
    budget -= granted[i];
  }
  return granted;
}

std::vector<int> share_pass(std::span<const int> wanted, const ScheduleLimits& limits) {
  std::vector<int> prompts(wanted.size());
  if (limits.pass_rows == 0) return prompts;
  std::ranges::replace_copy_if(wanted, prompts.begin(), [&](int ready) { return ready <= limits.busy_rows; }, 0);
  const bool has_short = std::ranges::any_of(prompts, [&](int ready) { return ready > 0 && ready <= limits.rows; });
  ScheduleLimits of_pass = limits;
  if (!has_short) of_pass.rows = limits.pass_rows;
  return share_step(prompts, of_pass);
}

void Turns::choose(std::span<int> granted, bool first_spills) {
  const bool first_is_ready = first_spills && granted[0] != 0;
  const bool both_are_ready = first_is_ready && std::ranges::count(granted.subspan(1), 0) < std::ssize(granted) - 1;
  if (!both_are_ready) {
    lead_ = sign_ = 0;
    return;
  }
  sign_ = lead_ < 0 ? 1 : -1;
  std::ranges::fill(sign_ > 0 ? granted.subspan(1) : granted.first(1), 0);
}

}  // namespace moraine
