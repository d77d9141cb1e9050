#pragma once

#include "core/backend.h"
#include "cuda/runtime.h"

// Each op as kernel launches, under the name of the file that defines it. A function named *_scratch gives the bytes of
// Scratch with which its op runs at full speed.
namespace moraine::cuda {

// Up to this many rows an op is bound by reading the weights, and mat-vec kernels run. Past it the tensor cores do,
// except in a decode step, where a row's bits must not depend on the others.
inline constexpr int kFewRows = 16;

// Ops of more rows are not fused: one block would take those rows in turn, and launches matter less.
inline constexpr int kMostFusedRows = 4;

// Ops that share a launch with their neighbours; see cuda/fusion.h. Each is optional unless its comment says otherwise.

// One op that follows a mat-vec.
struct Sequel {
  const ops::Activate* activate = nullptr;
  const ops::AddReply* reply = nullptr;
};

struct HyperRead {
  const ops::ReadHyperResidual* read = nullptr;  // required
  const ops::RmsNorm* norm = nullptr;
  Rows cleared;
};

struct Routing {
  const ops::Route* route = nullptr;  // required
  const ops::DispatchExperts* dispatch = nullptr;
  const ops::PostMisses* post = nullptr;
};

// rows.cu
void enqueue(const Queue& queue, const ops::Embed& op);
void enqueue(const Queue& queue, const ops::Gather& op);
void enqueue(const Queue& queue, const ops::RmsNorm& op);
void enqueue(const Queue& queue, const ops::LayerNorm& op);
void enqueue(const Queue& queue, const ops::Activate& op);
void enqueue(const Queue& queue, const ops::ApplyGates& op);
void enqueue(const Queue& queue, const ops::AddScaled& op);
void enqueue(const Queue& queue, const ops::SoftCap& op);
void enqueue(const Queue& queue, const ops::MixMessage& op);
void enqueue(const Queue& queue, const ops::ClipHeads& op);
void enqueue(const Queue& queue, const ops::ScoreDistances& op);

// residual_streams.cu
void enqueue(const Queue& queue, const ops::ReadGatedStreams& op);
void enqueue(const Queue& queue, const ops::AddToStreams& op);
void enqueue(const Queue& queue, const ops::GateByMatch& op);
void enqueue(const Queue& queue, const ops::MixStreams& op);

// hyper_connection.cu
void read_hyper(const Queue& queue, const HyperRead& ops);
inline void enqueue(const Queue& queue, const ops::ReadHyperResidual& op) { read_hyper(queue, {.read = &op}); }
void enqueue(const Queue& queue, const ops::WriteHyperResidual& op);

// history.cu, delta_rule.cu
void enqueue(const Queue& queue, const ops::Convolve& op);
void enqueue(const Queue& queue, const ops::Compress& op);
void enqueue(const Queue& queue, const ops::Remember& op);
void enqueue(const Queue& queue, const ops::ApplyDeltaRule& op);

// project_few.cu, project_many.cu
// `norm`, if given, makes op.x, and writes nothing that the products read or write.
void project_few(const Queue& queue, const ops::RmsNorm* norm, const ops::Project& op, const Sequel& sequel);
void project_many(const Queue& queue, Rows x, std::span<const Projection> projections);
inline bool takes_mat_vecs(const Queue& queue, Rows x) { return x.count <= kFewRows || queue.only_decodes; }
inline void enqueue(const Queue& queue, const ops::Project& op) {
  takes_mat_vecs(queue, op.x) ? project_few(queue, nullptr, op, {}) : project_many(queue, op.x, op.projections());
}
size_t project_scratch(const OpLimits& limits);
// Dequantises all of `weights` to f16.
void decode_panel(const Queue& queue, uint16_t* panel, const Matrix& weights);

// project_thin.cu. `op` has one matrix, of floats, and `norm` is as for project_few().
void project_thin(const Queue& queue, const ops::RmsNorm* norm, const ops::Project& op, const HyperRead& then);
void project_thin(const Queue& queue, const ops::RmsNorm* norm, const ops::Project& op, const Routing& then);

// project_heads.cu
void enqueue(const Queue& queue, const ops::ProjectHeads& op);

// rope.cu, attention.cu
void enqueue(const Queue& queue, const ops::RotateAndStore& op);
// `store` takes the keys that `pool` makes, and has no queries. The batch must have no row that depends on another's
// history being written.
void pool_and_store(const Queue& queue, const ops::Compress& pool, const ops::RotateAndStore& store);
void enqueue(const Queue& queue, const ops::Attend& op);
size_t attend_scratch(const OpLimits& limits, int multiprocessors);

// stage_slices.cu, expand_latents.cu
void enqueue(const Queue& queue, const ops::StageSlices& op);
void enqueue(const Queue& queue, const ops::ExpandLatents& op);
size_t expand_scratch(const OpLimits& limits);

// indexer_top_k.cu
void enqueue(const Queue& queue, const ops::SelectTopK& op);
void enqueue(const Queue& queue, const ops::ExpandPools& op);
size_t indexer_scratch(const OpLimits& limits);

// experts_few.cu, experts_many.cu
void run_experts_few(const Queue& queue, const ops::RunExperts& op, const Sequel& sequel);
void run_experts_many(const Queue& queue, const ops::RunExperts& op);
inline void enqueue(const Queue& queue, const ops::RunExperts& op) {
  takes_mat_vecs(queue, op.x) ? run_experts_few(queue, op, {}) : run_experts_many(queue, op);
}
size_t experts_scratch(const OpLimits& limits);

// expert_dispatch.cu
void enqueue(const Queue& queue, const ops::Route& op);
void enqueue(const Queue& queue, const ops::DispatchExperts& op);
void enqueue(const Queue& queue, const ops::FetchExperts& op);

// mailbox.cu
void enqueue(const Queue& queue, const ops::PostMisses& op);
void enqueue(const Queue& queue, const ops::AddReply& op);
void enqueue(const Queue& queue, const ops::PostQueries& op);
void enqueue(const Queue& queue, const ops::MergeReply& op);

// stamp.cu
void stamp(const Queue& queue, int64_t* time);

// sample.cu
void enqueue(const Queue& queue, const ops::AdjustLogits& op);
void enqueue(const Queue& queue, const ops::Sample& op);
void enqueue(const Queue& queue, const ops::Likelihood& op);
size_t sample_scratch(const OpLimits& limits);

}  // namespace moraine::cuda
