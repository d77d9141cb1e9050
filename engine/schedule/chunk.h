#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/ops/sampling.h"
#include "experts/expert_counts.h"
#include "tiers/block.h"

// What StepRunner is given, and what it gives back.
namespace moraine {

// One sequence's part in a step.
struct Chunk {
  int slot = 0;  // in the KV store
  int first_position = 0;
  std::span<const TokenId> tokens;
  int drafts = 0;  // how many of `tokens`, at their end, are guesses. Only a step that does nothing but decode has any
  std::span<const TokenId> text;  // all of the sequence's, of which `tokens` is a part
  std::span<const Place> blocks;  // all of the sequence's, with room for these tokens
  std::vector<Draw> draws;        // a token is sampled after each of the last so many of `tokens`: none, or drafts + 1
  bool wants_logits = false;      // the outputs' logits are copied to the host too
  bool wants_hidden = false;      // every token's hidden state, after the final norm, is copied to the host
  bool wants_scores = false;      // see StepRunner::each_row_of_logits
  bool feeds_drafter = false;     // see StepRunner::hidden_states
  int first_state = 0;            // for an MTP block: the first token's row in EarlierStates::all

  // If given, the only draw is made from logits that this adjusts. It is called once the step has been launched, so a
  // GPU works while it waits for a mask.
  std::function<Adjustment()> adjust;

  bool wants_output() const { return !draws.empty(); }
  bool decodes() const { return draws.size() == tokens.size(); }
};

// The result of one draw. `logits` is valid until the next step.
struct Output {
  TokenId token = 0;
  std::span<float> logits;
  float likelihood = 0;  // of the token; only from a drafter
};

struct StepResult {
  std::vector<Output> outputs;             // for each draw of each chunk
  std::vector<std::vector<float>> hidden;  // [tokens][width], for each chunk that wanted hidden states
  std::vector<int> first_rows;             // of each chunk
  ExpertCounts experts;
  bool decoded = false;     // each row was a sequence's newest token, or a draft
  size_t parts = 0;         // of a pass: how many the slice ran
  double done = 1;          // of a pass: see PassSlice::Part
  bool is_complete = true;  // if not, the pass goes on, and only `experts`, `parts` and `done` are set
};

}  // namespace moraine
