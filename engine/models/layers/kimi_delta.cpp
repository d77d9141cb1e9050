#include "engine/models/layers/kimi_delta.h"

#include <fmt/core.h>

#include "engine/models/layers/convolution.h"
#include "engine/models/layers/delta_core.h"

namespace moraine {
namespace {

float read_log_decay_bound(const Hyperparameters& keys, int layer) {
  constexpr std::string_view kKey = "kda.gate_lower_bound";
  if (!keys.has(kKey)) return 0;
  const auto bound = static_cast<float>(keys.of_layer(kKey, layer));
  if (!std::isfinite(bound) || bound >= 0) keys.reject(kKey, fmt::format("is {}, expected a number below 0", bound));
  return bound;
}

class KimiDelta final : public Branch {
 public:
  explicit KimiDelta(const LayerBuilder& layer) {
    ModelBuilder& model = layer.model;
    const int width = model.shape.width;
    const int heads = layer.count("attention.head_count", 1, model.shape.heads);
    const int size = model.head_size("kda.head_dim", DeltaRule::kMaxKeysWithOwnDecays);
    if (size % 16 != 0) model.keys.reject("kda.head_dim", fmt::format("is {}, expected a multiple of 16", size));
    const int values = heads * size;
    for (size_t i = 0; const std::string part : {"q", "k", "v"}) {
      inputs_[i] = {layer, "attn_" + part, width, values};
      convolutions_[i++] = {layer, "ssm_conv1d_" + part, values, {}};
    }
    beta_ = {layer, "ssm_beta", width, heads};
    alpha_down_ = {layer, "ssm_f_a", width, size};
    alpha_up_ = {layer, "ssm_f_b", size, values};
    if (layer.has("ssm_g.weight")) {
      gate_ = {layer, "ssm_g", width, values};
    } else {
      gate_down_ = {layer, "ssm_g_a", width, size};
      gate_up_ = {layer, "ssm_g_b", size, values};
    }
    const DeltaRule rule{.key_heads = heads,
                         .key_size = size,
                         .value_size = size,
                         .planar = true,
                         .log_decay_bound = read_log_decay_bound(model.keys, layer.index)};
    core_ = {layer,
             {.rule = rule, .value_heads = heads, .alphas = values, .sigmoid_gate = true, .output = "attn_output"}};
    temporaries_ = {model, {3 * values, 3 * values, heads, size, size}};
  }

  // q, k and v may differ in their weights' type, so they are three products, and each has a plane of `raw` and of
  // `qkv`. Once they are convolved, the planes of `raw` take the decays, the gate and the result.
  void run(const Step& step, Rows out, Rows x, float scale) const override {
    const auto [raw, qkv, beta, narrow_alpha, narrow_gate] = temporaries_.in(step);
    const std::array from_x{inputs_[0].into(plane(raw, 0)), inputs_[1].into(plane(raw, 1)),
                            inputs_[2].into(plane(raw, 2))};
    project(step.backend, step.host_weights, x, from_x);
    for (int i = 0; i < 3; ++i) convolutions_[i].run(step, plane(qkv, i), plane(raw, i));

    const DeltaCore::Inputs inputs{
        .qkv = qkv, .alpha = plane(raw, 0), .beta = beta, .gate = plane(raw, 1), .mixed = plane(raw, 2)};
    project(step, x,
            {beta_.into(beta), alpha_down_.into(narrow_alpha), gate_down_.into(narrow_gate), gate_.into(inputs.gate)});
    project(step, narrow_alpha, {alpha_up_.into(inputs.alpha)});
    project(step, narrow_gate, {gate_up_.into(inputs.gate)});
    core_.run(step, out, inputs, scale);
  }

 private:
  static Rows plane(Rows three, int index) {
    return {three.data + index * three.size() / 3, three.count, three.width / 3};
  }

  std::array<Linear, 3> inputs_;
  std::array<CausalConvolution, 3> convolutions_;
  Linear beta_, alpha_down_, alpha_up_, gate_down_, gate_up_;
  Linear gate_;  // in place of the low-rank pair
  DeltaCore core_;
  Temporaries<5> temporaries_;
};

}  // namespace

std::unique_ptr<Branch> make_kimi_delta(const LayerBuilder& layer) { return std::make_unique<KimiDelta>(layer); }

}  // namespace moraine
