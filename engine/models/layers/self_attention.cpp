#include "engine/models/layers/self_attention.h"

#include <fmt/core.h>

#include "engine/models/layers/qkv_tensors.h"
#include "tiers/kv_view.h"

namespace moraine {
namespace {

class SelfAttention final : public Branch {
 public:
  SelfAttention(const LayerBuilder& layer, const AttentionOptions& options)
      : options_(options), epsilon_(layer.model.epsilon), temperature_(read_query_temperature(layer.model)) {
    ModelBuilder& model = layer.model;
    const int heads = layer.count("attention.head_count", 1, model.shape.heads);
    const int size = attention_head_size(model, options.own_sizes);
    kv_ =
        read_kv_shape(layer, heads, size, options.own_sizes ? "attention.value_length_swa" : "attention.value_length");
    if (options.score_scale == 0) options_.score_scale = 1 / std::sqrt(static_cast<float>(size));
    take_tensors(layer, heads);
    if (options.indexer) take_indexer(layer);
    if (options.borrows != nullptr) borrow(layer);

    if (options.windowed) {
      cache_ = model.add_window(kv_);
    } else {
      cache_ = options.borrows != nullptr ? lent_.cache : model.add_paged(kv_);
      model.will_attend(cache_, 1.0 * heads * (size + value_size()), choice_);
    }
    if (options.lends != nullptr) lend(model);
    temporaries_ = {
        model,
        {q_.outputs(), kv_.kv_heads * size, kv_.kv_heads * value_size(), gate_.outputs(), heads * value_size(), heads},
        indexer_ ? indexer_->scratch_end() : 0};
  }

  void run(const Step& step, Rows out, Rows x, float scale) const override {
    const auto index_keys = indexer_ ? indexer_->for_keys(step) : std::array<Projection, 2>{};
    auto [q, k, v, gate, attended, log_sum] = temporaries_.in(step);
    if (step.stores_only) q = gate = attended = {};
    project(step, x,
            {q_.into(q), k_.into(k), v_.into(v, options_.value_scale), gate_.into(gate),
             indexer_ ? indexer_->from_input(step) : Projection{}, index_keys[0], index_keys[1]});
    if (indexer_) indexer_->store_keys(step);
    if (indexer_) indexer_->select(step);
    if (options_.row_norms) {
      step.backend.run(ops::RmsNorm{q, q, floats(q_norm_), epsilon_});
      step.backend.run(ops::RmsNorm{k, k, floats(k_norm_), epsilon_});
    }
    if (value_norm_ != nullptr) {
      step.backend.run(
          ops::RmsNorm{rows_of(v, value_size()), rows_of(v_ ? v : k, value_size()), floats(value_norm_), epsilon_});
    }
    if (lent_.keys.width > 0) exchange_window(step, k, v);
    const Qkv qkv{.q = q,
                  .k = k,
                  .v = v,
                  .q_norm = options_.head_norms ? floats(q_norm_) : nullptr,
                  .k_norm = options_.head_norms ? floats(k_norm_) : nullptr,
                  .epsilon = epsilon_,
                  .rope = options_.rope.get(),
                  .temperature = temperature_};
    attend(step, qkv,
           {.out = attended, .log_sum = log_sum.data, .q = q, .scale = options_.score_scale, .sinks = floats(sinks_)});
    if (step.stores_only) return;
    if (gate_) step.backend.run(ops::ApplyGates{attended, gate});
    project(step, attended, {output_.added_to(out, scale)});
  }

 private:
  int value_size() const { return kv_.narrow_values > 0 ? kv_.narrow_values : kv_.head_size; }

  void take_tensors(const LayerBuilder& layer, int heads) {
    const int width = layer.model.shape.width;
    const int size = kv_.head_size;
    const bool is_fused = layer.has("attn_qkv.weight");
    const bool values_are_keys = options_.value_norms && !is_fused && !layer.has("attn_v.weight");
    if ((options_.gated || values_are_keys) && value_size() != size) {
      layer.model.keys.reject("attention.value_length", fmt::format("is {}, expected {}", value_size(), size));
    }
    const QkvTensors tensors(layer, (options_.gated ? 2 : 1) * heads * size, kv_.kv_heads * size,
                             kv_.kv_heads * value_size());
    q_ = options_.gated ? tensors.queries({0, size, 2 * size}) : tensors.queries();
    if (options_.gated) gate_ = tensors.queries({size, size, 2 * size});
    if (options_.head_gates) gate_ = {layer, "attn_gate", width, heads};
    const bool has_norms = options_.head_norms || options_.row_norms;
    if (has_norms) q_norm_ = layer.vector("attn_q_norm.weight", options_.row_norms ? q_.outputs() : size);
    if (options_.borrows == nullptr) {
      k_ = tensors.keys();
      if (!values_are_keys) v_ = tensors.values();
      if (has_norms) k_norm_ = layer.vector("attn_k_norm.weight", options_.row_norms ? k_.outputs() : size);
      if (options_.value_norms) value_norm_ = layer.model.weights.ones(value_size());
    }
    output_ = {layer, "attn_output", heads * value_size(), width};
    if (options_.sinks) sinks_ = layer.vector("attn_sinks.weight", heads);
  }

  void take_indexer(const LayerBuilder& layer) {
    indexer_.emplace(layer, *options_.indexer, /*rank=*/0);
    choice_ = layer.model.choice;
    if (choice_.by_head) layer.model.keys.count("attention.indexer.head_count", kv_.kv_heads, kv_.kv_heads);
  }

  void lend(ModelBuilder& model) {
    lent_ = {.shape = kv_, .cache = cache_, .key_norm = k_norm_};
    if (options_.windowed) {
      lent_.keys = model.add_carried(kv_.kv_heads * kv_.head_size);
      lent_.values = model.add_carried(kv_.kv_heads * value_size());
    }
    *options_.lends = lent_;
  }

  // Some files keep a borrower's own matrices, which the model never uses.
  void borrow(const LayerBuilder& layer) {
    lent_ = *options_.borrows;
    if (lent_.shape.kv_heads != kv_.kv_heads || lent_.shape.head_size != kv_.head_size) {
      layer.model.keys.reject("attention.shared_kv_layers",
                              fmt::format("leaves layer {} no cache of its shape to share", layer.index));
    }
    k_norm_ = lent_.key_norm;
    layer.model.weights.reuse(k_norm_);
    for (const char* part : {"attn_k.", "attn_k_norm.", "attn_v."}) layer.model.weights.ignore(layer.name(part));
  }

  void exchange_window(const Step& step, Rows k, Rows v) const {
    for (const auto& [own, carried] : {std::pair{k, lent_.keys.in(step)}, std::pair{v, lent_.values.in(step)}}) {
      k_ ? copy_rows(step, carried, own) : copy_rows(step, own, carried);
    }
  }

  void attend(const Step& step, const Qkv& qkv, Attention attention) const {
    if (options_.windowed) return step.kv.attend_window(step.batch, cache_, qkv, attention);
    if (k_) {
      step.kv.store(step.batch, cache_, qkv);
    } else {
      rotate_heads(step, qkv.q, kv_.head_size, qkv.rope, q_norm_, epsilon_);
    }
    if (step.stores_only) return;
    choice_.apply(step, attention);
    step.kv.attend(step.batch, cache_, attention);
  }

  AttentionOptions options_;  // whose pointers are good only in the constructor
  float epsilon_;
  QueryTemperature temperature_;
  KvShape kv_;
  int cache_ = 0;
  LentKv lent_;
  Linear q_, k_, v_, gate_, output_;
  const Matrix* q_norm_ = nullptr;
  const Matrix* k_norm_ = nullptr;
  const Matrix* value_norm_ = nullptr;
  const Matrix* sinks_ = nullptr;
  std::optional<Indexer> indexer_;
  Choice choice_;
  Temporaries<6> temporaries_;
};

}  // namespace

int attention_head_size(const ModelBuilder& model, bool of_windows) {
  return model.head_size(of_windows ? "attention.key_length_swa" : "attention.key_length", KvLayout::kMaxHeadSize,
                         model.shape.width / model.shape.heads);
}

bool has_window(const Hyperparameters& keys, int layer, int usual_period) {
  constexpr std::string_view kKey = "attention.sliding_window_pattern";
  if (keys.is_list(kKey)) return keys.of_layer(kKey, layer) != 0;
  return (layer + 1) % keys.count(kKey, 1, 1024, usual_period) != 0;
}

std::unique_ptr<Branch> make_self_attention(const LayerBuilder& layer, const AttentionOptions& options) {
  return std::make_unique<SelfAttention>(layer, options);
}

}  // namespace moraine
