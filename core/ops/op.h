#pragma once

#include <array>
#include <span>
#include <variant>

#include "core/ops/arguments.h"
#include "core/ops/expert_dispatch.h"
#include "core/ops/kv_ops.h"
#include "core/ops/mailbox.h"
#include "core/ops/recurrence.h"
#include "core/ops/sampling.h"
#include "core/ops/stream_ops.h"

// Every op that a Backend runs, as a struct that holds its arguments; those on a residual of several streams are in
// stream_ops.h, and those for long contexts in kv_ops.h. The comment on an op is the contract that the CPU and CUDA
// both keep. docs/internals/adding-an-op.md has the steps for a new one.
//
// each_buffer() names the memory that the op touches, which is all that the emulated device needs to check and run it:
//   visit(pointer, count)   `count` elements; null is skipped
//   visit(rows), visit(matrix)
//   visit(part, ...)        calls part.each_buffer(visit, ...)
namespace moraine::ops {

// out[i] = scale * table[tokens[i]], or without `tokens`, scale * table[i].
struct Embed {
  Rows out;
  Matrix table;
  const TokenId* tokens = nullptr;
  float scale = 1;

  void each_buffer(auto&& visit) { visit(out), visit(table), visit(tokens, out.count); }
};

// out[i] = x[indices[i]]
struct Gather {
  Rows out, x;
  const int32_t* indices = nullptr;

  void each_buffer(auto&& visit) { visit(out), visit(x), visit(indices, out.count); }
};

// out = x / sqrt(mean(x^2) + epsilon) * weight. `out` may be `x`. The width is a multiple of 4.
struct RmsNorm {
  Rows out, x;
  const float* weight = nullptr;
  float epsilon = 0;
  bool adds = false;    // to `out`, in place of overwriting it
  int weight_rows = 1;  // the rows of x take so many rows of weights in turn

  MORAINE_HD const float* weight_of(int64_t row) const { return weight + row % weight_rows * x.width; }

  void each_buffer(auto&& visit) { visit(out), visit(x), visit(weight, weight_rows * x.width); }
};

// x = (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias
struct LayerNorm {
  Rows x;
  const float* weight = nullptr;
  const float* bias = nullptr;
  float epsilon = 0;

  void each_buffer(auto&& visit) { visit(x), visit(weight, x.width), visit(bias, x.width); }
};

// Matrix products that share their input, such as Q, K and V, so that the input is quantised once.
struct Project {
  static constexpr size_t kMaxProjections = 8;

  Project(Rows input, std::span<const Projection> each) : x(input), count_(each.size()) {
    for (size_t i = 0; i < count_; ++i) projections_.at(i) = each[i];
  }

  std::span<const Projection> projections() const { return {projections_.data(), count_}; }

  void each_buffer(auto&& visit) {
    visit(x);
    for (size_t i = 0; i < count_; ++i) visit(projections_[i], x.count);
  }

  Rows x;

 private:
  std::array<Projection, kMaxProjections> projections_;
  size_t count_;
};

// A batched product, as MLA's absorbed projections need. The rows of `out`, `x` and `weights` are each cut into `heads`
// equal parts, and each part of x is multiplied by its own weights. Values of a part of x past weights.cols are copied,
// to follow that part's products. A part of x or of `out` is a multiple of 8 long.
struct ProjectHeads {
  Rows out, x;
  Matrix weights;
  int heads = 0;

  void each_buffer(auto&& visit) { visit(out), visit(x), visit(weights); }
};

// gate = activation(gate, up), which is SwiGLU by default. An empty `up` counts as ones.
struct Activate {
  Rows gate, up;
  Activation activation;

  void each_buffer(auto&& visit) { visit(gate), visit(up); }
};

// x *= sigmoid(gates), where a gate covers x.width / gates.width consecutive values: one, a head, or the whole row. The
// rows of `gates` need no alignment.
struct ApplyGates {
  Rows x, gates;

  void each_buffer(auto&& visit) { visit(x), visit(gates); }
};

// out = keep * out + scale * x, in `width` columns of each. With a `keep` of 0, `out` is only written. An `x` of one
// row serves all rows. `out` may be `x` if the columns are the same or apart. No row needs alignment.
struct AddScaled {
  Rows out, x;
  int width = 0;
  int out_first = 0;
  int x_first = 0;
  float keep = 1;
  float scale = 1;

  MORAINE_HD float* to(int row) const { return out.row(row) + out_first; }
  MORAINE_HD const float* from(int row) const { return x.row(x.count == 1 ? 0 : row) + x_first; }

  void each_buffer(auto&& visit) { visit(out), visit(x); }
};

// x = cap * tanh(x / cap), where cap is above 0.
struct SoftCap {
  Rows x;
  float cap = 0;

  void each_buffer(auto&& visit) { visit(x); }
};

// x = (1 - tanh(forget)) * x + tanh(gain) * message
struct MixMessage {
  Rows x, message, forget, gain;

  void each_buffer(auto&& visit) { visit(x), visit(message), visit(forget), visit(gain); }
};

// Multiplies x by `weights`, shortens each head that is longer than `limit` to that length, and multiplies by warmth().
struct ClipHeads {
  static constexpr float kEpsilon = 1e-6F;  // added to a head's length

  Batch batch;
  Rows x;
  int size = 0;                    // of a head
  const float* weights = nullptr;  // [x.width], optional
  float limit = 0;
  float log_scale = 0;
  float log_floor = 1;

  MORAINE_HD float warmth(int position) const {
    return 1 + log_scale * logf(fmaxf(1, static_cast<float>(position + 1) / log_floor));
  }
  MORAINE_HD float factor(int row, float squares) const {
    return fminf(1, limit / (sqrtf(squares) + kEpsilon)) * warmth(batch.positions[row]);
  }

  void each_buffer(auto&& visit) { visit(batch), visit(x), visit(weights, x.width); }
};

// Makes Attention::distance_bias: out[i][distance] = x[i] . table[distance], where a row is one head of one token.
struct ScoreDistances {
  Rows out, x;
  const float* table = nullptr;  // [out.width][x.width]

  void each_buffer(auto&& visit) { visit(out), visit(x), visit(table, out.width * x.width); }
};

// The three ops that carry state from step to step. core/ops/recurrence.h defines them.
struct Convolve {
  Batch batch;
  Convolution convolution;

  void each_buffer(auto&& visit) { visit(batch), visit(convolution); }
};

struct ApplyDeltaRule {
  Batch batch;
  DeltaRule rule;

  void each_buffer(auto&& visit) { visit(batch), visit(rule); }
};

struct Compress {
  Batch batch;
  Compression compression;

  void each_buffer(auto&& visit) { visit(batch), visit(compression); }
};

// Puts each sequence's last rows in the history's tail, as the ops above do unless their batch is tentative.
struct Remember {
  Batch batch;
  History history;

  void each_buffer(auto&& visit) { visit(batch), visit(history); }
};

// Applies RoPE to q in place, and writes each row's rotated key and its value to the KV cache. May overwrite k. q may
// be empty. Where a key stands for several tokens it is, and only the last of those tokens writes the key, rotated as
// at the first.
struct RotateAndStore {
  Batch batch;
  Qkv qkv;
  KvLayout layout;
  BlockTable table;

  void each_buffer(auto&& visit) { visit(batch), visit(qkv, layout.head_size), visit(table); }
};

// Attends to the keys of `run` that each row sees, as flash attention does. A row that sees no key gives zeros.
//
// Cache memory past a sequence's last position may hold any bits, and table entries past its last block any address.
// Keys before a sliding window hold finite values.
//
// In a prefill step, all of a sequence's rows may state its last position. Each then sees every key, as in an encoder.
struct Attend {
  Batch batch;
  Attention attention;
  KvRun run;
  bool merge = false;  // combine, by log-sum-exp, with the result that `attention` already holds

  void each_buffer(auto&& visit) { visit(batch), visit(attention), visit(run.table); }
};

// The indexer of sparse attention: keeps each row's top-k among the keys of `run`.
struct SelectTopK {
  Batch batch;
  IndexerTopK selection;
  KvRun run;
  bool merge = false;  // the keys that `selection` holds from earlier runs, which are lower, compete too

  void each_buffer(auto&& visit) { visit(batch), visit(selection), visit(run.table); }
};

// For an indexer that selects pools, or blocks, of `ratio` tokens: lists their tokens.
struct ExpandPools {
  Batch batch;
  int32_t* tokens = nullptr;       // [rows][lists][listed()]: ascending, and then -1
  const int32_t* pools = nullptr;  // [rows][lists][count], as SelectTopK leaves them
  int count = 0;
  int ratio = 0;
  bool with_tail = false;     // the tokens of the unfinished pool follow, up to the row's own
  bool tail_is_pool = false;  // the unfinished pool could be selected, as IndexerTopK::block allows. Not with_tail
  int lists = 1;

  MORAINE_HD int listed() const { return count * ratio + (with_tail ? ratio - 1 : 0); }
  // `list` counts through the lists of all rows.
  MORAINE_HD int32_t at(int list, int place) const {
    const int position = batch.positions[list / lists];
    const int offered = (position + (tail_is_pool ? ratio : 1)) / ratio;
    const int in_pools = (offered < count ? offered : count) * ratio;
    if (place >= in_pools && !with_tail) return -1;
    const int token = place < in_pools ? pools[int64_t{list} * count + place / ratio] * ratio + place % ratio
                                       : offered * ratio + place - in_pools;
    return token <= position ? token : -1;
  }

  void each_buffer(auto&& visit) {
    const size_t all = static_cast<size_t>(batch.rows) * lists;
    visit(batch), visit(tokens, all * listed()), visit(pools, all * count);
  }
};

// Picks each row's experts. Padding gets -1. The indices are valid and distinct even when logits are NaN. May overwrite
// `logits`.
struct Route {
  Batch batch;
  Routes routes;
  Rows logits;
  Router router;

  void each_buffer(auto&& visit) { visit(batch), visit(routes, batch.rows), visit(logits), visit(router, logits); }
};

// Fills in the results of `dispatch` for the routes of `rows` rows.
struct DispatchExperts {
  ExpertDispatch dispatch;
  Routes routes;
  int rows = 0;

  void each_buffer(auto&& visit) { visit(dispatch), visit(routes, rows); }
};

// Copies the experts that the dispatch picked over PCIe, from a table of pinned matrices at multiples of 16 bytes.
struct FetchExperts {
  ExpertDispatch dispatch;
  const ExpertAddress* sources = nullptr;  // [dispatch.count]

  void each_buffer(auto&& visit) { visit(dispatch), visit(sources, dispatch.count); }
};

// Adds to `out` the weighted results of the routed experts that have an address in `table`.
struct RunExperts {
  Rows out, x;
  Routes routes;
  ExpertTable table;

  void each_buffer(auto&& visit) { visit(out), visit(x), visit(routes, x.count), visit(table); }
};

// Hands the routes whose experts have no address in `table` to the CPU, without waiting. See Mailbox.
struct PostMisses {
  Batch batch;
  Mailbox mailbox;
  int layer = 0;
  Rows x;
  Routes routes;
  ExpertTable table;

  void each_buffer(auto&& visit) {
    visit(batch), visit(x), visit(routes, x.count), visit(table);
    visit(mailbox.slots, layer + 1), visit(mailbox.input, x.size());
    visit(mailbox.experts, x.count * routes.per_token), visit(mailbox.weights, x.count * routes.per_token);
  }
};

// Waits for the answer to the last PostMisses, if that had misses, and adds it to `out`. A wait that times out adds
// nothing.
struct AddReply {
  Batch batch;
  Mailbox mailbox;
  int layer = 0;
  Rows out;

  void each_buffer(auto&& visit) { visit(batch), visit(mailbox.reply, out.size()), visit(out); }
};

// Applies adjustments[i] to row i. What they point to is mapped memory.
struct AdjustLogits {
  Rows logits;
  const Adjustment* adjustments = nullptr;

  void each_buffer(auto&& visit) { visit(logits), visit(adjustments, logits.count); }
};

// tokens[i] = the token that draws[i] takes from row i. See Draw.
struct Sample {
  TokenId* tokens = nullptr;
  Rows logits;
  const Draw* draws = nullptr;

  void each_buffer(auto&& visit) { visit(tokens, logits.count), visit(logits), visit(draws, logits.count); }
};

// out[i] = softmax(row i)[tokens[i]]
struct Likelihood {
  float* out = nullptr;
  Rows logits;
  const TokenId* tokens = nullptr;

  void each_buffer(auto&& visit) { visit(out, logits.count), visit(logits), visit(tokens, logits.count); }
};

}  // namespace moraine::ops

namespace moraine {

using Op = std::variant<ops::Embed, ops::Gather, ops::RmsNorm, ops::LayerNorm, ops::Project, ops::ProjectHeads,
                        ops::Activate, ops::ApplyGates, ops::AddScaled, ops::SoftCap, ops::MixMessage, ops::ClipHeads,
                        ops::ScoreDistances, ops::ReadHyperResidual, ops::WriteHyperResidual, ops::ReadGatedStreams,
                        ops::AddToStreams, ops::GateByMatch, ops::MixStreams, ops::Convolve, ops::ApplyDeltaRule,
                        ops::Compress, ops::Remember, ops::RotateAndStore, ops::Attend, ops::SelectTopK,
                        ops::ExpandPools, ops::Route, ops::DispatchExperts, ops::FetchExperts, ops::RunExperts,
                        ops::PostMisses, ops::AddReply, ops::StageSlices, ops::ExpandLatents, ops::PostQueries,
                        ops::MergeReply, ops::AdjustLogits, ops::Sample, ops::Likelihood>;

}  // namespace moraine
