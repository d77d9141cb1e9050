#include "cpu/ops/executor.h"

#include <algorithm>

#include "cpu/address.h"
#include "cpu/ops/expert_dispatch.h"
#include "cpu/ops/mailbox_ops.h"
#include "cpu/ops/recurrent_ops.h"
#include "cpu/ops/router.h"
#include "cpu/ops/row_ops.h"
#include "cpu/ops/stream_ops.h"

namespace moraine::cpu {

size_t Executor::workspace_bytes(const OpLimits& limits, int members) {
  return Projector::workspace_bytes(limits, members) + Attender::workspace_bytes(limits, members) +
         (limits.head_inputs > 0
              ? HeadProjector::workspace_bytes(limits, members) + LatentExpander::workspace_bytes(limits)
              : 0) +
         (limits.indexer_keys > 0 ? Indexer::workspace_bytes(limits, members) : 0) +
         (limits.experts > 0 ? ExpertRunner::workspace_bytes(limits, members) : 0);
}

Executor::Executor(Team& team, const Kernels& kernels, const OpLimits& limits)
    : team_(team),
      given_kernels_(kernels),
      kernels_(kernels),
      projector_(team, kernels_, limits),
      attender_(team, kernels_, limits) {
  if (limits.head_inputs > 0) head_projector_.emplace(team, kernels_, limits);
  if (limits.head_inputs > 0) latent_expander_.emplace(kernels_, limits);
  if (limits.indexer_keys > 0) indexer_.emplace(team, kernels_, limits);
  if (limits.experts > 0) experts_.emplace(team, kernels_, limits);
}

void Executor::allow_tiles(bool allowed) {
  if (kernels_.has_tiles) kernels_.multiply = allowed ? given_kernels_.multiply : given_kernels_.multiply_without_tiles;
}

template <>
void Executor::execute(const ops::Embed& op) {
  team_.for_rows(op.out.count, [&](int row) {
    embed_row(op.out.row(row), op.table, op.tokens == nullptr ? row : op.tokens[row], op.scale);
  });
}

template <>
void Executor::execute(const ops::Gather& op) {
  for (int row = 0; row < op.out.count; ++row) std::copy_n(op.x.row(op.indices[row]), op.x.width, op.out.row(row));
}

template <>
void Executor::execute(const ops::RmsNorm& op) {
  const auto norm = op.adds ? add_rms_norm_row : rms_norm_row;
  team_.for_rows(op.x.count,
                 [&](int row) { norm(op.out.row(row), op.x.row(row), op.x.width, op.weight_of(row), op.epsilon); });
}

template <>
void Executor::execute(const ops::Project& op) {
  projector_.run(op.x, op.projections());
}

template <>
void Executor::execute(const ops::ProjectHeads& op) {
  head_projector_.value().run(op.out, op.x, op.weights, op.heads);
}

template <>
void Executor::execute(const ops::Activate& op) {
  team_.for_rows(op.gate.count,
                 [&](int row) { kernels_.activate(op.gate.row(row), op.up.row(row), op.gate.width, op.activation); });
}

template <>
void Executor::execute(const ops::ApplyGates& op) {
  team_.for_rows(op.x.count, [&](int row) { apply_gates_row(op.x, op.gates, row); });
}

template <>
void Executor::execute(const ops::AddScaled& op) {
  team_.for_rows(op.out.count, [&](int row) { add_scaled_row(op, row); });
}

template <>
void Executor::execute(const ops::SoftCap& op) {
  constexpr int kPiece = 4096;  // so that a single row of logits still occupies the team
  const int pieces = ceil_div(op.x.width, kPiece);
  team_.run(op.x.count * pieces, [&](int item, int) {
    const int first = item % pieces * kPiece;
    soft_cap_values(op.x.row(item / pieces) + first, std::min(kPiece, op.x.width - first), op.cap);
  });
}

template <>
void Executor::execute(const ops::MixMessage& op) {
  team_.for_rows(op.x.count, [&](int row) { mix_message_row(op, row); });
}

template <>
void Executor::execute(const ops::ClipHeads& op) {
  team_.for_rows(op.x.count, [&](int row) { clip_heads_row(op, row); });
}

template <>
void Executor::execute(const ops::ScoreDistances& op) {
  team_.for_rows(op.x.count, [&](int row) { score_distances_row(op, row); });
}

template <>
void Executor::execute(const ops::ReadHyperResidual& op) {
  team_.for_rows(op.out.count, [&](int row) { run_on_row(op, row); });
}

template <>
void Executor::execute(const ops::WriteHyperResidual& op) {
  team_.for_rows(op.x.count, [&](int row) { run_on_row(op, row); });
}

template <>
void Executor::execute(const ops::ReadGatedStreams& op) {
  team_.for_rows(op.out.count, [&](int row) { run_on_row(op, row); });
}

template <>
void Executor::execute(const ops::AddToStreams& op) {
  team_.for_rows(op.x.count, [&](int row) { run_on_row(op, row); });
}

template <>
void Executor::execute(const ops::GateByMatch& op) {
  team_.for_rows(op.keys.count, [&](int row) { run_on_row(op, row); });
}

template <>
void Executor::execute(const ops::MixStreams& op) {
  team_.for_rows(op.out.count, [&](int row) { run_on_row(op, row); });
}

template <>
void Executor::execute(const ops::Convolve& op) {
  convolve(team_, op.batch, op.convolution);
}

template <>
void Executor::execute(const ops::ApplyDeltaRule& op) {
  delta_rule(team_, kernels_, op.batch, op.rule);
}

template <>
void Executor::execute(const ops::Compress& op) {
  compress(team_, op.batch, op.compression);
}

template <>
void Executor::execute(const ops::Remember& op) {
  remember(team_, op.batch, op.history);
}

template <>
void Executor::execute(const ops::Likelihood& op) {
  team_.for_rows(op.logits.count, [&](int row) { op.out[row] = likelihood_row(op, row); });
}

template <>
void Executor::execute(const ops::RotateAndStore& op) {
  team_.for_rows(op.batch.rows, [&](int row) { rotate_and_store_row(op.batch, op.qkv, op.layout, op.table, row); });
}

template <>
void Executor::execute(const ops::Attend& op) {
  attender_.run(op.batch, op.attention, op.run, op.merge);
}

template <>
void Executor::execute(const ops::SelectTopK& op) {
  indexer_.value().run(op.batch, op.selection, op.run, op.merge);
}

template <>
void Executor::execute(const ops::Route& op) {
  team_.for_rows(op.batch.rows, [&](int row) { route_row(op.batch, op.routes, op.logits, op.router, row); });
}

template <>
void Executor::execute(const ops::DispatchExperts& op) {
  dispatch_experts(op.dispatch, op.routes, op.rows);
}

template <>
void Executor::execute(const ops::FetchExperts& op) {
  fetch_experts(op.dispatch, op.sources);
}

template <>
void Executor::execute(const ops::RunExperts& op) {
  experts_.value().run(op.out, op.x, op.routes, op.table);
}

template <>
void Executor::execute(const ops::PostMisses& op) {
  post_misses(op.batch, op.mailbox, op.layer, op.x, op.routes, op.table);
}

template <>
void Executor::execute(const ops::AddReply& op) {
  add_reply(op.batch, op.mailbox, op.layer, op.out);
}

template <>
void Executor::execute(const ops::StageSlices& op) {
  for (int block = op.begin; block < op.end; ++block) {
    std::copy_n(untagged(op.blocks[block]) + op.offset, op.bytes, op.place_of(block));
  }
}

template <>
void Executor::execute(const ops::ExpandLatents& op) {
  latent_expander_.value().run(op);
}

template <>
void Executor::execute(const ops::PostQueries& op) {
  post_queries(op);
}

template <>
void Executor::execute(const ops::MergeReply& op) {
  merge_reply(op);
}

template <>
void Executor::execute(const ops::AdjustLogits& op) {
  team_.run(op.logits.count, [&](int row, int) {
    adjust_logits({op.logits.row(row), static_cast<size_t>(op.logits.width)}, op.adjustments[row]);
  });
}

template <>
void Executor::execute(const ops::Sample& op) {
  for (int row = 0; row < op.logits.count; ++row) {
    op.tokens[row] = draw_token({op.logits.row(row), static_cast<size_t>(op.logits.width)}, op.draws[row]);
  }
}

template <>
void Executor::execute(const ops::LayerNorm& op) {
  team_.for_rows(op.x.count,
                 [&](int row) { layer_norm_row(op.x.row(row), op.x.width, op.weight, op.bias, op.epsilon); });
}

template <>
void Executor::execute(const ops::ExpandPools& op) {
  team_.for_rows(op.batch.rows * op.lists, [&](int list) {
    int32_t* tokens = op.tokens + static_cast<size_t>(list) * op.listed();
    for (int place = 0; place < op.listed(); ++place) tokens[place] = op.at(list, place);
  });
}

void Executor::run(const Op& op) {
  std::visit([this](const auto& each) { execute(each); }, op);
}

}  // namespace moraine::cpu
