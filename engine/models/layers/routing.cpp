#include "engine/models/layers/routing.h"

#include "core/recorder.h"
#include "engine/models/host_weights.h"
#include "experts/routed_experts.h"

namespace moraine {

Routing::Routing(const LayerBuilder& layer, const FeedForwardOptions& options)
    : router_(options.router),
      logits_(layer, "ffn_gate_inp", layer.model.shape.width, layer.model.shape.experts),
      temporaries_(layer.model, {logits_.outputs()}),
      visit_(layer.model.expert_visits++) {
  ModelBuilder& model = layer.model;
  const ModelShape& shape = model.shape;
  const int width = options.latent_width > 0 ? options.latent_width : shape.width;
  experts_ =
      model.weights.experts(layer.name(""), layer.index, width, shape.expert_hidden, shape.experts, options.activation);
  if (layer.has(kRoutingBias)) bias_ = layer.vector(kRoutingBias, shape.experts);
  const bool is_hashed = layer.index < model.keys.count("hash_layer_count", 0, INT32_MAX, 0);
  if (is_hashed || layer.has("ffn_gate_tid2eid.weight")) {
    table_ = model.weights.indices(layer.name("ffn_gate_tid2eid.weight"), shape.experts_per_token, shape.vocabulary,
                                   shape.experts);
  }
}

void Routing::route(const Step& step, Rows x, float scale, float logit_scale) const {
  const auto [logits] = temporaries_.in(step);
  project(step, x, {logits_.into(logits, logit_scale)});
  Router router = router_;
  router.scale *= scale;
  router.bias = floats(bias_);
  router.table = table_ == nullptr ? nullptr : reinterpret_cast<const int32_t*>(table_->data);
  router.tokens = step.tokens;
  step.backend.run(ops::Route{step.batch, step.memory.routes, logits, router});  // Routes stay on the device.
  if (step.batch.is_decode()) step.recorder.copy_routes(experts_, step.memory.routes, x.count);
}

// A device waits for one answer at a time, so a shared expert that may go to the CPU cannot run meanwhile.
void Routing::run_experts(const Step& step, Rows out, Rows x, const std::function<void()>& meanwhile) const {
  const int visit = visit_ - step.layers.first.visit;
  const bool runs_first = meanwhile && step.host_weights != nullptr && step.host_weights->uses_cpu();
  if (runs_first) meanwhile();
  step.experts.enqueue(step.batch, visit, out, x, step.memory.routes, runs_first ? nullptr : meanwhile);
}

}  // namespace moraine
