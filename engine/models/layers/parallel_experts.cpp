#include "engine/models/layers/parallel_experts.h"

#include "engine/models/layers/mlp.h"
#include "engine/models/layers/routing.h"
#include "engine/models/stage.h"

namespace moraine {
namespace {

class ParallelExperts final : public Branch {
 public:
  ParallelExperts(const LayerBuilder& layer, Activation activation)
      : epsilon_(layer.model.epsilon),
        router_norm_(layer.vector("ffn_gate_inp.scale", layer.model.shape.width)),
        dense_norms_{norm_of(layer, "ffn_norm"), norm_of(layer, "post_ffw_norm_1")},
        routed_norms_{norm_of(layer, "pre_ffw_norm_2"), norm_of(layer, "post_ffw_norm_2")} {
    const int used = layer.model.scratch_of([&] {
      dense_.emplace(layer, "", layer.count("feed_forward_length", 8, kMaxWidth), activation);
      routing_.emplace(layer, FeedForwardOptions{.activation = activation});
    });
    const int width = layer.model.shape.width;
    temporaries_ = {layer.model, {width, width, width, width}, used};
    temporaries_.span_passes(layer.model);
  }

  bool is_stateless() const override { return true; }
  bool has_experts() const override { return true; }

  // The stage's own post-norm follows, so a scale would change nothing.
  void run(const Step& step, Rows out, Rows x, float /*scale*/) const override {
    const auto [routed_input, routed, dense_input, dense] = temporaries_.in(step);
    normalise(step, routed_input, x, router_norm_);
    for_each_chunk(step, [&, input = routed_input](const StepPart& part) {
      routing_->route(part, part.of(input), 1, 1 / std::sqrt(static_cast<float>(x.width)));
    });
    normalise(step, routed_input, x, routed_norms_.before);
    clear_rows(step, routed);
    routing_->run_experts(step, routed, routed_input, [&, input = dense_input, result = dense] {
      normalise(step, input, x, dense_norms_.before);
      clear_rows(step, result);
      for_each_chunk(step, [&](const StepPart& part) { dense_->run(part, part.of(result), part.of(input), 1); });
      normalise(step, out, result, dense_norms_.after, /*adds=*/true);
    });
    normalise(step, out, routed, routed_norms_.after, /*adds=*/true);
  }

 private:
  struct Norms {
    const Matrix* before;
    const Matrix* after;
  };

  void normalise(const Step& step, Rows out, Rows x, const Matrix* weights, bool adds = false) const {
    step.backend.run(ops::RmsNorm{out, x, floats(weights), epsilon_, adds});
  }

  float epsilon_;
  const Matrix* router_norm_;
  Norms dense_norms_;
  Norms routed_norms_;
  std::optional<Mlp> dense_;
  std::optional<Routing> routing_;
  Temporaries<4> temporaries_;
};

}  // namespace

std::unique_ptr<Branch> make_parallel_experts(const LayerBuilder& layer, Activation activation) {
  return std::make_unique<ParallelExperts>(layer, activation);
}

}  // namespace moraine
