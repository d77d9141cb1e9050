#include "engine/models/layers/delta_core.h"

#include <fmt/core.h>

#include "tiers/kv_view.h"

namespace moraine {

DeltaCore::DeltaCore(const LayerBuilder& layer, const Options& options)
    : options_(options),
      epsilon_(layer.model.epsilon),
      rates_(layer.vector("ssm_a", options.value_heads)),
      alpha_bias_(layer.vector("ssm_dt.bias", options.alphas)),
      norm_(layer.vector("ssm_norm.weight", options.rule.value_size)) {
  const int values = options.value_heads * options.rule.value_size;
  output_ = {layer, options.output, values, layer.model.shape.width};
  const int qkv = 2 * options.rule.key_heads * options.rule.key_size + values;
  state_ = layer.model.add_state(static_cast<size_t>(values) * options.rule.key_size,
                                 {qkv, options.alphas, options.value_heads});
}

void DeltaCore::run(const Step& step, Rows out, const Inputs& inputs, float scale) const {
  DeltaRule rule = options_.rule;
  rule.out = inputs.mixed;
  rule.qkv = inputs.qkv;
  rule.alpha = inputs.alpha;
  rule.beta = inputs.beta;
  rule.rates = floats(rates_);
  rule.alpha_bias = floats(alpha_bias_);
  rule.state = step.kv.state(state_);
  run_stateful(step, rule);

  const Rows heads{inputs.mixed.data, inputs.mixed.count * options_.value_heads, rule.value_size};
  step.backend.run(ops::RmsNorm{heads, heads, floats(norm_), epsilon_});
  if (options_.sigmoid_gate) {
    step.backend.run(ops::ApplyGates{inputs.mixed, inputs.gate});
  } else {
    step.backend.run(ops::Activate{inputs.gate, inputs.mixed, {}});
  }
  const Rows gated = options_.sigmoid_gate ? inputs.mixed : inputs.gate;
  project(step, gated, {output_.added_to(out, scale)});
}

DeltaCore::Options read_ssm_sizes(const Hyperparameters& keys) {
  const auto multiple = [&](std::string_view key, int lowest, int highest, int of) {
    const int value = keys.count(key, lowest, highest);
    if (value % of != 0) keys.reject(key, fmt::format("is {}, expected a multiple of {}", value, of));
    return value;
  };
  DeltaCore::Options sizes;
  sizes.rule.key_heads = keys.count("ssm.group_count", 1, 256);
  sizes.rule.key_size = multiple("ssm.state_size", 16, DeltaRule::kMaxSize, 16);
  const int heads = multiple("ssm.time_step_rank", 1, 256, sizes.rule.key_heads);
  sizes.rule.value_size = multiple("ssm.inner_size", 16, heads * DeltaRule::kMaxSize, 16 * heads) / heads;
  sizes.value_heads = sizes.alphas = heads;
  sizes.output = "ssm_out";
  return sizes;
}

}  // namespace moraine
