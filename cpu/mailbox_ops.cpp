#include "cpu/mailbox_ops.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "core/clock.h"
#include "core/spin.h"
#include "core/step_record.h"

namespace moraine::cpu {
namespace {

bool wait_for_answer(const Mailbox& mailbox, Mailbox::Slot& slot, uint32_t step) {
  const std::atomic_ref heartbeat(mailbox.control->heartbeat);
  uint32_t last_beat = heartbeat.load(std::memory_order_relaxed);
  auto last_change = Clock::now();
  for (Spin spin; std::atomic_ref(slot.answered).load(std::memory_order_acquire) != step;) {
    if (!spin.pause()) continue;
    if (const uint32_t beat = heartbeat.load(std::memory_order_relaxed); beat != last_beat) {
      last_beat = beat;
      last_change = Clock::now();
    } else if (Clock::now() - last_change > std::chrono::milliseconds(mailbox.patience_ms)) {
      return false;
    }
  }
  return true;
}

}  // namespace

void post_misses(const Batch& batch, const Mailbox& mailbox, int layer, Rows x, Routes routes,
                 const ExpertTable& table) {
  const uint32_t step = *batch.step;
  const int count = x.count * routes.per_token;
  const auto missed = [&](int32_t expert) { return expert >= 0 && table.addresses[expert].gate == nullptr; };
  Mailbox::Slot& slot = mailbox.slots[layer];
  slot.tokens = x.count;
  slot.misses = std::atomic_ref(mailbox.control->abandoned).load() == step
                    ? 0
                    : static_cast<int32_t>(std::count_if(routes.experts, routes.experts + count, missed));
  if (slot.misses > 0) {
    std::copy(x.data, x.row(x.count), mailbox.input);
    std::transform(routes.experts, routes.experts + count, mailbox.experts,
                   [&](int32_t expert) { return missed(expert) ? expert : -1; });
    std::copy_n(routes.weights, count, mailbox.weights);
  }
  std::atomic_ref(slot.posted).store(step, std::memory_order_release);
}

void add_reply(const Batch& batch, const Mailbox& mailbox, int layer, Rows out) {
  Mailbox::Slot& slot = mailbox.slots[layer];
  if (slot.misses == 0) return;
  slot.waited_from = host_time();
  if (wait_for_answer(mailbox, slot, *batch.step)) {
    slot.waited_until = host_time();
    std::transform(out.data, out.row(out.count), mailbox.reply, out.data, std::plus<>());
  } else {
    std::atomic_ref(mailbox.control->abandoned).store(*batch.step);
  }
}

}  // namespace moraine::cpu
