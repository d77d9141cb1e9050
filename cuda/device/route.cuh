#pragma once

#include "cuda/device/ranks.cuh"

// The MoE router's top-k, as Router defines it.
namespace moraine::cuda {

// The place of ranks[own] in descending order, counted from 0. Ties go to the lowest index.
__device__ __forceinline__ int place_of(int own, const uint32_t* ranks, int count) {
  const uint32_t rank = ranks[own];
  int place = 0;
#pragma unroll 16
  for (int other = 0; other < count; ++other) {
    place += static_cast<int>(other < own ? ranks[other] >= rank : ranks[other] > rank);
  }
  return place;
}

// A block takes a row. It has a thread for each expert, and further threads change no result.
struct Route {
  static constexpr int kThreads = Routes::kMaxExperts;

  struct Shared {
    float scores[Routes::kMaxExperts];
    uint32_t ranks[Routes::kMaxExperts];
    uint32_t group_ranks[Router::kMaxGroups];
    int picked[Routes::kMaxPerToken];
  };

  const int32_t* positions;
  Routes routes;
  Rows logits;
  Router router;

  __device__ void run() const { run_row(static_cast<int>(blockIdx.x)); }

  __device__ __forceinline__ void run_row(int row) const {
    const int expert = thread_id();
    const bool exists = expert < logits.width;
    const float logit = exists ? logits.row(row)[expert] : -INFINITY;
    const float bias = exists && router.bias != nullptr ? router.bias[expert] : 0;
    const int64_t pair = int64_t{row} * routes.per_token + thread_id();
    const bool has_route = thread_id() < routes.per_token;
    if (positions[row] < 0) {
      if (has_route) {
        routes.experts[pair] = -1;
        routes.weights[pair] = 0;
      }
      return;
    }

    // Ranking by logit, where that is allowed, tells apart experts whose scores round to the same float.
    const bool ranks_by_logit = router.bias == nullptr && router.groups == 1;
    auto& shared = block_shared<Shared>();
    const float score = score_of(logit, exists, ranks_by_logit && router.normalises);
    shared.scores[expert] = score;
    shared.ranks[expert] = to_rank(ranks_by_logit ? logit : score + bias);
    __syncthreads();
    if (router.table == nullptr) {
      if (router.groups > 1) drop_worst_groups(shared);
      const int place = exists ? place_of(expert, shared.ranks, logits.width) : routes.per_token;
      if (place < routes.per_token) shared.picked[place] = expert;
    } else if (has_route) {
      shared.picked[thread_id()] = router.table[int64_t{router.tokens[row]} * routes.per_token + thread_id()];
    }
    __syncthreads();
    if (!has_route) return;

    const int picked = shared.picked[thread_id()];
    bool repeats = false;
    float weight = 0;
    float sum = 1e-20F;
    for (int i = 0; i < routes.per_token; ++i) {
      const int other = shared.picked[i];
      repeats = repeats || (other == picked && i < thread_id());
      weight += other == picked ? shared.scores[other] : 0;
      sum += shared.scores[other];
    }
    routes.experts[pair] = repeats ? -1 : picked;
    routes.weights[pair] = repeats ? 0 : router.scale * (router.normalises ? weight / sum : weight);
  }

  // The whole block calls it. With `unscaled`, a factor that all scores share may be left out.
  __device__ __forceinline__ float score_of(float logit, bool exists, bool unscaled) const {
    if (router.scoring == Scoring::kSigmoid) return sigmoid(logit);
    if (router.scoring == Scoring::kRootSoftplus) return sqrtf(softplus(logit));
    const uint32_t top = block_reduce(to_rank(logit), Max{});
    const float share = !exists ? 0 : to_rank(logit) == top ? 1 : expf(fmaxf(logit, -INFINITY) - from_rank(top));
    return unscaled ? share : share / block_reduce(share, Sum{});
  }

  // The whole block calls it. A warp scores a group, and then the losers' experts get a rank below any score's.
  __device__ __forceinline__ void drop_worst_groups(Shared& shared) const {
    const int size = logits.width / router.groups;
    for (int group = warp_id(); group < router.groups; group += block_threads() / kWarp) {
      uint32_t best = 0;
      uint32_t second = 0;
      const auto offer = [&](uint32_t rank) {
        second = Max{}(second, rank < best ? rank : best);
        best = Max{}(best, rank);
      };
      for (int i = lane_id(); i < size; i += kWarp) offer(shared.ranks[group * size + i]);
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const uint32_t other_second = __shfl_xor_sync(kAllLanes, second, distance);
        offer(__shfl_xor_sync(kAllLanes, best, distance));
        offer(other_second);
      }
      const float sum = from_rank(best) + (router.group_best > 1 && size > 1 ? from_rank(second) : 0);
      if (lane_id() == 0) shared.group_ranks[group] = to_rank(sum);
    }
    __syncthreads();
    if (thread_id() < logits.width &&
        place_of(thread_id() / size, shared.group_ranks, router.groups) >= router.groups_used) {
      shared.ranks[thread_id()] = 0;
    }
    __syncthreads();
  }
};

}  // namespace moraine::cuda
