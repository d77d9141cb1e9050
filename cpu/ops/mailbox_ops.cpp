#include "cpu/ops/mailbox_ops.h"

#include <algorithm>
#include <atomic>

#include "core/ops/log_sum.h"
#include "core/spin.h"
#include "core/step_record.h"

namespace moraine::cpu {
namespace {

// What the earlier layers of a step have waited, in nanoseconds.
int64_t waited_before(const Mailbox& mailbox, int layer, uint32_t step) {
  int64_t waited = 0;
  for (const Mailbox::Slot& slot : std::span(mailbox.slots, layer)) {
    if (slot.posted == step && slot.misses > 0) waited += slot.waited_until - slot.waited_from;
  }
  return waited;
}

bool wait_for_answer(Mailbox::Slot& slot, uint32_t step, int64_t deadline) {
  const auto answered = [&] { return std::atomic_ref(slot.answered).load(std::memory_order_acquire) == step; };
  for (Spin spin; !answered();) {
    if (spin.pause() && host_time() > deadline) return answered();
  }
  return true;
}

// Whether there is an answer to the layer's post.
bool await_reply(const Mailbox& mailbox, int layer, uint32_t step) {
  Mailbox::Slot& slot = mailbox.slots[layer];
  if (slot.misses == 0) return false;
  slot.waited_from = host_time();
  const int64_t patience = int64_t{mailbox.patience_ms} * 1'000'000 - waited_before(mailbox, layer, step);
  if (!wait_for_answer(slot, step, slot.waited_from + patience)) {
    std::atomic_ref(mailbox.control->abandoned).store(step);
    return false;
  }
  slot.waited_until = host_time();
  return true;
}

bool is_abandoned(const Mailbox& mailbox, uint32_t step) {
  return std::atomic_ref(mailbox.control->abandoned).load() == step;
}

void publish(Mailbox::Slot& slot, uint32_t step) {
  slot.posted_at = host_time();
  std::atomic_ref(slot.posted).store(step, std::memory_order_release);
}

}  // namespace

void post_misses(const Batch& batch, const Mailbox& mailbox, int layer, Rows x, Routes routes,
                 const ExpertTable& table) {
  const uint32_t step = *batch.step;
  const int count = x.count * routes.per_token;
  const auto missed = [&](int32_t expert) { return expert >= 0 && table.addresses[expert].gate == nullptr; };
  Mailbox::Slot& slot = mailbox.slots[layer];
  slot.tokens = x.count;
  slot.misses = is_abandoned(mailbox, step)
                    ? 0
                    : static_cast<int32_t>(std::count_if(routes.experts, routes.experts + count, missed));
  if (slot.misses > 0) {
    std::copy(x.data, x.row(x.count), mailbox.input);
    std::transform(routes.experts, routes.experts + count, mailbox.experts,
                   [&](int32_t expert) { return missed(expert) ? expert : -1; });
    std::copy_n(routes.weights, count, mailbox.weights);
  }
  publish(slot, step);
}

void add_reply(const Batch& batch, const Mailbox& mailbox, int layer, Rows out) {
  if (await_reply(mailbox, layer, *batch.step)) {
    std::transform(out.data, out.row(out.count), mailbox.reply, out.data, std::plus<>());
  }
}

void post_queries(const ops::PostQueries& op) {
  const uint32_t step = *op.batch.step;
  Mailbox::Slot& slot = op.mailbox.slots[op.layer];
  slot.tokens = op.q.count;
  slot.misses = is_abandoned(op.mailbox, step) ? 0 : op.q.count;
  if (slot.misses > 0) std::copy_n(op.q.data, op.q.size(), op.mailbox.input);
  publish(slot, step);
}

void merge_reply(const ops::MergeReply& op) {
  if (!await_reply(op.mailbox, op.layer, *op.batch.step)) return;
  for (int query = 0; query < op.out.count; ++query) {
    const LogSumMerge merge(op.log_sum[query], op.reply_log_sum()[query]);
    const float* reply = op.mailbox.reply + static_cast<size_t>(query) * op.out.width;
    float* out = op.out.row(query);
    for (int i = 0; i < op.out.width; ++i) out[i] = merge.first_share * out[i] + merge.second_share * reply[i];
    op.log_sum[query] = merge.log_sum;
  }
}

}  // namespace moraine::cpu
