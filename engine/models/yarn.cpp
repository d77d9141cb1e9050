#include "engine/models/yarn.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "core/ascii.h"
#include "core/error.h"
#include "core/log.h"

namespace moraine {
namespace {

constexpr float kUsualBetaFast = 32;

// The words of the keys that name a model and its ancestors, in lower case, each between single spaces.
std::string name_words(const Metadata& metadata) {
  std::string words = " ";
  for (const std::string_view key : {"name", "basename", "finetune", "version", "base_model.0.name",
                                     "base_model.0.repo_url", "source.url", "source.repo_url", "repo_url", "url"}) {
    const auto* text = std::get_if<std::string>(metadata.find_any(fmt::format("general.{}", key)));
    if (text == nullptr) continue;
    for (const char c : ascii::lower(*text) + ' ') {
      if (ascii::is_digit(c) || (c >= 'a' && c <= 'z')) {
        words += c;
      } else if (words.back() != ' ') {
        words += ' ';
      }
    }
  }
  return words;
}

// Converters used to leave beta_fast out. That matters only for Kimi K2, whose releases differ in it.
float unstated_beta_fast(const Metadata& metadata) {
  const auto* pre_tokenizer = std::get_if<std::string>(metadata.find_any("tokenizer.ggml.pre"));
  if (pre_tokenizer == nullptr || *pre_tokenizer != "kimi-k2") return kUsualBetaFast;

  const std::string words = name_words(metadata);
  const auto says = [&](std::string_view phrase) { return words.find(phrase) != std::string::npos; };
  if (says(" k2 5 ") || says(" k25 ")) return kUsualBetaFast;  // First, since K2.5 may name K2 as its base.
  if (says(" k2 instruct ") || says(" 0905 ")) return 1;

  const float guess = says(" k2 thinking ") || says(" k2 base ") ? 1 : kUsualBetaFast;
  log::warning(
      "{}: key '{}.rope.scaling.yarn_beta_fast' is missing, and the file's names do not settle it: using {}. "
      "Kimi-K2-Instruct and 0905 need 1, and K2.5 needs 32; a newer conversion of the model has the key",
      quote(metadata.source()), metadata.get<std::string>("general.architecture"), guess);
  return guess;
}

// The converter stores either of two settings under this key: `attn_factor`, which multiplies YaRN's magnitude, or
// `attention_factor`, which replaces it. It is read as the first, and only at the values that models give the first.
float read_attention_factor(const Hyperparameters& keys, float magnitude) {
  constexpr std::string_view kKey = "rope.scaling.yarn_attn_factor";
  const float factor = keys.positive(kKey, 1);
  if (std::abs(factor * magnitude - 1) < 1e-3F) return factor;
  if (factor != 1) {
    keys.reject(kKey, fmt::format("is {}, expected 1 or {}: the file does not tell whether it multiplies YaRN's "
                                  "magnitude of {} or replaces it. State the multiplier as rope.scaling.attn_factor",
                                  factor, 1 / magnitude, magnitude));
  }
  if (keys.has(kKey)) {
    log::warning("{}: {} = 1 is taken to multiply YaRN's magnitude of {}, not to replace it",
                 quote(keys.metadata().source()), kKey, magnitude);
  }
  return 1;
}

}  // namespace

float rope_scaling_factor(const Hyperparameters& keys) {
  return keys.positive("rope.scaling.factor", keys.positive("rope.scale_linear", 1));
}

float yarn_factor(const Hyperparameters& keys) {
  return keys.text("rope.scaling.type", "") == "yarn" ? std::max(rope_scaling_factor(keys), 1.0F) : 1;
}

// The betas' shorter keys are Ollama's.
Yarn::Yarn(ModelBuilder& model, bool rounds)
    : factor(rope_scaling_factor(model.keys)),
      original_context(
          model.keys.count("rope.scaling.original_context_length", 1, INT32_MAX, model.shape.trained_context)),
      beta_fast(model.keys.positive("rope.scaling.yarn_beta_fast", model.keys.positive("rope.scaling.beta_fast", 0))),
      beta_slow(model.keys.positive("rope.scaling.yarn_beta_slow", model.keys.positive("rope.scaling.beta_slow", 1))),
      rounds_ramp(model.keys.flag("rope.scaling.yarn_truncate", rounds)) {
  attention_factor = read_attention_factor(model.keys, magnitude());
  if (beta_fast == 0) {
    beta_fast = unstated_beta_fast(model.keys.metadata());
    if (beta_fast != kUsualBetaFast) model.revise_kv();
  }
  if (attention_factor != 1 || rounds_ramp != rounds || model.keys.has("rope.scaling.beta_fast")) model.revise_kv();
}

void Yarn::apply(std::span<float> frequencies, double base) const {
  const auto dims = static_cast<double>(2 * frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return dims * std::log(original_context / (2 * std::numbers::pi * times)) / (2 * std::log(base));
  };
  const double fast = pair_that_turns(beta_fast);
  const double slow = pair_that_turns(beta_slow);
  const double first = std::max(0.0, rounds_ramp ? std::floor(fast) : fast);
  const double last = std::min(dims - 1, rounds_ramp ? std::ceil(slow) : slow);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double slowed = std::clamp((static_cast<double>(i) - first) / std::max(last - first, 0.001), 0.0, 1.0);
    frequencies[i] *= static_cast<float>(1 - slowed + slowed / factor);
  }
}

float Yarn::magnitude() const { return 1 + 0.1F * std::log(std::max(factor, 1.0F)); }

}  // namespace moraine
