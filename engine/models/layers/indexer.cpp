#include "engine/models/layers/indexer.h"

#include <fmt/core.h>

#include "tiers/kv_view.h"

namespace moraine {

int indexer_head_size(const ModelBuilder& model) {
  return model.head_size("attention.indexer.key_length", IndexerTopK::kMaxHeadSize);
}

IndexerOptions token_indexer(const ModelBuilder& model) {
  return {.keys = {.size = indexer_head_size(model), .projection = "indexer.attn_k", .layer_norm = "indexer.k_norm"}};
}

IndexerOptions plain_indexer(const ModelBuilder& model, const RopeTable& rope, IndexerOptions::Unit unit) {
  return {.keys = {.size = indexer_head_size(model), .projection = "indexer.k_proj", .rms_norm = "indexer.k_norm"},
          .rope = rope,
          .unit = unit};
}

Indexer::Indexer(const LayerBuilder& layer, const IndexerOptions& options, int rank)
    : options_(options), epsilon_(layer.model.epsilon) {
  ModelBuilder& model = layer.model;
  const int size = options.keys.size;
  if (!options.keys.projection.empty()) options_.cache = keys_.emplace(layer, options.keys).cache();
  if (size < options.rope.dims())
    model.keys.reject("attention.indexer.key_length", "is less than rope.dimension_count");
  const int heads = model.keys.count("attention.indexer.head_count", 1, 256);
  const bool by_head = options.unit == IndexerOptions::Unit::kBlocks;
  if (rank > 0) {
    weights_ = {layer, "indexer.proj", model.shape.width, heads};
    q_ = {layer, "indexer.attn_q_b", rank, heads * size};
  } else {
    q_ = {layer, "indexer.q_proj", model.shape.width, heads * size};
    q_norm_ = layer.vector("indexer.q_norm.weight", size);
    if (!by_head) even_weights_ = model.weights.ones(heads);
  }
  read_counts(model.keys, heads);
  const int kept = std::max(lists_ * count_, options.candidates.blocks.width);
  temporaries_ = {model,
                  {q_.outputs(), by_head ? 0 : heads, kept, lists_ * count_},
                  keys_ ? keys_->scratch_end() : options.keys.scratch_start};
  declare_needs(model, heads);
  model.choice = choice_;
}

void Indexer::read_counts(const Hyperparameters& keys, int heads) {
  using Unit = IndexerOptions::Unit;
  constexpr std::string_view kKey = "attention.indexer.top_k";
  const int ratio = options_.keys.ratio;
  count_ = keys.count(kKey, 1, IndexerTopK::kMaxCount);
  if (options_.unit == Unit::kPools) {
    if (count_ % ratio != 0) keys.reject(kKey, fmt::format("is {}, expected a multiple of {}", count_, ratio));
    count_ /= ratio;
  }
  if (options_.unit == Unit::kBlocks) lists_ = heads;

  choice_.by_head = options_.unit == Unit::kBlocks;
  choice_.listed = options_.unit == Unit::kKeys ? count_ : expansion().listed();
  choice_.idle_until = count_ * ratio * (choice_.by_head ? options_.keys.key_block : 1);
  if (options_.unit == Unit::kPools && !options_.with_tail) choice_.idle_until = 0;
  if (const CandidateBlocks& candidates = options_.candidates; candidates.size > 0) {
    choice_.idle_until = std::min(choice_.idle_until, candidates.blocks.width * candidates.size * ratio);
  }
}

void Indexer::declare_needs(ModelBuilder& model, int heads) const {
  const int ratio = options_.keys.ratio;
  const CandidateBlocks& candidates = options_.candidates;
  ModelShape::Selecting& needs = model.shape.selecting;
  needs.ratio = needs.ratio == 0 ? ratio : std::min(needs.ratio, ratio);
  needs.count = std::max({needs.count, count_, candidates.blocks.width});
  needs.heads = heads;
  needs.listed = std::max(needs.listed, choice_.listed);
  needs.lists = std::max(needs.lists, lists_);

  if (options_.proposes) model.will_read(options_.cache, q_.outputs());
  const Choice read{.listed = keeps_to_candidates() ? candidates.blocks.width * candidates.size : 0};
  model.will_read(options_.cache, q_.outputs(), read);
}

// The top-k keys lie in the top-k blocks. So if the candidates are more than that, besides the one that is forced, the
// indexer that proposes them may keep to them too, and need not scan every key twice.
bool Indexer::keeps_to_candidates() const {
  return options_.candidates.size > 0 && (!options_.proposes || count_ < options_.candidates.blocks.width);
}

ops::ExpandPools Indexer::expansion() const {
  const bool of_blocks = options_.unit == IndexerOptions::Unit::kBlocks;
  return {.count = count_,
          .ratio = of_blocks ? options_.keys.key_block : options_.keys.ratio,
          .with_tail = options_.with_tail,
          .tail_is_pool = of_blocks,
          .lists = lists_};
}

Rope Indexer::rope() const {
  return options_.rotates_last ? options_.rope.ending_at(options_.keys.size) : options_.rope.get();
}

std::array<Projection, 2> Indexer::for_keys(const Step& step) const {
  return keys_ ? keys_->projections(step) : std::array<Projection, 2>{};
}

void Indexer::store_keys(const Step& step) const {
  if (keys_) keys_->store(step, rope());
}

Projection Indexer::from_input(const Step& step) const {
  if (!choice_.is_made_in(step)) return {};
  return weights_ ? weights_.into(temporaries_.in(step)[1]) : q_.into(temporaries_.in(step)[0]);
}

Projection Indexer::from_query_latent(const Step& step) const {
  return choice_.is_made_in(step) ? q_.into(temporaries_.in(step)[0]) : Projection{};
}

void Indexer::select(const Step& step) const {
  if (!choice_.is_made_in(step)) return;
  const auto [q, weights, scores, pools] = temporaries_.in(step);
  rotate_heads(step, q, options_.keys.size, rope(), q_norm_, epsilon_);
  if (even_weights_ != nullptr) copy_rows(step, weights, row_of(even_weights_));
  const bool expands = options_.unit != IndexerOptions::Unit::kKeys;
  IndexerTopK selection{.keys = expands ? reinterpret_cast<int32_t*>(pools.data) : step.memory.selected,
                        .scores = scores.data,
                        .count = count_,
                        .q = q,
                        .weights = weights,
                        .block = choice_.by_head ? options_.keys.key_block : 1,
                        .forced = options_.forced_blocks,
                        .by_head = choice_.by_head};

  const CandidateBlocks& candidates = options_.candidates;
  auto* blocks = reinterpret_cast<int32_t*>(candidates.blocks.in(step).data);
  if (options_.proposes) {
    IndexerTopK proposal = selection;
    proposal.keys = blocks;
    proposal.count = candidates.blocks.width;
    proposal.block = candidates.size;
    proposal.forced = 1;
    step.kv.select(step.batch, options_.cache, proposal);
  }
  if (keeps_to_candidates()) selection.within = {blocks, candidates.blocks.width, candidates.size};
  step.kv.select(step.batch, options_.cache, selection);
  if (!expands) return;

  ops::ExpandPools expand = expansion();
  expand.batch = step.batch;
  expand.tokens = step.memory.selected;
  expand.pools = selection.keys;
  step.backend.run(expand);
}

}  // namespace moraine
