#include "engine/models/layers/feed_forward.h"

#include <fmt/core.h>

#include <algorithm>

#include "engine/models/layers/mlp.h"
#include "engine/models/layers/routing.h"

namespace moraine {
namespace {

// The width of a layer's shared experts, which are stored as one; 0 if it has none.
int shared_hidden(const LayerBuilder& layer) {
  const ModelBuilder& model = layer.model;
  const int count = model.keys.count("expert_shared_count", 0, 64, 0);
  if (count == 0 && !layer.has("ffn_down_shexp.weight")) return 0;
  if (const int stated = model.keys.count("expert_shared_feed_forward_length", 0, kMaxWidth, 0)) return stated;
  if (count == 0) return model.weights.cols_of(layer.name("ffn_down_shexp.weight"));
  return model.joined("expert_shared_count", count, model.shape.expert_hidden);
}

class MixtureOfExperts final : public Branch {
 public:
  MixtureOfExperts(const LayerBuilder& layer, const FeedForwardOptions& options) : epsilon_(layer.model.epsilon) {
    ModelBuilder& model = layer.model;
    const int used = model.scratch_of([&] {
      routing_.emplace(layer, options);
      const int hidden = shared_hidden(layer);
      if (hidden > 0) shared_.emplace(layer, "_shexp", hidden, options.shared_activation.value_or(options.activation));
    });
    const int latent = options.latent_width;
    if (latent == 0) return;
    const std::string& stem = options.latent_stem;
    to_latent_ = {layer, stem + "_down", model.shape.width, latent};
    from_latent_ = {layer, stem + "_up", latent, model.shape.width};
    if (layer.has(stem + "_norm.weight")) latent_norm_ = layer.vector(stem + "_norm.weight", latent);
    temporaries_ = {model, {latent, latent}, used};
    temporaries_.span_passes(model);
  }

  bool is_stateless() const override { return true; }
  bool has_experts() const override { return true; }

  // The router and the shared expert always read the whole input.
  void run(const Step& step, Rows out, Rows x, float scale) const override {
    const auto run_shared = [&] {
      if (!shared_) return;
      for_each_chunk(step, [&](const StepPart& part) { shared_->run(part, part.of(out), part.of(x), scale); });
    };
    for_each_chunk(step, [&](const StepPart& part) { routing_->route(part, part.of(x), to_latent_ ? 1 : scale); });
    if (!to_latent_) return routing_->run_experts(step, out, x, std::cref(run_shared));

    const std::array<Rows, 2> buffers = temporaries_.in(step);
    const Rows latent = buffers[0], sum = buffers[1];
    for_each_chunk(step, [&](const StepPart& part) { project(part, part.of(x), {to_latent_.into(part.of(latent))}); });
    clear_rows(step, sum);
    routing_->run_experts(step, sum, latent, std::cref(run_shared));
    if (latent_norm_ != nullptr) step.backend.run(ops::RmsNorm{sum, sum, floats(latent_norm_), epsilon_});
    for_each_chunk(
        step, [&](const StepPart& part) { project(part, part.of(sum), {from_latent_.added_to(part.of(out), scale)}); });
  }

 private:
  float epsilon_;
  std::optional<Routing> routing_;
  std::optional<Mlp> shared_;
  Linear to_latent_, from_latent_;
  const Matrix* latent_norm_ = nullptr;
  Temporaries<2> temporaries_;
};

}  // namespace

bool has_routing_bias(const ModelBuilder& model) { return model.find_in_layers(kRoutingBias).has_value(); }

Router read_softmax_router(ModelBuilder& model) {
  const Router router{.normalises = model.keys.flag("norm_top_k_prob", true)};
  if (!router.normalises && model.shape.experts > 0) model.revise_kv();
  return router;
}

Router read_router(const ModelBuilder& model, Scoring scoring, bool normalises) {
  const Hyperparameters& keys = model.keys;
  const int gating = keys.count("expert_gating_func", 0, 4, 0);
  if (gating == 3) keys.reject("expert_gating_func", "is 3, expected 1, 2 or 4");
  if (gating > 0) scoring = gating == 1 ? Scoring::kSoftmax : gating == 2 ? Scoring::kSigmoid : Scoring::kRootSoftplus;
  Router router{.scale = keys.positive("expert_weights_scale", 1),
                .scoring = scoring,
                .normalises = keys.flag("expert_weights_norm", normalises),
                .groups = std::max(1, keys.count("expert_group_count", 0, Router::kMaxGroups, 0)),
                .group_best = scoring == Scoring::kSoftmax ? 1 : 2};
  const int experts = model.shape.experts;
  if (router.groups == 1 || experts == 0) return router;
  if (experts % router.groups != 0) {
    keys.reject("expert_group_count", fmt::format("is {}, expected a divisor of {}", router.groups, experts));
  }
  const int fewest = ceil_div(model.shape.experts_per_token, experts / router.groups);
  router.groups_used = keys.count("expert_group_used_count", fewest, router.groups);
  router.group_best = std::min(router.group_best, experts / router.groups);
  return router;
}

FeedForwardOptions read_clamps(const Hyperparameters& keys, int layer, const Router& router,
                               Activation (*clamped)(double limit)) {
  const double limit = keys.of_layer("swiglu_clamp_exp", layer, 0);
  return {clamped(limit), clamped(keys.of_layer("swiglu_clamp_shexp", layer, limit)), router};
}

Activation read_situ(const Hyperparameters& keys) {
  return {.curve = Activation::Curve::kSitu,
          .gate_cap = keys.positive("activation.situ_beta"),
          .up_cap = keys.positive("activation.situ_linear_beta")};
}

std::unique_ptr<Branch> make_feed_forward(const LayerBuilder& layer, const FeedForwardOptions& options) {
  const bool is_dense = layer.has(options.activation.has_up() ? "ffn_gate.weight" : "ffn_up.weight");
  if (layer.model.shape.experts > 0 && !is_dense) return std::make_unique<MixtureOfExperts>(layer, options);
  return std::make_unique<Mlp>(layer, "", layer.count("feed_forward_length", 8, kMaxWidth),
                               options.shared_activation.value_or(options.activation));
}

}  // namespace moraine
