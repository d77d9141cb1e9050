#include "engine/schedule/prompt_pass.h"

#include <algorithm>
#include <array>

namespace moraine {

int PromptPass::tokens_of(const Sequence& sequence) const {
  const auto found = std::ranges::find(members_, &sequence, &Member::sequence);
  return found == members_.end() ? 0 : found->tokens;
}

void PromptPass::gather(std::span<Sequence* const> running, std::span<int> wanted, bool first_spills) {
  if (limits_.pass_rows == 0) return;
  // A prompt that shares its steps with a decoder gets `busy_rows` of each, and each may move all the experts.
  constexpr int kFewSteps = 4;
  const bool any_decodes = std::ranges::count(wanted, 1) > 0;
  const int most_in_steps = !is_open() ? limits_.busy_rows : any_decodes ? kFewSteps * limits_.busy_rows : limits_.rows;
  std::vector<int> prompts(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    const auto has_its_start = [&](const Member& member) { return repeats(*running[i], *member.sequence); };
    const bool needs_pass =
        wanted[i] > most_in_steps || (wanted[i] > limits_.busy_rows && std::ranges::any_of(members_, has_its_start));
    if (needs_pass && !running[i]->is_suspect()) prompts[i] = std::exchange(wanted[i], 0);
  }
  const auto is_ready = [](int tokens) { return tokens > 0; };
  if (is_open() || std::ranges::none_of(prompts, is_ready)) return;

  // A sequence that spills and the other prompts have passes in turn.
  const bool spilling_is_ready = first_spills && prompts[0] > 0;
  const bool others_are_ready = std::any_of(prompts.begin() + 1, prompts.end(), is_ready);
  spilling_had_last_ = spilling_is_ready && !(spilling_had_last_ && others_are_ready);
  if (spilling_is_ready && !spilling_had_last_) prompts[0] = 0;
  if (std::exchange(was_broken_, false) || spilling_had_last_) {
    std::fill(std::ranges::find_if(prompts, is_ready) + 1, prompts.end(), 0);
  }

  for (size_t i = 0; i < prompts.size(); ++i) {
    for (size_t earlier = 0; earlier < i && prompts[i] > 0; ++earlier) {
      if (prompts[earlier] > 0 && repeats(*running[i], *running[earlier])) prompts[i] = 0;
    }
  }
  const std::vector<int> granted = share_pass(prompts, limits_);
  for (size_t i = 0; i < granted.size(); ++i) {
    if (granted[i] > 0) members_.push_back({running[i], granted[i]});
  }
  next_part_ = 0;
}

// Whether `sequence` would compute much that it could find in the cache after the other's pass.
bool PromptPass::repeats(const Sequence& sequence, const Sequence& earlier) const {
  return sequence.reusable_tokens(earlier) - kv_.cached(sequence.slot().value()) > limits_.busy_rows;
}

bool PromptPass::has_turn(bool others_are_ready) {
  std::array sides{static_cast<int>(is_open()), static_cast<int>(others_are_ready)};
  turns_.choose(sides, true);
  return sides[0] > 0;
}

void PromptPass::close_if_broken() {
  const auto has_left = [](const Member& member) { return member.sequence->finished() || !member.sequence->slot(); };
  if (std::ranges::none_of(members_, has_left)) return;
  was_broken_ = members_.size() > 1;
  close();
}

}  // namespace moraine
