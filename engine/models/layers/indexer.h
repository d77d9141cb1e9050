#pragma once

#include "engine/models/layers/key_maker.h"
#include "engine/models/rope.h"

namespace moraine {

// The first level of a choice in two levels: the best blocks of keys, to which later indexers keep.
struct CandidateBlocks {
  Carried blocks;  // [rows][count], as int32_t; of width 0 if there are none
  int size = 0;
};

struct IndexerOptions {
  // What the indexer ranks, and what attention.indexer.top_k counts.
  enum class Unit {
    kKeys,    // its keys, of which attention has one each too
    kPools,   // keys that each pool several tokens, where attention has a key for each token; top_k counts tokens
    kBlocks,  // blocks of keys.key_block tokens, by their best one. Each query head chooses for one KV head
  };

  KeyMakerOptions keys;       // without a projection, it only says what is in `cache`
  int cache = 0;              // of keys that are made elsewhere
  RopeTable rope;             // of its queries and keys
  bool rotates_last = false;  // RoPE takes the end of a head, and not its start
  Unit unit = Unit::kKeys;
  bool with_tail = false;  // for kPools: attention also sees the tokens of the unfinished pool
  int forced_blocks = 0;   // for kBlocks: so many of the newest are always chosen
  CandidateBlocks candidates;
  bool proposes = false;  // it makes the candidates, in place of keeping to them
};

int indexer_head_size(const ModelBuilder& model);
// DeepSeek V3.2's: a key for each token, through a LayerNorm. It has no RoPE until the caller gives it one.
IndexerOptions token_indexer(const ModelBuilder& model);
// Qwen's and MiniMax's, whose keys are made as attention's own are.
IndexerOptions plain_indexer(const ModelBuilder& model, const RopeTable& rope, IndexerOptions::Unit unit);

// The indexer of sparse attention (DeepSeek's DSA): small queries and keys of its own pick the top-k keys that a token
// attends to. The model's constant factors are left out of the scores, since they change no order. Making one sets
// ModelBuilder::choice.
//
// Its projections share their inputs with attention's own, so the attention layer runs them along with those:
//
//   for_keys() and from_input() on x  ->  store_keys()  ->  from_query_latent() on the normalised latent  ->  select()
class Indexer {
 public:
  // `rank` is the width of the query latent. With 0, the queries come from the layer's input, and all heads weigh 1.
  Indexer(const LayerBuilder& layer, const IndexerOptions& options, int rank);

  // Where the attention layer's Temporaries may start.
  int scratch_end() const { return temporaries_.end(); }

  void store_keys(const Step& step) const;
  // Each is empty where there is nothing to project.
  std::array<Projection, 2> for_keys(const Step& step) const;
  Projection from_input(const Step& step) const;
  Projection from_query_latent(const Step& step) const;
  // Leaves the choice in Activations::selected.
  void select(const Step& step) const;

 private:
  void read_counts(const Hyperparameters& keys, int heads);
  void declare_needs(ModelBuilder& model, int heads) const;
  ops::ExpandPools expansion() const;
  bool keeps_to_candidates() const;
  Rope rope() const;

  IndexerOptions options_;
  float epsilon_;
  std::optional<KeyMaker> keys_;
  Linear weights_, q_;
  const Matrix* q_norm_ = nullptr;
  const Matrix* even_weights_ = nullptr;
  int count_ = 0;  // of its own keys, or blocks, that it keeps in a list
  int lists_ = 1;
  Choice choice_;
  Temporaries<4> temporaries_;
};

}  // namespace moraine
