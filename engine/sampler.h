#pragma once

#include <span>
#include <unordered_map>

#include "core/ops/sampling.h"
#include "engine/dry_penalty.h"
#include "engine/generation.h"

namespace moraine {

// One request's sampler. The device does masks, bans, penalties and biases from an Adjustment, and temperature, top-k,
// top-p and min-p from a Draw. Every other setting needs the logits on the host, where choose() applies them all. A
// draw depends only on the seed and on the tokens that came before it, so a seeded request gives the same text however
// it is batched, and whether the host or the device draws. Only the step thread calls it.
class Sampler {
 public:
  // What the request rules out for the next token, besides the settings. A ban gives way if it would leave no token.
  struct Restrictions {
    std::span<const uint64_t> allowed;  // as in TokenFilter; empty for all
    std::span<const TokenId> banned;
  };

  // Only the DRY penalty calls `spelling`.
  Sampler(Sampling settings, size_t prompt_tokens, Spelling spelling = {});

  // Whether the settings change the logits in a way that an Adjustment expresses, and in one that it cannot.
  bool adjusts_logits() const;
  bool needs_host() const;
  // `sequence` is the prompt and what has been generated. The draw is for the token `ahead` tokens after the next.
  Draw next_draw(std::span<const TokenId> sequence, int ahead = 0) const;
  // For the next token. What it points to is valid until the next call.
  Adjustment adjustment(int vocabulary, std::span<const TokenId> sequence, const Restrictions& restrictions);
  // Changes `logits` as the settings ask, and draws. Call it once for each token, since Mirostat learns from each.
  TokenId choose(std::span<float> logits, std::span<const TokenId> sequence, const Restrictions& restrictions);

 private:
  // Whether a cut is asked for that a Draw cannot express.
  bool cuts_on_host() const;
  void list_allowed(int vocabulary, const Restrictions& restrictions);
  void list_edits(std::span<const TokenId> sequence);
  TokenId cut_and_draw(std::span<float> logits, const Draw& draw) const;
  TokenId draw_by_mirostat(std::span<float> logits, const Draw& draw);

  Sampling settings_;
  Spelling spelling_;
  uint64_t seed_;
  size_t prompt_tokens_;
  size_t counted_;                           // tokens of the sequence that counts_ covers or skips
  std::unordered_map<TokenId, int> counts_;  // of generated tokens
  double surprise_limit_;                    // Mirostat's mu, in bits
  std::vector<uint64_t> allowed_;            // of the last Adjustment, as `edits_` are; empty for all
  std::vector<LogitEdit> edits_;
};

}  // namespace moraine
