#pragma once

#include <cmath>
#include <span>

#include "core/ops/activation.h"
#include "core/ops/batch.h"
#include "core/ops/kv_layout.h"
#include "core/tensor.h"

// The arguments that several ops share. A pointer is device memory unless its comment says otherwise.
namespace moraine {

// out = scale * (x weights^T + bias), added to `out` if `accumulate`. `out` is [x.count][weights.rows].
struct Projection {
  float* out = nullptr;
  Matrix weights;
  const float* bias = nullptr;  // optional
  float scale = 1;
  bool accumulate = false;

  void each_buffer(auto&& visit, size_t rows) {
    visit(out, rows * weights.rows), visit(weights), visit(bias, weights.rows);
  }
};

enum class RopeStyle {
  kPairs,   // rotates (2i, 2i + 1)
  kHalves,  // rotates (i, i + dims / 2)
};

// RoPE over a head's `dims` values from `first`. Pair i turns by position * frequencies[i], a product taken in float.
struct Rope {
  RopeStyle style = RopeStyle::kHalves;
  int dims = 0;
  const float* frequencies = nullptr;  // [dims / 2]
  float magnitude = 1;                 // multiplies cos and sin
  int first = 0;                       // even
};

// Sharpens attention at far positions, by multiplying each query by at(position).
struct QueryTemperature {
  float scale = 0;  // 0 leaves queries as they are
  int length = 1;

  MORAINE_HD float at(int position) const {
    const int lengths_passed = position / length;
    return 1 + scale * logf(1 + static_cast<float>(lengths_passed));
  }
};

// The inputs of ops::RotateAndStore. Each head of q and k is RMS-normalised (QK-norm), where a weight is given, and
// then gets RoPE. q is then multiplied by its temperature.
struct Qkv {
  Rows q;                         // [rows][heads * head_size]; may be null and 0 wide
  Rows k;                         // [rows][kv_heads * head_size]; null and 0 wide if the layout has no heads
  Rows v;                         // [rows][kv_heads * value size]; not used with a latent (MLA) layout
  const float* q_norm = nullptr;  // [head_size]
  const float* k_norm = nullptr;
  float epsilon = 0;
  Rope rope;
  int unnormed = 0;  // values at the end of a head that the norms, and their weights, leave out; even
  QueryTemperature temperature;

  void each_buffer(auto&& visit, int head_size) {
    visit(q), visit(k), visit(v), visit(rope.frequencies, rope.dims / 2);
    visit(q_norm, head_size - unnormed), visit(k_norm, head_size - unnormed);
  }
};

// Causal grouped-query attention. Query head h uses KV head h / (heads / kv_heads).
struct Attention {
  Rows out;                  // [rows][heads * layout.value_size()]
  float* log_sum = nullptr;  // [rows][heads]: ln of the sum of exp(score) over the keys seen; -infinity for none
  Rows q;
  float scale = 1;
  KvLayout layout;
  const float* sinks = nullptr;  // [heads], optional: the score of one more key, whose value is zero. Not with `merge`
  int window = 0;                // if not 0, a sliding window: a token sees so many keys, its own included
  // For sparse attention, [rows][lists()][selected_count], as IndexerTopK leaves them: a row sees only these keys. Null
  // for dense attention.
  const int32_t* selected = nullptr;
  int selected_count = 0;
  bool selects_by_head = false;  // each KV head has a list of its own
  // Optional, [rows][heads][extent()]: is added to the scaled score of the key that is so many positions back. Not with
  // `selected`, a latent layout, or heads of more than kMaxBiasedHeadSize.
  Rows distance_bias;
  // A promise that this cache is never read through a list, in any step. The CPU may then round keys a chunk at a time.
  bool is_always_dense = false;

  static constexpr int kMaxBiasedHeadSize = 256;

  MORAINE_HD int heads() const { return q.width / layout.head_size; }
  MORAINE_HD int extent() const { return distance_bias.width / heads(); }
  MORAINE_HD int lists() const { return selects_by_head ? layout.kv_heads : 1; }
  MORAINE_HD const int32_t* list(int row, int kv_head) const {
    return selected + (int64_t{row} * lists() + (selects_by_head ? kv_head : 0)) * selected_count;
  }
  // The first key that a token sees.
  MORAINE_HD int first_key(int position) const { return window > 0 && position >= window ? position - window + 1 : 0; }

  void each_buffer(auto&& visit) {
    const size_t rows = q.count;
    visit(out), visit(log_sum, rows * heads()), visit(q), visit(sinks, heads()), visit(distance_bias);
    visit(selected, rows * lists() * selected_count);
  }
};

// The indexer of sparse attention. It keeps, for each row, the top `count` of the keys that the row sees. A key scores
// the sum over heads of weight * max(q . key, 0). Ties go to the lowest key, and NaN ranks last.
struct IndexerTopK {
  static constexpr int kMaxCount = 4096, kMaxHeadSize = 256;

  // Some blocks of keys for each row, as another selection has left them.
  struct Within {
    const int32_t* blocks = nullptr;  // [rows][count]
    int count = 0;
    int size = 0;  // keys in a block
  };

  int32_t* keys = nullptr;  // [rows][lists()][count]: ascending, and then -1 where the row sees too few
  float* scores = nullptr;  // shaped as `keys`: their scores
  int count = 0;
  Rows q;           // [rows][heads * head_size]
  Rows weights;     // [rows][heads]; empty with `by_head`
  KvLayout layout;  // latent
  // Above 1, the choice is among blocks of so many keys, which divides the keys in a KV block. A block scores the
  // maximum of the keys that the row sees in it, and the row's `forced` newest blocks score infinity.
  int block = 1;
  int forced = 0;
  bool by_head = false;  // each head makes a choice of its own, in which a key scores plain q . key
  Within within;         // if given, no other key is scored or kept. Not with `block` or `by_head`

  MORAINE_HD int heads() const { return q.width / layout.head_size; }
  MORAINE_HD int lists() const { return by_head ? heads() : 1; }
  MORAINE_HD float block_score(int index, int keys_seen, float peak) const {
    return index > (keys_seen - 1) / block - forced ? INFINITY : peak;
  }

  void each_buffer(auto&& visit) {
    const size_t rows = q.count;
    visit(keys, rows * lists() * count), visit(scores, rows * lists() * count), visit(q), visit(weights);
    visit(within.blocks, rows * within.count);
  }
};

enum class Scoring { kSoftmax, kSigmoid, kRootSoftplus };

// How an MoE router's logits become Routes: the top-k experts by score are picked, and weighted by their scores.
struct Router {
  float scale = 1;  // multiplies the weights
  Scoring scoring = Scoring::kSoftmax;
  bool normalises = true;       // before `scale`, the weights are divided by their sum
  const float* bias = nullptr;  // [experts], optional: added to the scores for picking only
  // Group-limited routing: the experts form `groups` equal runs, of which only the best `groups_used` are picked from.
  // A group scores the sum of its `group_best`, 1 or 2, best biased scores. Ties go to the lowest group.
  int groups = 1;
  int groups_used = 1;
  int group_best = 2;
  // Hash routing, if not null: [vocabulary][per_token], each token id's experts, in place of top-k. An expert that a
  // token names twice gets both weights in its first place, and -1 in the other.
  const int32_t* table = nullptr;
  const TokenId* tokens = nullptr;  // [rows]; only with `table`

  static constexpr int kMaxGroups = 32;

  void each_buffer(auto&& visit, const Rows& logits) {
    visit(bias, logits.width), visit(table, 1), visit(tokens, logits.count);
  }
};

// The router's choices: each token's experts, best first. One (token, expert) pair is a *route*. Ties go to the lowest
// index.
struct Routes {
  int32_t* experts = nullptr;  // [rows][per_token]; -1 for none
  float* weights = nullptr;    // [rows][per_token]
  int per_token = 0;

  static constexpr int kMaxPerToken = 32;
  static constexpr int kMaxExperts = 1024;

  Routes from_row(int64_t row) const { return {experts + row * per_token, weights + row * per_token, per_token}; }

  void each_buffer(auto&& visit, int rows) { visit(experts, rows * per_token), visit(weights, rows * per_token); }
};

// One expert computes down(activation(gate x, up x)).
struct ExpertAddress {
  const std::byte* gate = nullptr;  // [hidden][width]; null when the expert is not in this memory
  const std::byte* up = nullptr;    // [hidden][width]; of no bytes unless Activation::has_up()
  const std::byte* down = nullptr;  // [width][hidden]
};

// The routed experts of one layer, as one device sees them.
struct ExpertTable {
  const ExpertAddress* addresses = nullptr;  // [count]
  int count = 0;                             // one past the last expert to run
  int width = 0;                             // of the residual stream
  int hidden = 0;                            // an expert's intermediate size
  DType gate_type = DType::kF32;
  DType up_type = DType::kF32;
  DType down_type = DType::kF32;
  int first = 0;  // the first expert to run; see holds()
  Activation activation;
  const float* biases = nullptr;       // optional: for each expert [hidden | hidden | width], of gate, up and down
  const int32_t* bias_rows = nullptr;  // optional: [count], the row of `biases` and of `scales` for each address
  const float* scales = nullptr;  // optional: for each expert, the factors of its three products, before the biases

  MORAINE_HD float scale_of(int expert, int part) const {
    return scales == nullptr ? 1 : scales[3 * (bias_rows == nullptr ? expert : bias_rows[expert]) + part];
  }

  // An expert's row of `biases`, or null if the layer has none.
  MORAINE_HD const float* biases_of(int expert) const {
    if (biases == nullptr) return nullptr;
    return biases + static_cast<size_t>(bias_rows == nullptr ? expert : bias_rows[expert]) * (2 * hidden + width);
  }

  // Experts outside [first, count) count as absent, so a table can be run a range at a time.
  MORAINE_HD bool holds(int expert) const {
    return expert >= first && expert < count && addresses[expert].gate != nullptr;
  }

  void each_buffer(auto&& visit) {
    visit(addresses, count), visit(biases, 2 * hidden + width), visit(bias_rows, count), visit(scales, 3);
  }
};

// The largest arguments that ops will get, from which a back end sizes its workspace.
struct OpLimits {
  int rows = 0;        // tokens in a step, or in one chunk of a pass
  int sequences = 0;   // the most rows of a replayed step, rows of logits, and segments of a step
  int context = 0;     // positions in a sequence
  int input_cols = 0;  // the longest row of any matrix, experts included
  int width = 0;       // of the residual stream
  int heads = 0;
  int head_size = 0;  // of keys
  int vocabulary = 0;
  int experts = 0;  // in a layer; 0 when the device will hold none
  int experts_per_token = 0;
  int expert_hidden = 0;
  int head_inputs = 0;  // the widest input of ops::ProjectHeads, all heads together
  int indexer_keys =
      0;  // the most keys that ops::SelectTopK chooses among for a row, in all its lists; 0 if that op is never run
  int indexer_count = 0;  // the most keys that it keeps for a row
  int indexer_heads = 0;
  // Tokens in a prompt's pass; 0 if there are no passes. Only the ops of routed experts and of the mailbox get so many.
  int pass_rows = 0;

  int most_rows() const { return pass_rows > rows ? pass_rows : rows; }
};

// What one workspace needs in order to serve the ops of two models.
inline OpLimits larger_of(OpLimits limits, const OpLimits& other) {
  for (int OpLimits::* field :
       {&OpLimits::rows, &OpLimits::sequences, &OpLimits::context, &OpLimits::input_cols, &OpLimits::width,
        &OpLimits::heads, &OpLimits::head_size, &OpLimits::vocabulary, &OpLimits::experts, &OpLimits::experts_per_token,
        &OpLimits::expert_hidden, &OpLimits::head_inputs, &OpLimits::indexer_keys, &OpLimits::indexer_count,
        &OpLimits::indexer_heads, &OpLimits::pass_rows}) {
    if (other.*field > limits.*field) limits.*field = other.*field;
  }
  return limits;
}

}  // namespace moraine
