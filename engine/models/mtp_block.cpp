#include "engine/models/mtp_block.h"

#include "core/error.h"

namespace moraine {
namespace {

class MtpBlock final : public Model {
 public:
  MtpBlock(ModelBuilder& model, const DecoderOptions& options)
      : options_(options.mtp.value()), epsilon_(model.epsilon), read_streams_(options.streams.ends.read) {
    ModelShape& shape = model.shape;
    const LayerBuilder layer{model, shape.layers};
    take_inputs(layer);
    stages_ = make_layer(layer, options);
    if (!options.streams.normalises) take_final_norm(layer);

    tables_ = model.trunk->tables();
    const auto own_or = [&](const char* part, const ScaledMatrix* of_trunk) {
      return layer.has(part) ? model.weights.matrix(layer.name(part), shape.width, shape.vocabulary) : of_trunk;
    };
    const TokenTables shared = std::exchange(tables_, {own_or("nextn.embed_tokens.weight", tables_.embeddings),
                                                       own_or("nextn.shared_head_head.weight", tables_.output)});
    shape.from_trunk = {.width = shape.residual_width(),
                        .is_residual = options_.reads_residual,
                        .head_bytes = tables_.output == shared.output ? shared.output->bytes() : 0};
    shape.lookup_bytes = tables_.embeddings == shared.embeddings ? 0 : tables_.embeddings->bytes();
    if (shape.kv.empty()) model.add_paged({1, 32});  // as in any model that pages nothing
    shape.layers = 1;
    shape.boundaries = {{}, model.boundary(1)};
    shape.longest_row = model.weights.longest_row();
    shape.ends_with_experts = model.expert_visits > 0;
    shape_ = shape;
  }

  const ModelShape& shape() const override { return shape_; }
  TokenTables tables() const override { return tables_; }

  // Only the first stage keeps anything, so the others are run for the outputs alone.
  void forward(const Step& step) const override {
    Rows x = join_inputs(step);
    stages_.front()->run(step, x);
    if (step.stores_only) return;
    x = outputs_of(step, x, step.memory.output_residual);
    Step rest = step;
    rest.keep_outputs();
    for (size_t i = 1; i < stages_.size(); ++i) stages_[i]->run(rest, x);

    const Rows hidden{step.memory.normed, x.count, shape_.width};
    if (read_streams_) read_streams_(rest, hidden, x);
    if (final_norm_ != nullptr) normalise(step, hidden, read_streams_ ? hidden : x);
    const Rows state = options_.reads_residual ? x : hidden;
    copy_rows(step, {step.earlier.results, state.count, state.width}, state);
    project_logits(step.backend, step.logits, hidden);
  }

  // It has no passes, so it is one leg.
  void run_leg(const Step& step, int /*leg*/) const override { forward(step); }

  void project_logits(Backend& backend, float* logits, Rows hidden) const override {
    backend.run(
        ops::Project{hidden, std::array{Linear(tables_.output).into({logits, hidden.count, shape_.vocabulary})}});
  }

 private:
  void take_inputs(const LayerBuilder& layer) {
    ModelBuilder& model = layer.model;
    const int width = model.shape.width;
    const int streams = model.shape.residual_width() / width;
    embedding_norm_ = layer.vector("nextn.enorm.weight", width);
    const std::string norm = layer.name("nextn.hnorm.weight");
    const bool by_stream = model.weights.count_of(norm) > width;
    hidden_norm_ = model.weights.vectors(norm, width, by_stream ? streams : 1);
    join_ = {layer, "nextn.eh_proj", 2 * width, width};
    temporaries_ = {model, {width, streams * width, 2 * streams * width}};
  }

  void take_final_norm(const LayerBuilder& layer) {
    ModelBuilder& model = layer.model;
    std::string name = "output_norm.weight";
    for (const char* part : {"layer_output_norm.weight", "nextn.shared_head_norm.weight"}) {
      if (layer.has(part)) name = layer.name(part);
    }
    final_norm_ = model.weights.vector(name, model.shape.width);
    if (options_.ends_in_layer_norm) no_bias_ = model.weights.constant(std::vector<float>(model.shape.width));
  }

  Rows join_inputs(const Step& step) const {
    const int width = shape_.width;
    const auto [embedded, states, joined] = temporaries_.in(step);
    step.backend.run(ops::Embed{embedded, *tables_.embeddings, step.tokens, tables_.embeddings->scale});
    step.backend.run(ops::RmsNorm{embedded, embedded, floats(embedding_norm_), epsilon_});
    step.backend.run(ops::Gather{states, step.earlier.all, step.earlier.indices});
    step.backend.run(ops::RmsNorm{.out = rows_of(states, width),
                                  .x = rows_of(states, width),
                                  .weight = floats(hidden_norm_),
                                  .epsilon = epsilon_,
                                  .weight_rows = hidden_norm_->rows * hidden_norm_->cols / width});
    for (int first = 0; first < states.width; first += width) {
      step.backend.run(ops::AddScaled{.out = joined, .x = embedded, .width = width, .out_first = 2 * first, .keep = 0});
      step.backend.run(ops::AddScaled{
          .out = joined, .x = states, .width = width, .out_first = 2 * first + width, .x_first = first, .keep = 0});
    }
    const Rows residual{step.memory.residual, step.batch.rows, states.width};
    project(step, rows_of(joined, 2 * width), {join_.into(rows_of(residual, width))});
    return residual;
  }

  void normalise(const Step& step, Rows out, Rows x) const {
    if (!options_.ends_in_layer_norm) return step.backend.run(ops::RmsNorm{out, x, floats(final_norm_), epsilon_});
    copy_rows(step, out, x);
    step.backend.run(ops::LayerNorm{out, floats(final_norm_), floats(no_bias_), epsilon_});
  }

  ModelShape shape_;
  MtpOptions options_;
  float epsilon_;
  std::function<void(const Step&, Rows input, Rows residual)> read_streams_;
  TokenTables tables_;
  const Matrix* embedding_norm_ = nullptr;
  const Matrix* hidden_norm_ = nullptr;
  const Matrix* final_norm_ = nullptr;
  const Matrix* no_bias_ = nullptr;
  Linear join_;
  Stages stages_;
  Temporaries<3> temporaries_;
};

}  // namespace

std::unique_ptr<Model> make_mtp_block(ModelBuilder& model, const DecoderOptions& options) {
  if (!options.mtp) bad_input("Moraine knows of no MTP block for this architecture");
  return std::make_unique<MtpBlock>(model, options);
}

}  // namespace moraine
