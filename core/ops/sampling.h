#pragma once

#include <cmath>
#include <span>

#include "core/host_device.h"

namespace moraine {

// How one token is drawn from a row of logits.
//
// Logits are divided by the temperature. top_k then keeps the k largest; top_p keeps the fewest of those whose share of
// their probability reaches it; min_p keeps those at least that fraction as likely as the best. A tie with a kept logit
// is kept. The token is the kept one with the largest scaled logit plus gumbel(key, id). This Gumbel-max trick draws
// from the softmax with no sorting and no generator state, and so in the same way on every device. Equal scores go to
// the lowest id.
struct Draw {
  float temperature = 0;  // 0 takes the largest logit
  int32_t top_k = 0;      // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  uint64_t key = 0;  // the random seed; differs from one draw to the next
};

// What penalties and a bias do to one token's logit.
struct LogitEdit {
  TokenId token = 0;
  float repeat_penalty = 1;  // divides a positive logit, and multiplies any other
  float shift = 0;           // is added then

  MORAINE_HD float apply(float logit) const {
    return fmaf(logit, logit > 0 ? 1 / repeat_penalty : repeat_penalty, shift);
  }
};

// What is done to a row of logits before its draw.
struct Adjustment {
  // If not null, a bit for each token, the lowest first. A token whose bit is clear gets minus infinity.
  const uint64_t* allowed = nullptr;
  const LogitEdit* edits = nullptr;  // of different tokens
  int edit_count = 0;

  MORAINE_HD bool allows(TokenId token) const {
    return allowed == nullptr || (allowed[token / 64] >> (token % 64) & 1U) != 0;
  }
};

// The CPU's implementation of an Adjustment.
void adjust_logits(std::span<float> logits, const Adjustment& adjustment);

// The finaliser of SplitMix64 (Steele, Lea and Flood), applied to element `index` of the stream `key`.
MORAINE_HD uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t z = key + (index + 1) * 0x9e3779b97f4a7c15ULL;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
  return z ^ (z >> 31);
}

// Strictly between 0 and 1.
MORAINE_HD float random_uniform(uint64_t key, TokenId token) {
  return (static_cast<float>(random_bits(key, static_cast<uint64_t>(token)) >> 41) + 0.5F) * 0x1p-23F;
}

MORAINE_HD float gumbel(uint64_t key, TokenId token) { return -logf(-logf(random_uniform(key, token))); }

// The CPU's implementation of a Draw. Returns a valid index even when the logits are NaN or all minus infinity.
TokenId draw_token(std::span<const float> logits, const Draw& draw);

}  // namespace moraine
