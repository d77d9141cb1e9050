#include "engine/models/builder.h"

#include <fmt/core.h>

#include <utility>

#include "engine/models/host_weights.h"

namespace moraine {
namespace {

constexpr int kMaxBlocks = 1024;

// Counts the model's own layers, and ignores the blocks after them that predict further tokens (MTP). Publishers
// disagree on whether block_count includes those, and on whether the file does, so the tensors decide.
int count_layers(const Hyperparameters& keys, Weights& weights) {
  const auto prefix = [](int block) { return fmt::format("blk.{}.", block); };
  const auto predicts = [&](int block) { return weights.has_any_starting(prefix(block) + "nextn."); };
  const int blocks = keys.count("block_count", 1, kMaxBlocks);
  const int first_announced = blocks - keys.count("nextn_predict_layers", 0, blocks - 1, 0);

  int layers = blocks;
  for (; layers > 1; --layers) {
    const int last = layers - 1;
    const bool left_out = last >= first_announced && !weights.has_any_starting(prefix(last));
    if (!left_out && !predicts(last)) break;
    weights.ignore(prefix(last));
  }
  for (int block = blocks; block < kMaxBlocks && predicts(block); ++block) weights.ignore(prefix(block));
  weights.ignore("mtp.");
  return layers;
}

// A vision encoder, its projector, and the routing bias of image tokens. Text never reaches them.
void ignore_image_tensors(Weights& weights, int layers) {
  weights.ignore("v.");
  weights.ignore("mm.");
  for (int layer = 0; layer < layers; ++layer) weights.ignore(fmt::format("blk.{}.exp_probs_b_vl.", layer));
}

// These are for engines that keep KV in FP8: they divide by them on the way in, and multiply on the way out.
void ignore_cache_scales(Weights& weights, int layers) {
  for (int layer = 0; layer < layers; ++layer) {
    weights.ignore(fmt::format("blk.{}.attn_k.k_scale", layer));
    weights.ignore(fmt::format("blk.{}.attn_v.v_scale", layer));
  }
}

// Without a key of its own, feed_forward_length may be one expert's width (Mixtral) or that of all the experts that a
// token uses (Qwen3 MoE), so only the tensors tell.
int read_expert_hidden(const ModelBuilder& model) {
  constexpr std::string_view kKey = "expert_feed_forward_length";
  if (model.keys.count(kKey, 0, kMaxWidth, 0) > 0) return model.keys.count(kKey, 8, kMaxWidth);
  for (const std::string_view part : {"ffn_down_exps.weight", "ffn_down.0.weight"}) {
    if (const auto name = model.find_in_layers(part)) return model.weights.cols_of(*name);
  }
  return model.keys.count("feed_forward_length", 8, kMaxWidth);
}

// Nemotron's norms are RMS norms too, under the other key.
float read_epsilon(const Hyperparameters& keys) {
  constexpr std::string_view kUsual = "attention.layer_norm_rms_epsilon", kOther = "attention.layer_norm_epsilon";
  return keys.positive(keys.has(kUsual) || !keys.has(kOther) ? kUsual : kOther);
}

}  // namespace

ModelBuilder::ModelBuilder(const Hyperparameters& model_keys, Weights& model_weights, const Model* drafted)
    : keys(model_keys),
      weights(model_weights),
      trunk(drafted),
      shape{.trained_context = keys.count("context_length", 2, INT32_MAX),
            .vocabulary = builds_mtp() ? trunk->shape().vocabulary : weights.rows_of("token_embd.weight"),
            .width = keys.count("embedding_length", 8, kMaxWidth),
            .heads = keys.largest_count("attention.head_count", 1, 1024)},
      epsilon(read_epsilon(keys)) {
  shape.layers = builds_mtp() ? trunk->shape().layers : count_layers(keys, weights);
  ignore_image_tensors(weights, shape.layers);
  ignore_cache_scales(weights, shape.layers);

  const int pooling = keys.count("pooling_type", 0, 4, 0);
  shape.pooling = pooling == 1 ? Pooling::kMean : pooling == 2 ? Pooling::kFirst : Pooling::kLast;

  shape.experts = keys.count("expert_count", 0, Routes::kMaxExperts, 0);
  if (shape.experts == 0) return;
  shape.experts_per_token = keys.count("expert_used_count", 1, std::min(shape.experts, Routes::kMaxPerToken));
  shape.expert_hidden = read_expert_hidden(*this);
}

std::optional<std::string> ModelBuilder::find_in_layers(std::string_view part) const {
  const int first = builds_mtp() ? shape.layers : 0;
  for (int layer = first; layer < std::max(shape.layers, first + 1); ++layer) {
    if (std::string name = fmt::format("blk.{}.{}", layer, part); weights.has(name)) return name;
  }
  return std::nullopt;
}

int ModelBuilder::add_paged(const KvShape& keys_and_values) {
  shape.head_size = std::max(shape.head_size, keys_and_values.head_size);
  shape.kv.push_back(keys_and_values);
  return static_cast<int>(shape.kv.size()) - 1;
}

int ModelBuilder::add_window(const KvShape& keys_and_values) {
  shape.head_size = std::max(shape.head_size, keys_and_values.head_size);
  shape.state.window = keys.count("attention.sliding_window", 1, 1 << 20);
  shape.state.windows.push_back(keys_and_values);
  return static_cast<int>(shape.state.windows.size()) - 1;
}

size_t ModelBuilder::add_state(size_t floats, std::initializer_list<int> input_widths) {
  for (const int width : input_widths) shape.journal_width += Journal::room_for(width);
  const size_t offset = shape.state.floats;
  shape.state.floats += round_up<size_t>(floats, 64);
  return offset;
}

void ModelBuilder::will_read(int cache, double products, const Choice& sparse) {
  shape.kv_reads.push_back({cache, sparse.listed});
  if (sparse.listed > 0) shape.selecting.products += products;
  if (sparse.listed == 0) shape.key_products += products / shape.kv[cache].ratio;
}

Carried ModelBuilder::add_carried(int width) {
  shape.carried.push_back(width);
  return {shape.carried_width(shape.carried.size() - 1), width};
}

Boundary ModelBuilder::boundary(int layers) const {
  return {.layer = layers,
          .cache = static_cast<int>(shape.kv.size()),
          .window = static_cast<int>(shape.state.windows.size()),
          .read = static_cast<int>(shape.kv_reads.size()),
          .state_floats = shape.state.floats,
          .expert_layer = static_cast<int>(weights.expert_layers().size()),
          .visit = expert_visits};
}

void ModelBuilder::will_attend(int cache, double products, const Choice& sparse) {
  will_read(cache, products, sparse);
  if (sparse.listed == 0) shape.kv_reads.back().shareable_products = products;
}

int ModelBuilder::scratch_of(const std::function<void()>& build) {
  const int of_others = std::exchange(shape.scratch_width, 0);
  build();
  return std::exchange(shape.scratch_width, std::max(shape.scratch_width, of_others));
}

int ModelBuilder::head_size(std::string_view key, int largest, std::optional<int> fallback) const {
  const int size = keys.count(key, 8, largest, fallback);
  if (size % 8 != 0) keys.reject(key, fmt::format("is {}, expected a multiple of 8", size));
  return size;
}

int ModelBuilder::joined(std::string_view key, int count, int size) const {
  if (int64_t{count} * size > kMaxWidth) keys.reject(key, fmt::format("makes rows of more than {} values", kMaxWidth));
  return count * size;
}

Linear::Linear(const LayerBuilder& layer, const std::string& part, int inputs, int outputs)
    : weights_(layer.model.weights.matrix(layer.name(part + ".weight"), inputs, outputs)) {
  if (!layer.has(part + ".bias")) return;
  bias_ = layer.model.weights.bias(*weights_, layer.name(part + ".bias"), outputs, {{0, outputs, outputs}});
}

void project(Backend& backend, HostWeights* host_weights, Rows x, std::span<const Projection> projections) {
  std::array<Projection, ops::Project::kMaxProjections> present;
  size_t count = 0;
  const auto run = [&] {
    const std::span some = std::span(present).first(std::exchange(count, 0));
    host_weights != nullptr ? host_weights->project(x, some) : backend.run(ops::Project{x, some});
  };
  for (const Projection& projection : projections) {
    if (projection.out != nullptr) present[count++] = projection;
    if (count == present.size()) run();
  }
  if (count > 0) run();
}

}  // namespace moraine
