#pragma once

#include <span>
#include <unordered_map>

#include "core/sampling.h"
#include "engine/generation.h"

namespace moraine {

// One request's way of choosing tokens. A draw depends only on the seed and on how many tokens came before it, so a
// seeded request gives the same text however it is batched, and on whichever side it is drawn.
class Sampler {
 public:
  Sampler(Sampling settings, size_t prompt_tokens);

  // Whether logits must be changed on the host before a draw. If not, the device draws alone.
  bool adjusts_logits() const;

  // `sequence` is the prompt and what has been generated.
  Draw next_draw(std::span<const TokenId> sequence) const;
  // Applies the penalties and the bias to `logits`, and draws.
  TokenId choose(std::span<float> logits, std::span<const TokenId> sequence);

 private:
  Sampling settings_;
  uint64_t seed_;
  size_t prompt_tokens_;
  size_t counted_;                           // tokens of the sequence that counts_ covers or skips
  std::unordered_map<TokenId, int> counts_;  // of generated tokens
};

}  // namespace moraine
