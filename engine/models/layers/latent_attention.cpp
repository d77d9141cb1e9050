#include "engine/models/layers/latent_attention.h"

#include "core/error.h"
#include "engine/models/layers/latent_expansion.h"
#include "tiers/kv_view.h"

namespace moraine {
namespace {

// The GGUF key that has a head's size. In the newer layout `key` has the cache's size, and KEY_mla has the head's.
std::string head_key(const ModelBuilder& model, const std::string& key) {
  return model.keys.count(key + "_mla", 0, INT32_MAX, 0) > 0 ? key + "_mla" : key;
}

int read_rotary_size(const ModelBuilder& model, int rank) {
  constexpr std::string_view kKey = "rope.dimension_count";
  if (model.keys.count(kKey, 0, INT32_MAX) == 0) return 0;
  return model.head_size(kKey, std::min(KvLayout::kMaxLatentSize - rank, 256));
}

class LatentAttention final : public Branch {
 public:
  LatentAttention(const LayerBuilder& layer, const LatentOptions& options)
      : sizes_(options.sizes),
        rope_(options.rope),
        score_scale_(options.score_scale),
        epsilon_(layer.model.epsilon),
        temperature_(read_query_temperature(layer.model)),
        heads_(layer.model.shape.heads) {
    ModelBuilder& model = layer.model;
    const LatentSizes& sizes = options.sizes;
    const int width = model.shape.width;
    const int key = sizes.rank + sizes.rotary;
    const int queries = model.joined("attention.head_count", heads_, sizes.plain + sizes.rotary);
    if (layer.has("attn_q.weight")) {
      q_ = {layer, "attn_q", width, queries};
    } else {
      q_down_ = {layer, "attn_q_a", width, model.keys.count("attention.q_lora_rank", 8, kMaxWidth)};
      q_norm_ = layer.vector("attn_q_a_norm.weight", q_down_.outputs());
      q_ = {layer, "attn_q_b", q_down_.outputs(), queries};
    }
    key_ = {layer, "attn_kv_a_mqa", width, key};
    key_norm_ = layer.vector("attn_kv_a_norm.weight", sizes.rank);
    take_head_matrices(layer);
    output_ = {layer, "attn_output", heads_ * sizes.value, width};

    if (options.gated) gate_ = {layer, "attn_gate", width, heads_ * sizes.value};

    if (options.indexer && !model.builds_mtp()) take_indexer(layer, options);
    cache_ = model.add_paged({1, key, sizes.rank});
    model.will_attend(cache_, 1.0 * heads_ * (key + sizes.rank), choice_);
    model.shape.head_inputs = std::max(queries, heads_ * sizes.rank);
    const int values = heads_ * sizes.value;
    temporaries_ = {model,
                    {q_down_.outputs(), q_down_.outputs(), queries, key, gate_.outputs(), heads_,
                     std::max(heads_ * key, values), std::max(heads_ * sizes.rank, values)},
                    indexer_ ? indexer_->scratch_end() : 0};
    if (choice_.listed == 0 && !model.builds_mtp()) {
      expansion_.emplace(LatentExpansion::Heads{heads_, sizes.rank, sizes.rotary, sizes.plain, sizes.value}, to_latent_,
                         from_latent_);
    }
  }

  void run(const Step& step, Rows out, Rows x, float scale) const override {
    const auto [narrow, normed, q, key, gate, log_sum, wide, attended] = temporaries_.in(step);
    if (step.stores_only) {
      project(step, x, {key_.into(key)});
      return store(step, {}, key);
    }
    const auto index_keys = indexer_ ? indexer_->for_keys(step) : std::array<Projection, 2>{};
    project(step, x,
            {q_down_ ? q_down_.into(narrow) : q_.into(q), key_.into(key), gate_.into(gate),
             indexer_ ? indexer_->from_input(step) : Projection{}, index_keys[0], index_keys[1]});
    if (indexer_) indexer_->store_keys(step);
    if (q_down_) {
      step.backend.run(ops::RmsNorm{normed, narrow, floats(q_norm_), epsilon_});
      project(step, normed, {q_.into(q), indexer_ ? indexer_->from_query_latent(step) : Projection{}});
    }
    if (indexer_) indexer_->select(step);

    // A stretch of rows is one sequence that is expanded, or any number that are not.
    const Buffers buffers{wide, attended.data, log_sum.data};
    const std::span<const Segment> segments = step.batch.segments;
    for (int first = 0, next = 0; first < x.count;) {
      const bool is_expanded = expands(step, next, wide);
      for (++next; !is_expanded && next < std::ssize(segments) && !expands(step, next, wide);) ++next;
      const int end = next < std::ssize(segments) ? segments[next].first_row : x.count;
      const StepPart part(step, first, end - first);
      first = end;
      const Rows values = is_expanded ? attend_expanded(part, part.of(q), part.of(key), buffers)
                                      : attend_absorbed(part, part.of(q), part.of(key), buffers);
      if (gate_) step.backend.run(ops::ApplyGates{values, part.of(gate)});
      project(step, values, {output_.added_to(part.of(out), scale)});
    }
  }

 private:
  // Scratch that each stretch of rows uses anew.
  struct Buffers {
    Rows wide;
    float* attended;
    float* log_sum;
  };

  // On the CPU a prompt's tokens must get the bits that they would get in decode, so only a GPU expands.
  bool expands(const Step& step, int segment, Rows wide) const {
    return expansion_ && step.kv.is_on_gpu() && !step.batch.is_decode() &&
           expansion_->pays(step.batch.segments[segment], wide);
  }

  // With the key's up-projection absorbed into the query, MLA is multi-query attention over the latents. For one token:
  //
  //   q          [heads][plain | rotary]   from x, directly or through a low-rank projection
  //   key        [rank | rotary]           all that the cache stores; its latent part is the value too
  //   absorbed   [heads][rank | rotary]    q's plain part times to_latent_, with the rotary part copied
  //   attended   [heads][rank]             each head's weighted sum of latents
  //   values     [heads][value]            attended times from_latent_, in the buffer that `absorbed` no longer needs
  Rows attend_absorbed(const Step& step, Rows q, Rows key, const Buffers& buffers) const {
    const Rows absorbed{buffers.wide.data, q.count, heads_ * key.width};
    const Rows attended{buffers.attended, q.count, heads_ * sizes_.rank};
    const Rows values{buffers.wide.data, q.count, heads_ * sizes_.value};
    step.backend.run(ops::ProjectHeads{absorbed, q, *to_latent_, heads_});
    store(step, absorbed, key);
    Attention attention{.out = attended,
                        .log_sum = buffers.log_sum,
                        .q = absorbed,
                        .scale = score_scale_,
                        .is_always_dense = choice_.listed == 0};
    choice_.apply(step, attention);
    step.kv.attend(step.batch, cache_, attention);
    step.backend.run(ops::ProjectHeads{values, attended, *from_latent_, heads_});
    return values;
  }

  // The queries stay as they are, and the heads' keys and values are made in the buffer that absorbing would take.
  Rows attend_expanded(const Step& step, Rows q, Rows key, const Buffers& buffers) const {
    const Rows values{buffers.attended, q.count, heads_ * sizes_.value};
    store(step, {}, key);
    const Qkv queries{.q = q, .rope = rope_.from(sizes_.plain), .temperature = temperature_};
    step.backend.run(ops::RotateAndStore{step.batch, queries, {.block_tokens = 16, .head_size = q.width / heads_}, {}});
    expansion_.value().attend(step, cache_, {.out = values, .log_sum = buffers.log_sum, .q = q, .scale = score_scale_},
                              buffers.wide);
    return values;
  }

  void store(const Step& step, Rows queries, Rows key) const {
    step.kv.store(step.batch, cache_,
                  {.q = queries,
                   .k = key,
                   .k_norm = floats(key_norm_),
                   .epsilon = epsilon_,
                   .rope = rope_.from(sizes_.rank),
                   .unnormed = sizes_.rotary,
                   .temperature = temperature_});
  }

  void take_indexer(const LayerBuilder& layer, const LatentOptions& options) {
    ModelBuilder& model = layer.model;
    if (options.reuses_choice) {
      if (model.choice.listed == 0)
        model.keys.reject("attention.indexer.types", "leaves the first sparse layer no choice to reuse");
      model.weights.ignore(layer.name("indexer"));  // Some files repeat the tensors in layers that do not use them.
    } else {
      if (!q_down_) model.keys.reject("attention.q_lora_rank", "is needed, since the indexer reads the query latent");
      indexer_.emplace(layer, *options.indexer, q_down_.outputs());
    }
    choice_ = model.choice;
  }

  // The older layout has one matrix, with each head's plain key and then its value. Some files have both layouts.
  void take_head_matrices(const LayerBuilder& layer) {
    Weights& weights = layer.model.weights;
    const auto [rank, rotary, plain, value] = sizes_;
    const std::string joined = layer.name("attn_kv_b.weight");
    if (layer.has("attn_k_b.weight")) {
      to_latent_ = weights.head_matrices(layer.name("attn_k_b.weight"), plain, rank, heads_);
      from_latent_ = weights.head_matrices(layer.name("attn_v_b.weight"), rank, value, heads_);
      weights.ignore(joined);
    } else {
      to_latent_ = weights.transposed(joined, rank, heads_ * (plain + value), {0, plain, plain + value});
      const ScaledMatrix* values =
          weights.picked(joined, rank, heads_ * (plain + value), {{plain, value, plain + value}});
      if (values->scale != 1) bad_input("tensor {} has a scale, which ops on single heads cannot apply", quote(joined));
      from_latent_ = values;
    }
  }

  LatentSizes sizes_;
  RopeTable rope_;
  float score_scale_;
  float epsilon_;
  QueryTemperature temperature_;
  int heads_;
  int cache_ = 0;
  Linear q_down_, q_, key_, gate_, output_;
  const Matrix* q_norm_ = nullptr;
  const Matrix* key_norm_ = nullptr;
  const Matrix* to_latent_ = nullptr;
  const Matrix* from_latent_ = nullptr;
  std::optional<Indexer> indexer_;
  Choice choice_;
  std::optional<LatentExpansion> expansion_;  // for dense attention
  Temporaries<8> temporaries_;
};

}  // namespace

LatentSizes::LatentSizes(const ModelBuilder& model)
    : rank(model.head_size("attention.kv_lora_rank", KvLayout::kMaxLatentValues)),
      rotary(read_rotary_size(model, rank)),
      plain(model.head_size(head_key(model, "attention.key_length"), KvLayout::kMaxLatentSize) - rotary),
      value(model.head_size(head_key(model, "attention.value_length"), KvLayout::kMaxLatentSize)) {
  if (plain <= 0) model.keys.reject(head_key(model, "attention.key_length"), "is no more than rope.dimension_count");
}

std::unique_ptr<Branch> make_latent_attention(const LayerBuilder& layer, const LatentOptions& options) {
  return std::make_unique<LatentAttention>(layer, options);
}

}  // namespace moraine
