#include "experts/vram/cache_policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/check.h"

namespace moraine {
namespace {

const float kKept = std::exp2(-CachePolicy::kFading);  // of a score, after one token
const float kFullMemory = 1 / (1 - kKept);             // in faded tokens

// The lead in score, times the slope, that is worth an upload. With one fresh use worth 1, an expert that was just
// missed replaces only one that has been idle for a half-life or more.
constexpr float kWorthAnUpload = 0.55F;
constexpr float kFloor = 1e-12F;           // keeps idle scores from becoming subnormal, which is slow
constexpr float kMostPopularity = 131072;  // a layer's is halved when it sums to this, so that it follows slow drift

float sum(std::span<const float> values) { return std::reduce(values.begin(), values.end()); }

}  // namespace

CachePolicy::CachePolicy(const std::vector<Layer>& layers, int experts_per_token, Popularity past)
    : popularity_(std::move(past)) {
  popularity_.resize(layers.size());
  for (size_t l = 0; l < layers.size(); ++l) {
    std::vector<float>& popularity = popularity_[l];
    popularity.resize(layers[l].experts);
    State& state = layers_.emplace_back(State{layers[l].expert_bytes, std::vector<int>(layers[l].experts),
                                              std::vector<uint8_t>(layers[l].experts), popularity});
    state.fixed = layers[l].fixed;
    std::iota(state.occupants.begin(), state.occupants.end(), 0);
    std::ranges::sort(state.occupants, {}, [&](int expert) { return std::pair(-popularity[expert], expert); });
    state.occupants.resize(layers[l].slots);
    for (const int expert : state.occupants) state.cached[expert] = 1;

    const float tokens = sum(popularity) / static_cast<float>(experts_per_token);
    state.tokens = std::min(tokens, kFullMemory);
    for (float& score : state.scores) score *= tokens > kFullMemory ? kFullMemory / tokens : 1;
  }
}

// Before the new uses are added, they test the old scores as a prediction. A score divided by the faded count of tokens
// estimates an expert's uses a step, so covariance / variance is the slope of the actual uses on that estimate.
void CachePolicy::observe_decode(int layer, std::span<const float> uses) {
  State& state = layers_[layer];
  if (state.tokens >= 1) {
    const float mean = sum(state.scores) / static_cast<float>(uses.size());
    float covariance = 0;
    float variance = 0;
    for (size_t expert = 0; expert < uses.size(); ++expert) {
      const float deviation = state.scores[expert] - mean;
      covariance += deviation * uses[expert];
      variance += deviation * deviation;
    }
    state.covariance = kKept * state.covariance + covariance;
    state.variance = kKept * state.variance + variance / state.tokens;
  }
  add(layer, uses, kKept);
}

void CachePolicy::observe_prompt(int layer, std::span<const float> heat, int tokens) {
  add(layer, heat, std::exp2(-std::min(kFading * static_cast<float>(tokens), 32.0F)));
}

void CachePolicy::add(int layer, std::span<const float> heat, float kept) {
  State& state = layers_[layer];
  std::vector<float>& popularity = popularity_[layer];
  const float popularity_kept = sum(popularity) < kMostPopularity ? 1 : 0.5F;
  for (size_t expert = 0; expert < heat.size(); ++expert) {
    state.scores[expert] = kept * state.scores[expert] + heat[expert] + kFloor;
    popularity[expert] = popularity_kept * popularity[expert] + heat[expert] + kFloor;
  }
  state.tokens = kept * state.tokens + (1 - kept) * kFullMemory;
}

// How much of a lead in score shows in the next step's uses, at most 1. It pools all layers, since one layer's few uses
// say little.
float CachePolicy::slope() const {
  float covariance = 0;
  float variance = 0;
  for (const State& state : layers_) {
    covariance += state.covariance;
    variance += state.variance;
  }
  return variance > 0 ? std::min(covariance / variance, 1.0F) : 1;
}

// Pairs the hottest absent experts with the coldest slots.
void CachePolicy::collect_offers(int layer, float least_lead, std::vector<Offer>& offers) const {
  const State& state = layers_[layer];
  const std::span<const int> movable = std::span(state.occupants).subspan(state.fixed);
  if (movable.empty()) return;
  const auto score = [&](int expert) {
    return expert == kEmpty ? -INFINITY : expert == kLent ? INFINITY : state.scores[expert];
  };
  const float coldest = score(std::ranges::min(movable, {}, score));
  std::vector<int> wanted;
  for (int expert = 0; expert < std::ssize(state.scores); ++expert) {
    if (state.scores[expert] - coldest > least_lead && state.cached[expert] == 0) wanted.push_back(expert);
  }
  if (wanted.empty()) return;
  std::ranges::sort(wanted, std::greater(), score);
  std::vector<int> slots(movable.size());
  std::iota(slots.begin(), slots.end(), state.fixed);
  const ptrdiff_t pairs = std::min(std::ssize(wanted), std::ssize(slots));
  std::ranges::partial_sort(slots, slots.begin() + pairs, {}, [&](int slot) { return score(state.occupants[slot]); });
  for (ptrdiff_t i = 0; i < pairs; ++i) {
    const int evicted = state.occupants[slots[i]];
    const float lead = score(wanted[i]) - score(evicted);
    if (lead > least_lead) offers.push_back({lead, {layer, wanted[i], slots[i], evicted}});
  }
}

std::vector<CachePolicy::Move> CachePolicy::choose(uint64_t budget) {
  const float least_lead = kWorthAnUpload / std::max(slope(), 1e-6F);
  std::vector<Offer> offers;
  for (int layer = 0; layer < std::ssize(layers_); ++layer) collect_offers(layer, least_lead, offers);
  std::ranges::sort(offers, std::greater(), &Offer::lead);

  std::vector<Move> moves;
  for (const auto& [lead, move] : offers) {
    State& state = layers_[move.layer];
    if (state.expert_bytes > budget && !moves.empty()) break;
    budget -= std::min(budget, state.expert_bytes);
    if (move.evicted != kEmpty) state.cached[move.evicted] = 0;
    state.cached[move.expert] = 1;
    state.occupants[move.slot] = move.expert;
    moves.push_back(move);
  }
  std::ranges::sort(moves, {}, &Move::layer);
  return moves;
}

void CachePolicy::abandon(const Move& move) {
  layers_[move.layer].cached[move.expert] = 0;
  layers_[move.layer].occupants[move.slot] = kEmpty;
}

int CachePolicy::lend(int layer, int slot) {
  State& state = layers_[layer];
  MORAINE_CHECK(slot >= state.fixed, "slot {} of layer {} holds an expert that the host lacks", slot, layer);
  const int expert = std::exchange(state.occupants[slot], kLent);
  if (expert >= 0) state.cached[expert] = 0;
  return expert;
}

void CachePolicy::check_invariants() const {
  for (const State& state : layers_) {
    std::vector<int> slots_held(state.cached.size());
    for (const int expert : state.occupants) {
      if (expert >= 0) ++slots_held.at(expert);
    }
    for (size_t expert = 0; expert < slots_held.size(); ++expert) {
      MORAINE_CHECK(slots_held[expert] == state.cached[expert], "expert {} holds {} slots", expert, slots_held[expert]);
      MORAINE_CHECK(std::isfinite(state.scores[expert]), "expert {} has no finite score", expert);
    }
  }
}

}  // namespace moraine
