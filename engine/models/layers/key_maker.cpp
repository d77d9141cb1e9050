#include "engine/models/layers/key_maker.h"

#include <fmt/core.h>

#include "tiers/kv_view.h"

namespace moraine {

KeyMaker::KeyMaker(const LayerBuilder& layer, const KeyMakerOptions& options)
    : ratio_(options.ratio), epsilon_(layer.model.epsilon) {
  ModelBuilder& model = layer.model;
  const bool pools = ratio_ > 1 && options.pooled_input == 0;
  const bool weighs = pools && !options.pooling.empty();
  const bool overlaps =
      weighs && options.has_ape && model.weights.rows_of(layer.name(options.projection + ".weight")) > options.size;
  const int width = (overlaps ? 2 : 1) * options.size;
  values_ = {layer, options.projection, options.pooled_input > 0 ? options.pooled_input : model.shape.width, width};
  if (!options.layer_norm.empty()) {
    layer_norm_ = layer.vector(options.layer_norm + ".weight", width);
    layer_norm_bias_ = layer.vector(options.layer_norm + ".bias", width);
    layer_norm_epsilon_ = model.keys.positive("attention.layer_norm_epsilon", 1e-6F);
  }
  if (pools) span_ = (overlaps ? 2 : 1) * ratio_;
  if (pools) tails_[0] = model.add_state(static_cast<size_t>(span_) * width, {width});
  if (weighs) {
    scores_ = {layer, options.pooling + "gate", model.shape.width, width};
    if (options.has_ape) score_bias_ = model.weights.table(layer.name(options.pooling + "ape.weight"), width, ratio_);
    tails_[1] = model.add_state(static_cast<size_t>(span_) * width, {width});
  }
  if (!options.rms_norm.empty()) rms_norm_ = layer.vector(options.rms_norm + ".weight", options.size);
  cache_ = model.add_paged({.kv_heads = 1,
                            .head_size = options.size,
                            .latent_values = options.size,
                            .ratio = ratio_,
                            .key_block = options.key_block});
  temporaries_ = {model, {width, scores_.outputs(), pools ? options.size : 0}, options.scratch_start};
}

std::array<Projection, 2> KeyMaker::projections(const Step& step) const {
  const auto [values, scores, pooled] = temporaries_.in(step);
  return {values_.into(values), scores_.into(scores)};
}

void KeyMaker::store(const Step& step, const Rope& rope, const std::function<void(Rows)>& use_keys) const {
  const auto [values, scores, pooled] = temporaries_.in(step);
  if (layer_norm_ != nullptr) {
    step.backend.run(ops::LayerNorm{values, floats(layer_norm_), floats(layer_norm_bias_), layer_norm_epsilon_});
  }
  if (span_ > 0) {
    const Compression compression{.out = pooled,
                                  .values = {values, step.kv.state(tails_[0]), span_},
                                  .scores = {scores, step.kv.state(tails_[1]), span_},
                                  .score_bias = floats(score_bias_),
                                  .ratio = ratio_};
    run_stateful(step, compression);
  }
  const Rows keys = span_ > 0 ? pooled : values;
  if (use_keys) {
    step.backend.run(ops::RmsNorm{keys, keys, floats(rms_norm_), epsilon_});
    use_keys(keys);
  }
  step.kv.store(step.batch, cache_,
                {.k = keys, .k_norm = use_keys ? nullptr : floats(rms_norm_), .epsilon = epsilon_, .rope = rope});
}

int read_pool_ratio(const Hyperparameters& keys, std::string_view key, int layer, int lowest) {
  const double ratio = keys.of_layer(key, layer);
  for (int allowed = lowest; allowed <= 512; allowed *= 2) {
    if (ratio == allowed) return allowed;
  }
  if (ratio != 0)
    keys.reject(key, fmt::format("holds a ratio that is neither 0 nor a power of two from {} to 512", lowest));
  return 0;
}

KeyMakerOptions compressor_options(const std::string& stem, int size, int ratio) {
  return {.size = size, .ratio = ratio, .projection = stem + "kv", .pooling = stem, .rms_norm = stem + "norm"};
}

}  // namespace moraine
