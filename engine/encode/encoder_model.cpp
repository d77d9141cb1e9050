#include "engine/encode/encoder_model.h"

#include <cmath>

#include "engine/models/layers/qkv_tensors.h"
#include "engine/models/unread_keys.h"

namespace moraine {
namespace {

constexpr std::string_view kBert = "bert", kNomicBert = "nomic-bert";
// An input is one step, so this bounds the scratch.
constexpr int kLongestInput = 32768;

void apply(const EncoderStep& step, Rows x, std::initializer_list<Projection> projections) {
  project(step.backend, nullptr, x, projections);
}

}  // namespace

EncoderModel::EncoderModel(ModelBuilder& model, bool rotates)
    : epsilon_(model.epsilon), activation_(rotates ? Activation{} : Activation::gelu()) {
  const Hyperparameters& keys = model.keys;
  Weights& weights = model.weights;
  ModelShape& shape = model.shape;
  const int width = shape.width;
  if (keys.flag("attention.causal", false)) keys.reject("attention.causal", "is true, which no encoder's is");
  if (shape.experts > 0) keys.reject("expert_count", "is set, and encoders with experts are not supported");
  if (width % (8 * shape.heads) != 0 || width / shape.heads > Attention::kMaxBiasedHeadSize) {
    keys.reject("attention.head_count", fmt::format("does not part {} values into heads of 8, 16, ... or 256", width));
  }
  shape.head_size = width / shape.heads;
  for (const char* key : {"attention.key_length", "attention.value_length"}) {
    keys.count(key, shape.head_size, shape.head_size, shape.head_size);
  }
  keys.count("attention.head_count_kv", shape.heads, shape.heads, shape.heads);
  if (keys.count("pooling_type", 0, 4, 0) == 0) shape.pooling = Pooling::kMean;

  tokens_ = weights.matrix("token_embd.weight", width, shape.vocabulary);
  if (const std::string name = "token_types.weight"; weights.has(name)) {
    segments_ =
        weights.vectors(name, width, static_cast<int>(std::clamp<int64_t>(weights.count_of(name) / width, 1, 64)));
  }
  if (rotates) {
    rope_ = RopeTable(model, {.head_size = shape.head_size});
  } else {
    positions_ = weights.table("position_embd.weight", width, weights.rows_of("position_embd.weight"));
    shape.trained_context = std::min(shape.trained_context, positions_->rows);
  }
  shape.trained_context = std::min(shape.trained_context, kLongestInput);
  embedding_norm_ = {weights.vector("token_embd_norm.weight", width), weights.vector("token_embd_norm.bias", width)};

  const int hidden = keys.count("feed_forward_length", 8, kMaxWidth);
  for (int index = 0; index < shape.layers; ++index) layers_.push_back(read_layer({model, index}, hidden, rotates));
  attention_ = {model, {width, width, width, width, shape.heads}};
  feed_forward_ = {model, {hidden, rotates ? hidden : 0}};
  shape.longest_row = weights.longest_row();
  shape_ = shape;
  if (weights.has("cls.output.weight") || keys.count("pooling_type", 0, 4, 0) == 4) read_classifier(weights);
}

EncoderModel::Layer EncoderModel::read_layer(const LayerBuilder& layer, int hidden, bool is_gated) {
  const int width = layer.model.shape.width;
  const auto norm = [&](const std::string& part) {
    return Norm{layer.vector(part + ".weight", width), layer.vector(part + ".bias", width)};
  };
  const QkvTensors qkv(layer, width, width, width);
  return {.q = qkv.queries(),
          .k = qkv.keys(),
          .v = qkv.values(),
          .out = {layer, "attn_output", width, width},
          .attention_norm = norm("attn_output_norm"),
          .gate = {layer, is_gated ? "ffn_gate" : "ffn_up", width, hidden},
          .up = is_gated ? Linear(layer, "ffn_up", width, hidden) : Linear(),
          .down = {layer, "ffn_down", hidden, width},
          .output_norm = norm("layer_output_norm")};
}

void EncoderModel::read_classifier(Weights& weights) {
  const auto linear = [&](const std::string& stem, int outputs) {
    const ScaledMatrix* matrix = weights.matrix(stem + ".weight", shape_.width, outputs);
    return Linear(matrix, weights.has(stem + ".bias") ? weights.vector(stem + ".bias", outputs) : nullptr);
  };
  if (weights.has("cls.weight")) pooler_ = linear("cls", shape_.width);
  classifier_ = linear("cls.output", 1);
}

void EncoderModel::normalise(const EncoderStep& step, const Norm& norm) const {
  step.backend.run(ops::LayerNorm{step.states, floats(norm.weight), floats(norm.bias), epsilon_});
}

// XLM-RoBERTa has one segment, which serves both texts of a pair.
void EncoderModel::embed(const EncoderStep& step) const {
  const Rows looked_up = attention_.in(step.scratch, step.batch.rows).front();
  const auto add = [&](Rows rows) {
    step.backend.run(ops::AddScaled{.out = step.states, .x = rows, .width = shape_.width});
  };
  const auto add_rows_of = [&](const Matrix* table, const int32_t* indices) {
    step.backend.run(ops::Embed{looked_up, *table, indices});
    add(looked_up);
  };
  step.backend.run(ops::Embed{step.states, *tokens_, step.tokens, tokens_->scale});
  if (positions_ != nullptr) add_rows_of(positions_, step.batch.positions);
  if (segments_ != nullptr) segments_->rows > 1 ? add_rows_of(segments_, step.segments) : add(row_of(segments_));
  normalise(step, embedding_norm_);
}

void EncoderModel::run_layer(const EncoderStep& step, int index) const {
  const Layer& layer = layers_.at(index);
  const auto [q, k, v, attended, log_sums] = attention_.in(step.scratch, step.batch.rows);
  apply(step, step.states, {layer.q.into(q), layer.k.into(k), layer.v.into(v)});
  step.backend.run(
      ops::RotateAndStore{step.batch, {.q = q, .k = k, .v = v, .rope = rope_.get()}, layout(), step.table});
  const Attention attention{.out = attended,
                            .log_sum = log_sums.data,
                            .q = q,
                            .scale = 1 / std::sqrt(static_cast<float>(shape_.head_size)),
                            .layout = layout()};
  const KvRun keys{.table = step.table, .end = round_up(shape_.trained_context, kBlockTokens)};
  step.backend.run(ops::Attend{step.seeing_all, attention, keys});
  apply(step, attended, {layer.out.added_to(step.states, 1)});
  normalise(step, layer.attention_norm);

  const auto [gate, up] = feed_forward_.in(step.scratch, step.batch.rows);
  apply(step, step.states, {layer.gate.into(gate), layer.up.into(up)});
  step.backend.run(ops::Activate{gate, up, activation_});
  apply(step, gate, {layer.down.added_to(step.states, 1)});
  normalise(step, layer.output_norm);
}

void EncoderModel::score(const EncoderStep& step, const int32_t* first_rows, Rows scores) const {
  const auto buffers = attention_.in(step.scratch, scores.count);
  const Rows first = buffers[0], pooled = buffers[1];
  step.backend.run(ops::Gather{first, step.states, first_rows});
  if (pooler_) {
    apply(step, first, {pooler_.into(pooled)});
    step.backend.run(ops::SoftCap{pooled, 1});  // tanh
  }
  apply(step, pooler_ ? pooled : first, {classifier_.into(scores)});
}

bool is_encoder(const Metadata& metadata) {
  const auto* architecture = metadata.find<std::string>("general.architecture");
  return architecture != nullptr && (*architecture == kBert || *architecture == kNomicBert);
}

bool is_encoder(const std::filesystem::path& path) { return is_encoder(read_gguf(path).metadata); }

EncoderFile::EncoderFile(const std::filesystem::path& path)
    : files(path), architecture(files.metadata().get<std::string>("general.architecture")), weights(files) {
  check_foreign_keys(files, architecture);
  const Hyperparameters keys(files.metadata(), architecture);
  ModelBuilder builder(keys, weights);
  encoder = std::make_unique<EncoderModel>(builder, architecture == kNomicBert);
  refuse_unread_keys(keys, architecture);
  weights.require_all_used();
}

}  // namespace moraine
