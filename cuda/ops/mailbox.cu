// The ops that post to a Mailbox, and that wait for its answers.
#include "core/ops/log_sum.h"
#include "cuda/device/mailbox.cuh"

namespace moraine::cuda {
namespace {

constexpr int kCopyThreads = 512;
constexpr int kMostCopyBlocks = 64;

// The grid for copying `rows`. A few tokens get a single block, which then has no other blocks to synchronise with.
int copy_blocks(Rows rows) {
  return static_cast<int>(std::clamp<size_t>(rows.size() / (2 * 4 * kCopyBatch * kCopyThreads), 1, kMostCopyBlocks));
}

// The last block to finish publishes the request.
struct PostRequest {
  static constexpr int kThreads = kCopyThreads;

  Post post;

  __device__ void run() const {
    post.write(Workers::of_grid());
    if (is_last_block<Scope::kSystem>(post.mail.handoff)) post.publish();
  }
};

// One block.
struct AwaitReply {
  static constexpr int kThreads = kCopyThreads;

  Mail mail;
  Rows out;  // has no rows if the reply is left to a wider grid

  __device__ void run() const {
    if (mail.await()) mail.add_reply(Workers::of_block(), out);
  }
};

struct AddReply {
  static constexpr int kThreads = kCopyThreads;

  Mail mail;
  Rows out;

  __device__ void run() const {
    if (mail.handoff->misses != 0) mail.add_reply(Workers::of_grid(), out);
  }
};

// A warp takes a query.
struct MergeReply {
  static constexpr int kThreads = 128;

  ops::MergeReply op;
  const Handoff* handoff;

  __device__ void run() const {
    const int64_t query = grid_thread_id() / kWarp;
    if (query >= op.out.count || handoff->misses == 0) return;
    const LogSumMerge merge(op.log_sum[query], __ldcv(op.reply_log_sum() + query));
    const auto* reply = reinterpret_cast<const float4*>(op.mailbox.reply + query * op.out.width);
    const auto mix = [&](float own, float theirs) { return merge.first_share * own + merge.second_share * theirs; };
    fill({lane_id(), kWarp}, {op.out.row(query), 1, op.out.width}, [&](int i) {
      const float4 own = reinterpret_cast<const float4*>(op.out.row(query))[i];
      const float4 theirs = __ldcv(reply + i);
      return float4{mix(own.x, theirs.x), mix(own.y, theirs.y), mix(own.z, theirs.z), mix(own.w, theirs.w)};
    });
    __syncwarp();
    if (lane_id() == 0) op.log_sum[query] = merge.log_sum;
  }
};

}  // namespace

void enqueue(const Queue& queue, const ops::PostMisses& op) {
  launch(queue, PostRequest{{{queue, op}, op.x, op.routes, op.table.addresses}}, copy_blocks(op.x));
}

void enqueue(const Queue& queue, const ops::AddReply& op) {
  const int blocks = copy_blocks(op.out);
  launch(queue, AwaitReply{{queue, op}, blocks == 1 ? op.out : Rows{}}, 1);
  if (blocks > 1) launch(queue, AddReply{{queue, op}, op.out}, blocks);
}

void enqueue(const Queue& queue, const ops::PostQueries& op) {
  launch(queue, PostRequest{{{queue, op}, op.q, {}, nullptr}}, copy_blocks(op.q));
}

void enqueue(const Queue& queue, const ops::MergeReply& op) {
  launch(queue, AwaitReply{{queue, op}, {}}, 1, kWarp);
  launch(queue, MergeReply{op, queue.handoff}, ceil_div(op.out.count, MergeReply::kThreads / kWarp));
}

}  // namespace moraine::cuda
