#pragma once

#include "cuda/device/copy.cuh"

// The device's side of the Mailbox, for the kernels of mailbox.cu and for those that end with a post or with a wait.
namespace moraine::cuda {

// One layer's slot of a mailbox.
struct Mail {
  Mailbox box;
  Mailbox::Slot* slot = nullptr;  // null for no mail
  Handoff* handoff = nullptr;
  const uint32_t* step = nullptr;

  Mail() = default;
  Mail(const Queue& queue, const auto& op)
      : box(op.mailbox), slot(op.mailbox.slots + op.layer), handoff(queue.handoff), step(op.batch.step) {}

  // Whether there is an answer to the last post. The whole block calls it, and one thread polls: were several to wait,
  // some could time out while others did not.
  __device__ __forceinline__ bool await() const {
    return __syncthreads_count(thread_id() == 0 && handoff->misses != 0 && poll(*step)) != 0;
  }

  __device__ __forceinline__ void add_reply(Workers workers, Rows out) const {
    // __ldcv bypasses the caches, which may hold an earlier layer's reply: every layer reuses its memory.
    fill(workers, out, [&](int i) {
      const float4 own = reinterpret_cast<const float4*>(out.data)[i];
      const float4 theirs = __ldcv(reinterpret_cast<const float4*>(box.reply) + i);
      return float4{own.x + theirs.x, own.y + theirs.y, own.z + theirs.z, own.w + theirs.w};
    });
  }

 private:
  // Polls for the host's answer, and returns false if the step's patience runs out. The patience is shared by all of a
  // step's layers, so the time and polls spent so far are carried in the Handoff.
  __device__ __forceinline__ bool poll(uint32_t number) const {
    constexpr int kPollsPerCheck = 256;
    // The clock is unspecified in code that was compiled for another card, so the polls are counted too. Each is a
    // round trip over PCIe, of a microsecond or two.
    const int64_t most_polls = int64_t{box.patience_ms} * 1000;
    const bool first_in_step = handoff->waited_in != number;
    const int64_t earlier = first_in_step ? 0 : handoff->waited_nanoseconds;
    const int64_t begin = nanoseconds();
    const int64_t deadline = begin + int64_t{box.patience_ms} * 1000000 - earlier;
    bool late = false;
    for (int64_t polls = first_in_step ? 0 : handoff->polls;; polls += kPollsPerCheck) {
#pragma unroll 1
      for (int look = 0; look < kPollsPerCheck; ++look) {
        if (load_acquire(&slot->answered) != number) continue;
        const int64_t end = nanoseconds();
        slot->waited_from = begin;
        slot->waited_until = end;
        handoff->waited_in = number;
        handoff->waited_nanoseconds = earlier + end - begin;
        handoff->polls = polls + look;
        return true;
      }
      if (late) break;
      // One more look follows the deadline, in case it passed while this thread was preempted.
      late = nanoseconds() > deadline || polls > most_polls;
    }
    handoff->misses = 0;
    handoff->abandoned = number;
    store_release(&box.control->abandoned, number);
    return false;
  }
};

// A request for experts or, with no routes, for attention.
struct Post {
  Mail mail;
  Rows x;
  Routes routes;
  const ExpertAddress* addresses = nullptr;

  // Whole blocks call it.
  __device__ __forceinline__ void write(Workers workers) const {
    const int pairs = x.count * routes.per_token;
    // Every block counts all the misses, so that none writes a request that has no miss.
    int misses = routes.per_token == 0 && thread_id() == 0 ? x.count : 0;
    for (int pair = thread_id(); pair < pairs; pair += block_threads()) misses += static_cast<int>(missed(pair) >= 0);
    misses = block_reduce(mail.handoff->abandoned == *mail.step ? 0 : misses, Sum{});

    if (misses > 0) {
      fill(workers, {mail.box.input, x.count, x.width},
           [&](int i) { return reinterpret_cast<const float4*>(x.data)[i]; });
      for (int pair = workers.own; pair < pairs; pair += workers.count) {
        const float weight = routes.weights[pair];
        mail.box.experts[pair] = missed(pair);
        mail.box.weights[pair] = weight;
      }
    }
    if (workers.own == 0) {
      mail.slot->tokens = x.count;
      mail.slot->misses = misses;
      mail.handoff->misses = misses;
    }
  }

  // One block calls it, once all writers have passed a barrier. A release is cumulative, so it covers their writes.
  __device__ __forceinline__ void publish() const {
    if (thread_id() != 0) return;
    mail.slot->posted_at = nanoseconds();
    store_release(&mail.slot->posted, *mail.step);
  }

 private:
  __device__ __forceinline__ int missed(int pair) const {
    const int expert = routes.experts[pair];
    return expert >= 0 && addresses[expert].gate == nullptr ? expert : -1;
  }
};

}  // namespace moraine::cuda
