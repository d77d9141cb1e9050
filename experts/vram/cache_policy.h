#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace moraine {

// By layer and expert: how much each has been used, over thousands of tokens.
using Popularity = std::vector<std::vector<float>>;

// Decides which experts deserve the slots of the cache in VRAM. The caller, ExpertCache, moves the bytes.
//
// An expert's *score* is its uses, each fading with a half-life of 12 tokens. It replaces the layer's coldest cached
// expert when its *lead*, the difference of their scores, is worth an upload. How much of a lead is real is learnt as
// well, as the *slope* of a regression of next uses on scores: near 1 for a trained model, and 0 for uniform routing,
// where nothing is then uploaded.
class CachePolicy {
 public:
  static constexpr float kFading = 1.0F / 12;  // halvings a token
  static constexpr int kEmpty = -1;
  static constexpr int kLent = -2;  // the slot's memory has another use for now

  struct Layer {
    int experts;
    int slots;
    uint64_t expert_bytes;
    int fixed = 0;  // so many of the first slots keep the experts that they start with
  };
  struct Move {
    int layer;
    int expert;
    int slot;
    int evicted;  // or kEmpty
  };

  // The slots start with the most popular experts, the first slots with the very most. `past` may be empty.
  CachePolicy(const std::vector<Layer>& layers, int experts_per_token, Popularity past);

  // The expert in each of the layer's slots, or kEmpty or kLent.
  std::span<const int> occupants(int layer) const { return layers_[layer].occupants; }
  const Popularity& popularity() const { return popularity_; }

  // Takes in a decode step. `uses` counts its routes by expert.
  void observe_decode(int layer, std::span<const float> uses);
  // Takes in a prefill chunk of `tokens` tokens, whose uses have faded to `heat` by its end.
  void observe_prompt(int layer, std::span<const float> heat, int tokens);

  // The moves with the largest leads that together upload at most `budget` bytes, or the single best if that alone is
  // more. They are sorted by layer, and the policy counts them as made.
  std::vector<Move> choose(uint64_t budget);
  // The move failed, and has left its slot empty.
  void abandon(const Move& move);

  // Takes a slot out of use, and returns what it held.
  int lend(int layer, int slot);
  // A lent slot is back, and empty.
  void take_back(int layer, int slot) { layers_[layer].occupants[slot] = kEmpty; }

  // No expert has two slots, and the cached experts are exactly the slots' occupants.
  void check_invariants() const;

 private:
  struct State {
    uint64_t expert_bytes = 0;
    std::vector<int> occupants;
    std::vector<uint8_t> cached;  // by expert
    std::vector<float> scores;    // by expert
    float tokens = 0;             // the tokens observed, faded as the scores are
    float covariance = 0;         // this and `variance` are faded sums for slope()
    float variance = 0;
    int fixed = 0;
  };
  struct Offer {
    float lead;
    Move move;
  };

  void add(int layer, std::span<const float> heat, float kept);
  float slope() const;
  void collect_offers(int layer, float least_lead, std::vector<Offer>& offers) const;

  std::vector<State> layers_;
  Popularity popularity_;
};

}  // namespace moraine
