#pragma once

#include "core/ops/arguments.h"

// How a GPU decides, without leaving its queue, who computes each of a layer's routed experts: the GPU from its cache
// (a *hit*), the GPU from a copy that crosses PCIe, or the host. In names, "link" stands for PCIe. See HybridExperts
// for the ops' order within a layer.
namespace moraine {

// Device memory for experts of one layer: an array of gate matrices, one of up and one of down (parts 0, 1 and 2).
// Experts that are adjacent in the model's file can thus be adjacent here, and arrive in one copy.
struct ExpertSlots {
  static constexpr size_t kAlignment = 32;

  std::byte* starts[3] = {};
  size_t bytes[3] = {};  // of one matrix; multiples of 16
  size_t pitch = 0;      // from one slot to the next, if a slot's matrices lie together; 0 if each part's do

  MORAINE_HD std::byte* matrix(int slot, int part) const {
    return starts[part] + slot * (pitch > 0 ? pitch : round_up(bytes[part], +kAlignment));
  }
  MORAINE_HD ExpertAddress at(int slot) const { return {matrix(slot, 0), matrix(slot, 1), matrix(slot, 2)}; }
};

// What it costs to compute experts that the GPU lacks, in seconds for each byte of one expert. MissModel supplies them.
struct MissCosts {
  float link_start = 0;    // once a layer, for the kernels that must wait until the fetch is over
  float link = 0;          // to fetch an expert over PCIe
  float device_token = 0;  // for the GPU to compute each token of a fetched expert
  float cpu = 0;           // for the CPU to compute an expert's first token
  float cpu_token = 0;     // for the CPU to compute each further token

  // Whether fetching one more miss ends the layer sooner than leaving it to the CPU. Misses are offered in order of
  // falling token count. The counts for both sides include the miss on offer.
  MORAINE_HD bool link_takes(int link_experts, int link_tokens, int cpu_experts, int cpu_tokens) const {
    return link_start + link * static_cast<float>(link_experts) + device_token * static_cast<float>(link_tokens) <
           cpu * static_cast<float>(cpu_experts) + cpu_token * static_cast<float>(cpu_tokens - cpu_experts);
  }
};

// What one layer's dispatch did, for the host's counters and for MissModel.
struct DispatchReport {
  int32_t hits;     // routes to cached experts
  int32_t linked;   // routes to experts that cross PCIe, streamed or fetched
  int32_t fetches;  // experts for ops::FetchExperts to copy
  // By the device's clock, in nanoseconds.
  unsigned long long dispatched_at;
  unsigned long long fetched_at;
};

// The arguments and results of ops::DispatchExperts.
struct ExpertDispatch {
  static constexpr int32_t kHost = -1, kElsewhere = -2;

  // [count]: each expert's slot in `cache`, kHost, or kElsewhere if another GPU has it. The side queue may be turning a
  // kHost into a slot meanwhile, so the op reads each entry only once.
  const int32_t* homes = nullptr;
  int count = 0;
  ExpertSlots cache;

  // Two buffers of `piece` slots each, which fetched experts fill in turn. An expert's *rank* is its place in that
  // order.
  ExpertSlots staging[2];
  int piece = 0;
  // Either the host streams some of the kHost experts, routed to or not, or `costs` picks at most 2 * piece of the
  // routed ones to fetch. With neither, the CPU gets every miss.
  const ExpertAddress* streamed = nullptr;  // [count]: where each will lie once it has arrived; null for the others
  const MissCosts* costs = nullptr;

  float fading = 0;  // a route adds 2^-(fading * rows after its own) to its expert's heat

  // The results.
  ExpertAddress* addresses = nullptr;  // [count]: null for the experts that are left to the host
  int32_t* fetches = nullptr;          // [count]: the experts to fetch, in their order in `staging`
  float* heat = nullptr;               // [count]: each expert's faded uses in this step, for CachePolicy
  DispatchReport* report = nullptr;

  MORAINE_HD const ExpertSlots& staging_of(int rank) const { return staging[rank / piece % 2]; }
  MORAINE_HD ExpertAddress staged(int rank) const { return staging_of(rank).at(rank % piece); }

  // The exponent of a route's heat, kept clear of subnormal results.
  MORAINE_HD float log_heat(int rows_after) const {
    const float exponent = fading * static_cast<float>(rows_after);
    return exponent < 64 ? -exponent : -64;
  }

  void each_buffer(auto&& visit) {
    for (const ExpertSlots& half : staging) {
      for (int part = 0; part < 3 && piece > 0; ++part) {
        // A copy is visited, since the op hands these addresses on as the device knows them.
        std::byte* last = half.matrix(piece - 1, part);
        visit(last, half.bytes[part]);
      }
    }
    visit(homes, count), visit(streamed, count), visit(costs, 1);
    visit(addresses, count), visit(fetches, count), visit(heat, count), visit(report, 1);
  }
};

}  // namespace moraine
