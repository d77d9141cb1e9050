#pragma once

#include "cuda/device/kernel.cuh"

namespace moraine::cuda {

// ops::DispatchExperts. One block, with a thread for each expert. A thread finds its place among the misses by
// comparing with all of them.
struct Dispatch {
  static constexpr int kThreads = Routes::kMaxExperts;

  struct Shared {
    int tokens[kThreads];
    float heat[kThreads];
    int missed[kThreads];  // the tokens of an expert that only the host has; -1 for the others
    int hits;
    int linked;
    int fetches;
  };

  ExpertDispatch dispatch;
  Routes routes;
  int rows;

  __device__ void run() const {
    auto& shared = block_shared<Shared>();
    const int expert = thread_id();
    const bool is_expert = expert < dispatch.count;
    const int home =
        is_expert ? static_cast<int>(load_acquire(reinterpret_cast<const uint32_t*>(dispatch.homes) + expert)) : 0;
    shared.tokens[expert] = 0;
    shared.heat[expert] = 0;
    if (expert == 0) shared.hits = shared.linked = shared.fetches = 0;
    __syncthreads();
    for (int pair = thread_id(); pair < rows * routes.per_token; pair += block_threads()) {
      const int routed = routes.experts[pair];
      if (routed < 0) continue;
      atomicAdd(&shared.tokens[routed], 1);
      atomicAdd(&shared.heat[routed], exp2f(dispatch.log_heat(rows - 1 - pair / routes.per_token)));
    }
    __syncthreads();
    const int tokens = shared.tokens[expert];
    shared.missed[expert] = home == ExpertDispatch::kHost ? tokens : -1;
    __syncthreads();

    if (is_expert) {
      const bool is_missed = home == ExpertDispatch::kHost;
      const bool streams = dispatch.streamed != nullptr;
      const int rank = is_missed && !streams ? fetched_rank(shared) : -1;
      const ExpertAddress address = home >= 0              ? dispatch.cache.at(home)
                                    : rank >= 0            ? dispatch.staged(rank)
                                    : is_missed && streams ? dispatch.streamed[expert]
                                                           : ExpertAddress{};
      dispatch.addresses[expert] = address;
      dispatch.heat[expert] = shared.heat[expert];
      if (tokens > 0 && address.gate != nullptr) atomicAdd(home >= 0 ? &shared.hits : &shared.linked, tokens);
      if (rank >= 0) {
        dispatch.fetches[rank] = expert;
        atomicAdd(&shared.fetches, 1);
      }
    }
    __syncthreads();
    if (expert != 0) return;
    const auto now = static_cast<unsigned long long>(nanoseconds());
    *dispatch.report = {shared.hits, shared.linked, shared.fetches, now, now};
  }

  // The place of this thread's expert in the staging memory, or -1.
  //
  // An expert's rank is the number of misses ahead of it, by falling token count. PCIe's work only grows with the rank
  // and the CPU's only shrinks, so each thread can decide alone, and the ranks that are taken have no gap.
  __device__ __forceinline__ int fetched_rank(const Shared& shared) const {
    const int own = shared.missed[thread_id()];
    if (own == 0 || dispatch.costs == nullptr) return -1;
    const MissCosts costs = *dispatch.costs;
    int rank = 0;
    int ahead = 0;
    int misses = 0;
    int total = 0;
#pragma unroll 8
    for (int other = 0; other < dispatch.count; ++other) {
      const int theirs = max(shared.missed[other], 0);
      const bool is_ahead = other < thread_id() ? theirs >= own : theirs > own;
      rank += static_cast<int>(is_ahead);
      ahead += is_ahead ? theirs : 0;
      misses += static_cast<int>(theirs > 0);
      total += theirs;
    }
    return rank < 2 * dispatch.piece && costs.link_takes(rank + 1, ahead + own, misses - rank, total - ahead) ? rank
                                                                                                              : -1;
  }
};

}  // namespace moraine::cuda
