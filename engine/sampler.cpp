#include "engine/sampler.h"

#include <algorithm>
#include <random>

namespace moraine {
namespace {

uint64_t fresh_seed() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace

Sampler::Sampler(Sampling settings, size_t prompt_tokens)
    : settings_(std::move(settings)),
      seed_(settings_.seed ? *settings_.seed : fresh_seed()),
      prompt_tokens_(prompt_tokens),
      counted_(prompt_tokens) {}

bool Sampler::adjusts_logits() const {
  return settings_.frequency_penalty != 0 || settings_.presence_penalty != 0 || settings_.repeat_penalty != 1 ||
         !settings_.logit_bias.empty();
}

Draw Sampler::next_draw(std::span<const TokenId> sequence) const {
  return {settings_.temperature, settings_.top_k, settings_.top_p, settings_.min_p,
          random_bits(random_bits(seed_, 0), sequence.size() - prompt_tokens_)};
}

TokenId Sampler::choose(std::span<float> logits, std::span<const TokenId> sequence) {
  if (settings_.repeat_penalty != 1) {
    const auto window = settings_.repeat_window < 0
                            ? sequence
                            : sequence.last(std::min<size_t>(settings_.repeat_window, sequence.size()));
    std::vector<bool> penalised(logits.size());
    for (const TokenId token : window) {
      if (penalised[token]) continue;
      penalised[token] = true;
      logits[token] *= logits[token] > 0 ? 1 / settings_.repeat_penalty : settings_.repeat_penalty;
    }
  }
  for (; counted_ < sequence.size(); ++counted_) ++counts_[sequence[counted_]];
  for (const auto& [token, count] : counts_) {
    logits[token] -= settings_.frequency_penalty * static_cast<float>(count) + settings_.presence_penalty;
  }
  for (const auto& [token, bias] : settings_.logit_bias) logits[token] += bias;
  return draw_token(logits, next_draw(sequence));
}

}  // namespace moraine
