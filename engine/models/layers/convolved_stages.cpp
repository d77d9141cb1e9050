#include "engine/models/layers/convolved_stages.h"

#include "engine/models/layers/relative_attention.h"

namespace moraine {
namespace {

// How a branch gets one of its inputs.
struct NormedInput {
  BlockResidual::Read read;
  const Matrix* norm = nullptr;
  float epsilon = 0;

  void run(const Step& step, Rows x, Rows residual) const {
    read(step, x, residual);
    step.backend.run(ops::RmsNorm{x, x, floats(norm), epsilon});
  }
};

NormedInput normed_input(const LayerBuilder& layer, const LayerLoop& loop, const std::string& name,
                         BlockResidual::Read read, const std::string& norm) {
  return {loop.has_messages() ? loop.with_message(layer, name, std::move(read)) : std::move(read), norm_of(layer, norm),
          layer.model.epsilon};
}

// Takes Activations::result back to the residual.
struct ConvolvedOutput {
  CausalConvolution convolution;
  decltype(Junction::write) write;

  void run(const Step& step, Rows residual, Rows result) const {
    const Rows convolved{step.memory.normed, result.count, result.width};
    convolution.run(step, convolved, result);
    write(step, residual, convolved);
  }
};

// A global layer has a query and a norm for each of Q, K and V. In a windowed one they are the same input, unless
// messages make them differ.
class ConvolvedAttention final : public Stage {
 public:
  ConvolvedAttention(const LayerBuilder& layer, const BlockResidual& residual, const LayerLoop& loop, bool windowed)
      : width_(layer.model.shape.width),
        output_{{layer, "attn_post_conv", width_, kSkipConvolution},
                residual.write(layer.index, /*is_attention=*/true)} {
    ModelBuilder& model = layer.model;
    const Matrix* queries =
        layer.index == 0 ? nullptr : model.weights.table(layer.name("attn_res_query.weight"), width_, windowed ? 1 : 3);
    const int used = model.scratch_of([&] {
      attention_.emplace(layer, windowed);
      for (const std::string name : {"q", "k", "v"}) {
        const int row = windowed ? 0 : static_cast<int>(inputs_.size());
        inputs_.push_back(normed_input(layer, loop, name,
                                       residual.read(residual.before_attention(layer.index), queries, row),
                                       windowed ? "attn_norm" : "attn_" + name + "_inp_norm"));
        if (windowed && !loop.has_messages()) break;
      }
    });
    temporaries_ = {model, {width_, width_, width_}, used};
  }

  void run(const Step& step, Rows residual) const override {
    const std::array<Rows, 3> x = temporaries_.in(step);
    for (size_t i = 0; i < inputs_.size(); ++i) inputs_[i].run(step, x[i], residual);
    const Rows result{step.memory.result, residual.count, width_};
    attention_->run(step, result, {x[0], x[1 % inputs_.size()], x[2 % inputs_.size()]});
    output_.run(step, residual, result);
  }

 private:
  int width_;
  ConvolvedOutput output_;
  std::vector<NormedInput> inputs_;
  std::optional<RelativeAttention> attention_;
  Temporaries<3> temporaries_;
};

class ConvolvedFeedForward final : public Stage {
 public:
  ConvolvedFeedForward(const LayerBuilder& layer, const BlockResidual& residual, const LayerLoop& loop,
                       const FeedForwardOptions& options)
      : width_(layer.model.shape.width),
        input_(normed_input(
            layer, loop, "ffn",
            residual.read(residual.before_feed_forward(layer.index), layer.vector("ffn_res_query.weight", width_)),
            "ffn_norm")),
        branch_(make_feed_forward(layer, options)),
        output_{{layer, "ffn_post_conv", width_, kSkipConvolution},
                residual.write(layer.index, /*is_attention=*/false)} {
    layer.model.shape.experts_need_result |= branch_->has_experts();
  }

  bool has_experts() const override { return branch_->has_experts(); }

  void run(const Step& step, Rows residual) const override {
    const Rows x{step.memory.normed, residual.count, width_};
    const Rows result{step.memory.result, residual.count, width_};
    for_each_chunk(step, [&](const StepPart& part) { input_.run(part, part.of(x), part.of(residual)); });
    clear_rows(step, result);
    branch_->run(step, result, x, 1);
    for_each_chunk(step, [&](const StepPart& part) { output_.run(part, part.of(residual), part.of(result)); });
  }

 private:
  int width_;
  NormedInput input_;
  std::unique_ptr<Branch> branch_;
  ConvolvedOutput output_;
};

}  // namespace

std::unique_ptr<Stage> make_convolved_attention(const LayerBuilder& layer, const BlockResidual& residual,
                                                const LayerLoop& loop, bool windowed) {
  return std::make_unique<ConvolvedAttention>(layer, residual, loop, windowed);
}

std::unique_ptr<Stage> make_convolved_feed_forward(const LayerBuilder& layer, const BlockResidual& residual,
                                                   const LayerLoop& loop, const FeedForwardOptions& options) {
  return std::make_unique<ConvolvedFeedForward>(layer, residual, loop, options);
}

}  // namespace moraine
