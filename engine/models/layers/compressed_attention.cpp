#include "engine/models/layers/compressed_attention.h"

#include "tiers/kv_view.h"

namespace moraine {
namespace {

class CompressedAttention final : public Branch {
 public:
  CompressedAttention(const LayerBuilder& layer, const CompressedOptions& options)
      : rope_(options.rope),
        epsilon_(layer.model.epsilon),
        size_(layer.model.head_size("attention.key_length", KvLayout::kMaxLatentValues)),
        groups_(layer.model.keys.count("attention.output_group_count", 1, layer.model.shape.heads)) {
    ModelBuilder& model = layer.model;
    const int heads = model.shape.heads;
    const int all_heads = model.joined("attention.head_count", heads, size_);
    if (heads % groups_ != 0) model.keys.reject("attention.output_group_count", "does not divide attention.head_count");
    q_down_ = {layer, "attn_q_a", model.shape.width, model.keys.count("attention.q_lora_rank", 8, kMaxWidth)};
    q_norm_ = layer.vector("attn_q_a_norm.weight", q_down_.outputs());
    q_ = {layer, "attn_q_b", q_down_.outputs(), all_heads};
    if (options.shared == nullptr) ones_ = model.weights.ones(size_);
    key_ = {layer, "attn_kv", model.shape.width, size_};
    key_norm_ = layer.vector("attn_kv_a_norm.weight", size_);
    sinks_ = layer.vector("attn_sinks.weight", heads);
    const int grouped =
        model.joined("attention.output_lora_rank", groups_, model.head_size("attention.output_lora_rank", kMaxWidth));
    group_outputs_ = model.weights.head_matrices(layer.name("attn_output_a.weight"), all_heads / groups_,
                                                 grouped / groups_, groups_);
    output_ = {layer, "attn_output_b", grouped, model.shape.width};

    window_ = model.add_window({1, size_, size_});
    if (options.ratio > 0) {
      options.shared == nullptr ? take_own_keys(layer, options.ratio) : take_shared_keys(layer, options);
      model.will_attend(*cache_, 2.0 * all_heads, choice_);
    }
    model.shape.head_inputs = all_heads;
    temporaries_ = {
        model, {q_down_.outputs(), q_down_.outputs(), all_heads, size_, all_heads, heads, grouped}, scratch_in_use()};
  }

  // One softmax covers two sets of keys, which are attended to in turn and merged by their log-sum-exp:
  //
  //   1. The compressors pool this step's tokens into the paged cache.
  //   2. The queries come through a low-rank projection, and attend to the sliding window and to the sinks.
  //   3. The same queries attend to the pooled keys, or to the indexer's top-k of them, without the sinks.
  //   4. The heads go through a grouped low-rank projection, and then through the output's.
  void run(const Step& step, Rows out, Rows x, float scale) const override {
    const auto [narrow, normed, q, key, attended, log_sum, grouped] = temporaries_.in(step);
    Qkv qkv{.k = key,
            .q_norm = floats(ones_),
            .k_norm = floats(key_norm_),
            .epsilon = epsilon_,
            .rope = rope_.ending_at(size_)};
    const bool attends = !step.stores_only;
    const auto index_keys = indexer_ ? indexer_->for_keys(step) : std::array<Projection, 2>{};
    const auto pooled_keys = compressor_ ? compressor_->projections(step) : std::array<Projection, 2>{};
    project(step, x,
            {index_keys[0], index_keys[1], pooled_keys[0], pooled_keys[1], key_.into(key),
             attends ? q_down_.into(narrow) : Projection{},
             attends && indexer_ ? indexer_->from_input(step) : Projection{}});
    store_pooled_keys(step);
    if (!attends) return step.kv.attend_window(step.batch, window_, qkv, {});
    step.backend.run(ops::RmsNorm{normed, narrow, floats(q_norm_), epsilon_});
    project(step, normed, {q_.into(q), indexer_ ? indexer_->from_query_latent(step) : Projection{}});

    Attention attention{.out = attended,
                        .log_sum = log_sum.data,
                        .q = q,
                        .scale = 1 / std::sqrt(static_cast<float>(size_)),
                        .sinks = floats(sinks_)};
    qkv.q = q;
    step.kv.attend_window(step.batch, window_, qkv, attention);
    attention.sinks = nullptr;
    if (indexer_) indexer_->select(step);
    choice_.apply(step, attention);
    if (cache_) step.kv.attend(step.batch, *cache_, attention, /*merge=*/true);

    // The values were rotated, being keys, so the result is turned back to be relative to this token.
    rotate_heads(step, attended, size_, rope_.reversed().ending_at(size_));
    step.backend.run(ops::ProjectHeads{grouped, attended, *group_outputs_, groups_});
    project(step, grouped, {output_.added_to(out, scale)});
  }

 private:
  // All that takes a projection of the layer's input has buffers of its own.
  int scratch_in_use() const {
    return std::max({indexer_ ? indexer_->scratch_end() : 0, compressor_ ? compressor_->scratch_end() : 0,
                     index_keys_ ? index_keys_->scratch_end() : 0});
  }

  void store_pooled_keys(const Step& step) const {
    if (indexer_) indexer_->store_keys(step);
    if (!compressor_) return;
    if (!index_keys_) return compressor_->store(step, rope_.ending_at(size_));
    compressor_->store(step, rope_.ending_at(size_), [&](Rows keys) {
      project(step, keys, {index_keys_->projections(step)[0]});
      index_keys_->store(step, rope_.ending_at(index_size_));
    });
  }

  void take_own_keys(const LayerBuilder& layer, int ratio) {
    if (layer.has("indexer.attn_q_b.weight")) {
      const KeyMakerOptions keys = compressor_options("indexer_compressor_", indexer_head_size(layer.model), ratio);
      indexer_.emplace(layer, IndexerOptions{.keys = keys, .rope = rope_, .rotates_last = true}, q_down_.outputs());
      choice_ = layer.model.choice;
    }
    KeyMakerOptions pooled = compressor_options("attn_compressor_", size_, ratio);
    pooled.scratch_start = scratch_in_use();
    cache_ = compressor_.emplace(layer, pooled).cache();
  }

  void take_shared_keys(const LayerBuilder& layer, const CompressedOptions& options) {
    SharedCompression& shared = *options.shared;
    index_size_ = indexer_head_size(layer.model);
    if (options.makes_keys) {
      KeyMakerOptions pooled = compressor_options("attn_compressor_", size_, options.ratio);
      pooled.has_ape = false;
      shared.ratio = options.ratio;
      shared.cache = compressor_.emplace(layer, pooled).cache();
      const KeyMakerOptions keys{.size = index_size_,
                                 .ratio = options.ratio,
                                 .projection = "indexer.attn_k",
                                 .rms_norm = "indexer.k_norm",
                                 .key_block = shared.key_block,
                                 .pooled_input = size_,
                                 .scratch_start = compressor_->scratch_end()};
      shared.index_cache = index_keys_.emplace(layer, keys).cache();
    }
    if (options.chooses) {
      const IndexerOptions indexer{
          .keys = {.size = index_size_, .ratio = options.ratio, .scratch_start = scratch_in_use()},
          .cache = shared.index_cache,
          .rope = rope_,
          .rotates_last = true,
          .candidates = shared.candidates,
          .proposes = options.proposes};
      indexer_.emplace(layer, indexer, q_down_.outputs());
    }
    cache_ = shared.cache;
    choice_ = layer.model.choice;
  }

  RopeTable rope_;
  float epsilon_;
  int size_;
  int groups_;
  int window_ = 0;
  int index_size_ = 0;
  std::optional<int> cache_;  // of the pooled keys
  Choice choice_;
  Linear q_down_, q_, key_, output_;
  const Matrix* q_norm_ = nullptr;
  const Matrix* ones_ = nullptr;
  const Matrix* key_norm_ = nullptr;
  const Matrix* sinks_ = nullptr;
  const Matrix* group_outputs_ = nullptr;
  std::optional<Indexer> indexer_;
  std::optional<KeyMaker> compressor_;
  std::optional<KeyMaker> index_keys_;  // where they come from the compressor's
  Temporaries<7> temporaries_;
};

}  // namespace

std::unique_ptr<Branch> make_compressed_attention(const LayerBuilder& layer, const CompressedOptions& options) {
  return std::make_unique<CompressedAttention>(layer, options);
}

}  // namespace moraine
