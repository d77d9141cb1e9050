#include "engine/logprobs.h"

#include <algorithm>
#include <cmath>

namespace moraine {

Logprobs::Logprobs(std::span<const float> logits) : logits_(logits) {
  const float best = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - best);
  normaliser_ = best + static_cast<float>(std::log(sum));
}

// JSON has no infinity or NaN, so what is impossible gets the value that OpenAI reports for it.
TokenLogprob Logprobs::of(TokenId token) const { return {token, std::fmax(logits_[token] - normaliser_, -9999.0F)}; }

std::vector<TokenLogprob> Logprobs::top(int count) const {
  std::vector<TokenLogprob> best;
  for (TokenId token = 0; count > 0 && token < std::ssize(logits_); ++token) {
    if (std::ssize(best) == count && !(logits_[token] > logits_[best.back().id])) continue;
    if (std::ssize(best) == count) best.pop_back();
    const auto worse = [&](const TokenLogprob& other) { return logits_[other.id] < logits_[token]; };
    best.insert(std::ranges::find_if(best, worse), of(token));
  }
  return best;
}

}  // namespace moraine
