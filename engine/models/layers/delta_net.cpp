#include "engine/models/layers/delta_net.h"

#include "engine/models/layers/convolution.h"
#include "engine/models/layers/delta_core.h"

namespace moraine {
namespace {

class DeltaNet final : public Branch {
 public:
  DeltaNet(const LayerBuilder& layer, const DeltaNetOptions& options) {
    ModelBuilder& model = layer.model;
    DeltaCore::Options core = read_ssm_sizes(model.keys);
    core.rule.tiled = options.tiled;
    core.sigmoid_gate = options.sigmoid_gate;
    rule_ = core.rule;
    value_heads_ = core.value_heads;
    const int values = value_heads_ * rule_.value_size;
    const int channels = 2 * rule_.key_heads * rule_.key_size + values;
    take_inputs(layer, channels, values);
    take_rates(layer);
    convolution_ = {layer, "ssm_conv1d", channels, {}};
    core_ = {layer, core};
    temporaries_ = {model, {channels, channels, values, values, value_heads_, value_heads_}};
  }

  // Projects x to [q | k | v], an output gate, and each value head's decay (alpha) and write strength (beta). The
  // convolution mixes [q | k | v] over the last few tokens, and the delta rule updates each head's state and reads it
  // with q. The result is RMS-normalised by head, gated, and projected.
  void run(const Step& step, Rows out, Rows x, float scale) const override {
    const auto [raw, qkv, gate, mixed, alpha, beta] = temporaries_.in(step);
    project(step, x, {qkv_.into(raw), gate_.into(gate), alpha_.into(alpha), beta_.into(beta)});
    convolution_.run(step, qkv, raw);
    core_.run(step, out, {.qkv = qkv, .alpha = alpha, .beta = beta, .gate = gate, .mixed = mixed}, scale);
  }

 private:
  // Early files have one matrix, with [q | k | values | gates] for each key head.
  void take_inputs(const LayerBuilder& layer, int channels, int values) {
    const int width = layer.model.shape.width;
    if (!layer.has("ssm_in.weight")) {
      qkv_ = {layer, "attn_qkv", width, channels};
      gate_ = {layer, "attn_gate", width, values};
      return;
    }
    const int key = rule_.key_size;
    const int run = values / rule_.key_heads;
    const int period = 2 * key + 2 * run;
    const auto pick = [&](const std::vector<RowRuns>& runs) {
      return Linear(layer.model.weights.picked(layer.name("ssm_in.weight"), width, channels + values, runs));
    };
    qkv_ = pick({{0, key, period}, {key, key, period}, {2 * key, run, period}});
    gate_ = pick({{2 * key + run, run, period}});
  }

  // One matrix may hold [betas | alphas] for each key head.
  void take_rates(const LayerBuilder& layer) {
    const int width = layer.model.shape.width;
    if (layer.has("ssm_ba.weight")) {
      const int run = value_heads_ / rule_.key_heads;
      const auto pick = [&](int first) {
        return Linear(
            layer.model.weights.picked(layer.name("ssm_ba.weight"), width, 2 * value_heads_, {{first, run, 2 * run}}));
      };
      beta_ = pick(0);
      alpha_ = pick(run);
    } else {
      beta_ = {layer, "ssm_beta", width, value_heads_};
      alpha_ = {layer, "ssm_alpha", width, value_heads_};
    }
  }

  DeltaRule rule_;  // its sizes only
  int value_heads_ = 0;
  Linear qkv_, gate_, alpha_, beta_;
  CausalConvolution convolution_;
  DeltaCore core_;
  Temporaries<6> temporaries_;
};

}  // namespace

std::unique_ptr<Branch> make_delta_net(const LayerBuilder& layer, const DeltaNetOptions& options) {
  return std::make_unique<DeltaNet>(layer, options);
}

}  // namespace moraine
