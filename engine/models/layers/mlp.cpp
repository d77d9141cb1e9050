#include "engine/models/layers/mlp.h"

#include "engine/models/host_weights.h"

namespace moraine {

Mlp::Mlp(const LayerBuilder& layer, const std::string& suffix, int hidden, Activation activation)
    : activation_(activation) {
  const int width = layer.model.shape.width;
  const auto ask = [&] {
    gate_ = {layer, (activation.has_up() ? "ffn_gate" : "ffn_up") + suffix, width, hidden};
    if (activation.has_up()) up_ = {layer, "ffn_up" + suffix, width, hidden};
    down_ = {layer, "ffn_down" + suffix, hidden, width};
    if (!suffix.empty() && layer.has("ffn_gate_inp" + suffix + ".weight"))
      share_ = {layer, "ffn_gate_inp" + suffix, width, 1};
  };
  bytes_ = layer.model.weights.group(DensePiece::Kind::kFeedForward, layer.name("ffn" + suffix), ask).bytes;
  temporaries_ = {layer.model, {hidden, up_.outputs(), share_.outputs()}};
}

void Mlp::run(const Step& step, Rows out, Rows x, float scale) const {
  HostWeights* host = step.host_weights;
  if (host == nullptr || !host->uses_cpu() || !host->holds(down_.weights())) {
    return compute(step.backend, host, step.memory.scratch, out, x, scale);
  }
  host->run_on_cpu(step.batch, out, x, bytes_, [this, scale](Backend& cpu, float* scratch, Rows reply, Rows input) {
    compute(cpu, nullptr, scratch, reply, input, scale);
  });
}

void Mlp::compute(Backend& backend, HostWeights* host, float* scratch, Rows out, Rows x, float scale) const {
  const auto [gate, up, share] = temporaries_.in(scratch, x.count);
  project(backend, host, x, std::array{gate_.into(gate), up_.into(up), share_.into(share)});
  backend.run(ops::Activate{gate, up, activation_});
  if (share_) backend.run(ops::ApplyGates{gate, share});
  project(backend, host, gate, std::array{down_.added_to(out, scale)});
}

}  // namespace moraine
