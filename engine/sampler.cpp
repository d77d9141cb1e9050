#include "engine/sampler.h"

#include <algorithm>
#include <limits>
#include <random>

#include "engine/candidates.h"

namespace moraine {
namespace {

uint64_t fresh_seed() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

// Clears the bits of `tokens` in `allowed`, or with `keeps` all others, unless that leaves no token.
void narrow(std::vector<uint64_t>& allowed, std::span<const TokenId> tokens, bool keeps) {
  if (tokens.empty()) return;
  std::vector<uint64_t> narrowed(allowed.size());
  for (const TokenId token : tokens) narrowed[token / 64] |= uint64_t{1} << (token % 64);
  for (size_t i = 0; i < allowed.size(); ++i) narrowed[i] = allowed[i] & (keeps ? narrowed[i] : ~narrowed[i]);
  if (std::ranges::any_of(narrowed, [](uint64_t word) { return word != 0; })) allowed = std::move(narrowed);
}

}  // namespace

Sampler::Sampler(Sampling settings, size_t prompt_tokens, Spelling spelling)
    : settings_(std::move(settings)),
      spelling_(std::move(spelling)),
      seed_(settings_.seed ? *settings_.seed : fresh_seed()),
      prompt_tokens_(prompt_tokens),
      counted_(prompt_tokens),
      surprise_limit_(2 * settings_.mirostat.tau) {}

bool Sampler::cuts_on_host() const {
  return settings_.typical_p < 1 || settings_.top_n_sigma > 0 || settings_.xtc.probability > 0;
}

bool Sampler::adjusts_logits() const {
  const bool penalises =
      settings_.frequency_penalty != 0 || settings_.presence_penalty != 0 || settings_.repeat_penalty != 1;
  const bool bans = !settings_.banned_tokens.empty() || !settings_.allowed_tokens.empty();
  return penalises || bans || !settings_.logit_bias.empty();
}

bool Sampler::needs_host() const {
  return settings_.dry.multiplier != 0 || cuts_on_host() || settings_.mirostat.version != 0;
}

Draw Sampler::next_draw(std::span<const TokenId> sequence, int ahead) const {
  return {settings_.temperature, settings_.top_k, settings_.top_p, settings_.min_p,
          random_bits(random_bits(seed_, 0), sequence.size() + ahead - prompt_tokens_)};
}

Adjustment Sampler::adjustment(int vocabulary, std::span<const TokenId> sequence, const Restrictions& restrictions) {
  list_allowed(vocabulary, restrictions);
  list_edits(sequence);
  return {allowed_.empty() ? nullptr : allowed_.data(), edits_.data(), static_cast<int>(edits_.size())};
}

TokenId Sampler::choose(std::span<float> logits, std::span<const TokenId> sequence, const Restrictions& restrictions) {
  adjust_logits(logits, adjustment(static_cast<int>(logits.size()), sequence, restrictions));
  apply_dry_penalty(logits, sequence, settings_.dry, spelling_);
  const Draw draw = next_draw(sequence);
  if (settings_.mirostat.version != 0) return draw_by_mirostat(logits, draw);
  return cuts_on_host() ? cut_and_draw(logits, draw) : draw_token(logits, draw);
}

void Sampler::list_allowed(int vocabulary, const Restrictions& restrictions) {
  allowed_.assign(restrictions.allowed.begin(), restrictions.allowed.end());
  const bool bans =
      !restrictions.banned.empty() || !settings_.banned_tokens.empty() || !settings_.allowed_tokens.empty();
  if (allowed_.empty() && !bans) return;
  allowed_.resize(ceil_div(vocabulary, 64), allowed_.empty() ? UINT64_MAX : 0);
  allowed_.back() &= UINT64_MAX >> (64 * allowed_.size() - vocabulary);
  narrow(allowed_, restrictions.banned, /*keeps=*/false);
  narrow(allowed_, settings_.allowed_tokens, /*keeps=*/true);
  narrow(allowed_, settings_.banned_tokens, /*keeps=*/false);
}

void Sampler::list_edits(std::span<const TokenId> sequence) {
  edits_.clear();
  std::vector<int> places;  // by token: one more than its edit's index, or 0
  const auto edit_of = [&](TokenId token) -> LogitEdit& {
    if (token >= std::ssize(places)) places.resize(token + 1);
    if (places[token] == 0) {
      edits_.push_back({token});
      places[token] = static_cast<int>(edits_.size());
    }
    return edits_[places[token] - 1];
  };
  if (settings_.repeat_penalty != 1) {
    const size_t window = settings_.repeat_window < 0 ? sequence.size() : settings_.repeat_window;
    for (const TokenId token : sequence.last(std::min(window, sequence.size()))) {
      edit_of(token).repeat_penalty = settings_.repeat_penalty;
    }
  }
  if (settings_.frequency_penalty != 0 || settings_.presence_penalty != 0) {
    for (; counted_ < sequence.size(); ++counted_) ++counts_[sequence[counted_]];
    for (const auto& [token, count] : counts_) {
      edit_of(token).shift = -(settings_.frequency_penalty * static_cast<float>(count) + settings_.presence_penalty);
    }
  }
  for (const auto& [token, bias] : settings_.logit_bias) edit_of(token).shift += bias;
}

TokenId Sampler::cut_and_draw(std::span<float> logits, const Draw& draw) const {
  Candidates candidates(logits);
  if (candidates.empty()) return draw_token(logits, draw);
  // typical_p and XTC can remove the likeliest token, so a greedy draw needs the other cuts too.
  const float temperature = draw.temperature > 0 ? draw.temperature : 1;
  candidates.keep_within_sigmas(settings_.top_n_sigma);
  candidates.keep_top_k(draw.top_k);
  candidates.keep_typical(settings_.typical_p);
  candidates.keep_top_p(draw.top_p, temperature);
  candidates.keep_min_p(draw.min_p, temperature);
  const float coin = random_uniform(~draw.key, 0);  // from a stream apart from the tokens' noise
  if (coin < settings_.xtc.probability) candidates.exclude_top_choices(settings_.xtc.threshold);
  candidates.mask(logits);
  return draw_token(logits, {.temperature = draw.temperature, .key = draw.key});
}

TokenId Sampler::draw_by_mirostat(std::span<float> logits, const Draw& draw) {
  const Sampling::Mirostat& mirostat = settings_.mirostat;
  Candidates candidates(logits);
  if (candidates.empty() || draw.temperature <= 0) return draw_token(logits, {});
  if (mirostat.version == 1) {
    candidates.keep_by_zipf(surprise_limit_, draw.temperature);
  } else {
    candidates.keep_by_surprise(surprise_limit_, draw.temperature);
  }
  candidates.mask(logits);
  const TokenId token = draw_token(logits, {.temperature = draw.temperature, .key = draw.key});
  surprise_limit_ -= mirostat.eta * (candidates.surprise(logits[token], draw.temperature) - mirostat.tau);
  return token;
}

}  // namespace moraine
