#pragma once

#include "engine/models/layers/indexer.h"

namespace moraine {

// The sizes of multi-head latent attention (MLA; DeepSeek-AI, 2024), from the keys of either GGUF layout.
struct LatentSizes {
  explicit LatentSizes(const ModelBuilder& model);

  int rank;    // of the latent: kv_lora_rank
  int rotary;  // the values of a query or key head that RoPE rotates: qk_rope_head_dim; may be 0
  int plain;   // the values that RoPE leaves alone: qk_nope_head_dim
  int value;   // of a value head: v_head_dim
};

struct LatentOptions {
  LatentSizes sizes;
  RopeTable rope;  // may be none, even with a rotary part
  float score_scale = 0;
  std::optional<IndexerOptions> indexer;  // with it, attention is sparse
  bool reuses_choice = false;             // of the last layer that had an indexer, in place of one of its own
  bool gated = false;                     // the heads' results are multiplied by the sigmoid of attn_gate
};

// MLA. The cache holds each token's latent and its one rotary key. In the *absorbed* form, queries are carried into the
// latent's space and results out of it, so no head's keys or values are formed. A GPU takes a long chunk of a prompt in
// the expanded form instead: see LatentExpansion.
std::unique_ptr<Branch> make_latent_attention(const LayerBuilder& layer, const LatentOptions& options);

}  // namespace moraine
