#include "core/ops/sampling.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <vector>

namespace moraine {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

// Gumbel noise lies within [-2.9, 16.7], so a scaled logit further than this below the best cannot be drawn.
constexpr float kNoiseRange = 20;
// Even a million scaled logits this far below the best add up to less than a float's precision.
constexpr float kNegligible = 32;

TokenId largest(std::span<const float> logits) {
  TokenId best = 0;
  float best_logit = kLowest;
  for (size_t i = 0; i < logits.size(); ++i) {
    if (logits[i] > best_logit) [[unlikely]] {
      best_logit = logits[i];
      best = static_cast<TokenId>(i);
    }
  }
  return best;
}

// The smallest logit that top-p keeps, found in linear time without sorting. Each round partitions the candidates
// around their median. If the upper half holds the probability that is still wanted, the cut lies there. Otherwise that
// half is kept whole, and the search goes on in the lower one. Reorders `kept`.
float nucleus_floor(std::vector<float>& kept, float best, const Draw& draw) {
  const auto mass = [&](auto first, auto last) {
    double sum = 0;
    for (; first != last; ++first) sum += std::exp((*first - best) / draw.temperature);
    return sum;
  };
  auto first = kept.begin();
  auto last = kept.end();
  double wanted = draw.top_p * mass(first, last);
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, std::greater<>());
    if (const double upper = mass(first, middle); upper >= wanted) {
      last = middle;
    } else {
      wanted -= upper;
      first = middle;
    }
  }
  return *first;
}

// The smallest logit that top_k and top_p keep.
float rank_floor(std::span<const float> logits, float best, const Draw& draw) {
  if (draw.top_k <= 0 && draw.top_p >= 1) return kLowest;
  float floor = best - kNegligible * draw.temperature;
  std::vector<float> kept;
  std::copy_if(logits.begin(), logits.end(), std::back_inserter(kept), [&](float logit) { return logit >= floor; });
  if (draw.top_k > 0 && static_cast<size_t>(draw.top_k) < kept.size()) {
    std::nth_element(kept.begin(), kept.begin() + draw.top_k - 1, kept.end(), std::greater<>());
    floor = kept[draw.top_k - 1];
    std::erase_if(kept, [&](float logit) { return logit < floor; });
  }
  return draw.top_p < 1 ? nucleus_floor(kept, best, draw) : floor;
}

}  // namespace

void adjust_logits(std::span<float> logits, const Adjustment& adjustment) {
  for (const LogitEdit& edit : std::span(adjustment.edits, adjustment.edit_count)) {
    logits[edit.token] = edit.apply(logits[edit.token]);
  }
  for (size_t first = 0; adjustment.allowed != nullptr && first < logits.size(); first += 64) {
    const std::span<float> part = logits.subspan(first, std::min<size_t>(64, logits.size() - first));
    const uint64_t allowed = adjustment.allowed[first / 64];
    if (allowed == 0) {
      std::ranges::fill(part, -INFINITY);
      continue;
    }
    for (uint64_t banned = ~allowed; banned != 0; banned &= banned - 1) {
      if (const size_t at = std::countr_zero(banned); at < part.size()) part[at] = -INFINITY;
    }
  }
}

TokenId draw_token(std::span<const float> logits, const Draw& draw) {
  TokenId chosen = largest(logits);
  const float best = logits[chosen];
  if (draw.temperature <= 0 || !std::isfinite(best)) return chosen;

  const float reach = draw.min_p > 0 ? std::min(kNoiseRange, -std::log(std::min(draw.min_p, 1.0F))) : kNoiseRange;
  const float floor = std::max(rank_floor(logits, best, draw), best - reach * draw.temperature);
  float chosen_score = kLowest;
  for (TokenId token = 0; static_cast<size_t>(token) < logits.size(); ++token) {
    if (!(logits[token] >= floor)) continue;
    const float scaled = (logits[token] - best) / draw.temperature;
    // Gumbel noise is below 4.7 when its uniform is below 0.99, which spares nearly all of the logarithms.
    if (scaled + 4.7F < chosen_score && random_uniform(draw.key, token) < 0.99F) continue;
    if (const float score = scaled + gumbel(draw.key, token); score > chosen_score) {
      chosen_score = score;
      chosen = token;
    }
  }
  return chosen;
}

}  // namespace moraine
