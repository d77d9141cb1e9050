#include "engine/models/decoder.h"

#include <numeric>

#include "core/recorder.h"
#include "engine/models/mtp_block.h"

namespace moraine {
namespace {

class Decoder final : public Model {
 public:
  Decoder(ModelBuilder& model, const DecoderOptions& options)
      : epsilon_(model.epsilon),
        embedding_scale_(options.embedding_scale),
        logit_scale_(options.logit_scale),
        logit_cap_(options.logit_cap),
        ends_(options.streams.ends) {
    Weights& weights = model.weights;
    ModelShape& shape = model.shape;
    std::vector<int> order = options.order;
    if (order.empty()) {
      order.resize(shape.layers);
      std::iota(order.begin(), order.end(), 0);
    }
    if (options.embedding_norm) embedding_norm_ = weights.vector("token_embd_norm.weight", shape.width);
    if (!options.streams.normalises) output_norm_ = weights.vector("output_norm.weight", shape.width);
    take_tables(model, static_cast<int>(order.size()) - 1);
    add_layers(model, options, order);
    list_legs(model);
    // The KV store keeps everything in blocks, so even a model that pages nothing gets the smallest.
    if (shape.kv.empty()) model.add_paged({1, 32});
    list_boundaries(model);
    shape.longest_row = weights.longest_row();
    shape_ = shape;
  }

  const ModelShape& shape() const override { return shape_; }
  TokenTables tables() const override { return {embeddings_, output_}; }

  void forward(const Step& step) const override {
    if (step.layers.has(0)) embed(step);
    Step rest = step;
    Rows x = residual_of(step);
    for (const Layer& layer : layers_) {
      if (!step.layers.has(layer.start.layer)) continue;
      const auto run_layer = [&] {
        run_stages(step, early_stages(layer), x);
        if (&layer == &layers_.back()) x = run_last_stages(rest);
      };
      step.recorder.on_device(Activity::kLayer, layer.index, std::cref(run_layer));
    }
    if (step.layers.has(layers_.back().start.layer)) finish(rest, x);
  }

  void run_leg(const Step& step, int leg) const override {
    if (leg == 0) return embed(step);
    if (leg <= std::ssize(middle_legs_)) {
      const MiddleLeg& middle = middle_legs_[leg - 1];
      return step.recorder.on_device(Activity::kLayer, middle.layer,
                                     [&] { run_stages(step, middle.stages, residual_of(step)); });
    }
    Step rest = step;
    Rows x;
    step.recorder.on_device(Activity::kLayer, layers_.back().index, [&] { x = run_last_stages(rest); });
    finish(rest, x);
  }

  void project_logits(Backend& backend, float* logits, Rows hidden) const override {
    const Rows out{logits, hidden.count, shape_.vocabulary};
    backend.run(ops::Project{hidden, std::array{Linear(output_).into(out, logit_scale_)}});
    if (logit_cap_ > 0) backend.run(ops::SoftCap{out, logit_cap_});
  }

 private:
  using StageRun = std::span<const std::unique_ptr<Stage>>;

  struct Layer {
    int index;
    Stages stages;
    Boundary start;
    int end_read;        // in ModelShape::kv_reads
    int earliest_layer;  // whose weights it uses
  };

  // A leg between the first, which embeds, and the last, which goes on from last_for_all_rows_.
  struct MiddleLeg {
    int layer;
    StageRun stages;
  };

  void take_tables(ModelBuilder& model, int last_layer) {
    Weights& weights = model.weights;
    const int stored = weights.rows_of("token_embd.weight");
    const auto take = [&](const char* name, DensePiece::Kind kind, int layer, const ScaledMatrix*& table) -> auto& {
      weights.enter_layer(layer);
      return weights.group(kind, name, [&] {
        table = weights.picked(name, model.shape.width, stored, {{0, model.shape.vocabulary, stored}});
      });
    };
    if (weights.has("output.weight")) {
      take("token_embd.weight", DensePiece::Kind::kLookup, 0, embeddings_);
      take("output.weight", DensePiece::Kind::kOutput, last_layer, output_);
      model.shape.lookup_bytes = embeddings_->bytes();
    } else {
      take("token_embd.weight", DensePiece::Kind::kOutput, last_layer, output_).is_tied = true;
      embeddings_ = output_;
    }
  }

  void add_layers(ModelBuilder& model, const DecoderOptions& options, std::span<const int> order) {
    for (const int index : order) {
      const auto position = static_cast<int>(layers_.size());
      const Boundary start = position == 0 ? Boundary{} : model.boundary(position);
      model.weights.enter_layer(position);
      Stages stages = make_layer({model, index}, options);
      layers_.push_back({index, std::move(stages), start, static_cast<int>(model.shape.kv_reads.size()),
                         model.weights.earliest_layer()});
    }
    const int earlier_visits = layers_.back().start.visit;
    const Stages& last = layers_.back().stages;
    last_for_all_rows_ = last.size();
    while (last_for_all_rows_ > 0 && last[last_for_all_rows_ - 1]->is_stateless()) --last_for_all_rows_;
    model.shape.ends_with_experts = model.expert_visits > earlier_visits && last_for_all_rows_ < last.size();
  }

  // The stages that every row passes.
  StageRun early_stages(const Layer& layer) const {
    return StageRun(layer.stages).first(&layer == &layers_.back() ? last_for_all_rows_ : layer.stages.size());
  }

  // A stage with experts is a leg by itself. A layer reads its KV before any such stage.
  void list_legs(ModelBuilder& model) {
    std::vector<ModelShape::Leg>& legs = model.shape.legs;
    legs = {{}};
    const auto add = [&](bool is_whole, int end_visit, int end_read) {
      legs.push_back({is_whole, legs.back().end_visit, end_visit, legs.back().end_read, end_read});
    };
    for (Layer& layer : layers_) {
      if (layer.start.layer > 0) layer.start.leg = static_cast<int>(legs.size());
      for (StageRun rest = early_stages(layer); !rest.empty(); rest = rest.subspan(middle_legs_.back().stages.size())) {
        const auto plain = static_cast<size_t>(std::ranges::find_if(rest, &Stage::has_experts) - rest.begin());
        middle_legs_.push_back({layer.index, rest.first(std::max<size_t>(plain, 1))});
        add(plain == 0, legs.back().end_visit + (plain == 0 ? 1 : 0), layer.end_read);
      }
    }
    add(true, model.expert_visits, legs.back().end_read);
  }

  // Goes through the layers backwards, to know the earliest cache and the earliest weights that any later one uses.
  void list_boundaries(ModelBuilder& model) const {
    ModelShape& shape = model.shape;
    shape.boundaries = {model.boundary(static_cast<int>(layers_.size()))};
    shape.boundaries.back().leg = static_cast<int>(shape.legs.size());
    int cache = INT32_MAX;
    int weights = INT32_MAX;
    for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) {
      const Boundary& start = layer->start;
      for (int read = start.read; read < layer->end_read; ++read) cache = std::min(cache, shape.kv_reads[read].cache);
      weights = std::min(weights, layer->earliest_layer);
      if (cache >= start.cache && weights >= start.layer) shape.boundaries.push_back(start);
    }
    std::ranges::reverse(shape.boundaries);
  }

  Rows residual_of(const Step& step) const { return {step.memory.residual, step.batch.rows, shape_.residual_width()}; }

  static void run_stages(const Step& step, StageRun stages, Rows x) {
    for (const auto& stage : stages) {
      if (stage->has_experts()) {
        stage->run(step, x);
      } else {
        for_each_chunk(step, [&](const StepPart& part) { stage->run(part, part.of(x)); });
      }
    }
  }

  void embed(const Step& step) const {
    const Rows residual = residual_of(step);
    const Rows embedded = ends_.write ? Rows{step.memory.normed, residual.count, shape_.width} : residual;
    step.backend.run(ops::Embed{embedded, *embeddings_, step.tokens, embedding_scale_ * embeddings_->scale});
    if (embedding_norm_ != nullptr)
      step.backend.run(ops::RmsNorm{embedded, embedded, floats(embedding_norm_), epsilon_});
    if (ends_.write) ends_.write(step, residual, embedded);
  }

  // Returns the residual of the rows that are left in `step`.
  Rows run_last_stages(Step& step) const {
    const Rows x = step.wants_hidden ? residual_of(step) : keep_outputs(step, residual_of(step));
    run_stages(step, StageRun(layers_.back().stages).subspan(last_for_all_rows_), x);
    return x;
  }

  void finish(const Step& step, Rows x) const {
    if (step.logits == nullptr && !step.wants_hidden) return;
    const Rows hidden{step.memory.normed, x.count, shape_.width};
    if (ends_.read) for_each_chunk(step, [&](const StepPart& part) { ends_.read(part, part.of(hidden), part.of(x)); });
    if (output_norm_ != nullptr) {
      step.backend.run(ops::RmsNorm{hidden, ends_.read ? hidden : x, floats(output_norm_), epsilon_});
    }
    if (step.logits == nullptr) return;
    project_logits(step.backend, step.logits,
                   step.wants_hidden ? outputs_of(step, hidden, step.memory.output_residual) : hidden);
  }

  // The rows that need no logits have stored their last KV and state, so `step` goes on with its outputs alone.
  Rows keep_outputs(Step& step, Rows residual) const {
    if (step.output_rows != nullptr) {
      for (size_t i = 0; i < shape_.carried.size(); ++i) {
        const Carried carried{shape_.carried_width(i), shape_.carried[i]};
        outputs_of(step, carried.in(step), step.memory.output_carried + size_t{1} * step.outputs.rows * carried.start);
      }
      step.memory.carried = step.memory.output_carried;
    }
    step.keep_outputs();
    return outputs_of(step, residual, step.memory.output_residual);
  }

  ModelShape shape_;
  float epsilon_;
  float embedding_scale_;
  float logit_scale_;
  float logit_cap_;
  Junction ends_;
  const ScaledMatrix* embeddings_ = nullptr;
  const Matrix* embedding_norm_ = nullptr;
  const Matrix* output_norm_ = nullptr;
  const ScaledMatrix* output_ = nullptr;
  std::vector<Layer> layers_;  // in the order in which they run
  std::vector<MiddleLeg> middle_legs_;
  size_t last_for_all_rows_ = 0;  // the last layer's stages that every row passes
};

}  // namespace

Stages make_layer(const LayerBuilder& layer, const DecoderOptions& options) {
  if (options.stages) return options.stages(layer);
  Stages stages;
  if (options.before_attention) {
    if (auto first = options.before_attention(layer)) stages.push_back(std::move(first));
  }
  const auto add = [&](const std::string& name, const std::string& norm, const std::string& post_norm, auto build) {
    BranchStage parts{.norm = options.streams.normalises ? nullptr : norm_of(layer, norm),
                      .branch = build(),
                      .post_norm = options.post_norms ? norm_of(layer, post_norm) : nullptr,
                      .junction = options.streams.join ? options.streams.join(layer, name) : Junction{},
                      .scale = options.residual_scale};
    stages.push_back(make_stage(layer.model, std::move(parts)));
  };
  add("attn", "attn_norm", "post_attention_norm", [&] { return options.attention(layer); });
  const bool renamed = !options.post_norms && layer.has("post_attention_norm.weight");
  add("ffn", renamed ? "post_attention_norm" : "ffn_norm", "post_ffw_norm",
      [&] { return make_feed_forward(layer, options.feed_forward(layer.index)); });
  return stages;
}

std::unique_ptr<Model> make_decoder(ModelBuilder& model, const DecoderOptions& options) {
  if (model.builds_mtp()) return make_mtp_block(model, options);
  return std::make_unique<Decoder>(model, options);
}

}  // namespace moraine
