#pragma once

#include "core/ops/log_sum.h"
#include "cuda/device/cached_keys.cuh"

// What the two flash attention kernels share: attention_heads.cu for ordinary KV heads, and attention_wide.cu for MLA,
// for the widest heads and for sparse attention.
//
// A *query* is one head of one token. The queries of one sequence that share a KV head are numbered by token and then
// by head, and a thread block takes kBlockQueries of them, so grouped heads read the cache once. The keys may be cut
// into *splits* (split-K), each with a block of its own. The splits take *stripes* of keys in turn, so which split has
// a key does not depend on how many keys there are. A *log-sum* is the log-sum-exp of a query's scores, by which
// partial results are merged.
//
// Grid: runs of kBlockQueries queries, KV heads times splits, sequences.
namespace moraine::cuda {

inline constexpr int kBlockQueries = 64;
inline constexpr int kStripeKeys = 64;
inline constexpr int kMaxNarrowHead = Attention::kMaxBiasedHeadSize;  // the widest that one warp holds

// Normalised results with their log-sums, as in Attention: [queries][value_size] and [queries].
struct Results {
  float* values;
  float* log_sums;
};

// What new results are merged with: the results already in the output, or each head's attention sink, or nothing.
struct Earlier {
  bool merge = false;
  const float* sinks = nullptr;

  __device__ __forceinline__ float log_sum(const Results& results, int64_t query, int heads) const {
    return merge ? results.log_sums[query] : sinks != nullptr ? sinks[query % heads] : -INFINITY;
  }
};

// The weights that merge a new result with the one already in the output. That one may be unwritten if its share is
// zero.
struct Blend {
  LogSumMerge merge;
  float held_share;

  __device__ __forceinline__ Blend(const Earlier& earlier, float held_log_sum, float new_log_sum)
      : merge(held_log_sum, new_log_sum), held_share(earlier.merge ? merge.first_share : 0) {}
};

// One launch: sequences of `tokens` consecutive rows each. Pointers to rows, including those in `attention`, are to the
// launch's first row.
struct AttentionJob {
  Results out;      // [rows][heads][splits]
  Earlier earlier;  // nothing, if there are several splits
  Attention attention;
  KvRun run;
  const int32_t* positions;
  const int32_t* slots;
  int tokens;
  int heads;
  int splits;
};

// attention_heads.cu, attention_wide.cu
void attend_heads(const Queue& queue, const AttentionJob& job, dim3 grid);
void attend_wide(const Queue& queue, const AttentionJob& job, dim3 grid);

// The queries and the range of keys that one thread block takes.
struct BlockShare {
  int group;  // query heads for each KV head
  int kv_head;
  int split;
  int first_row;
  int first_query;
  int query_end;
  // Of keys, or for sparse attention of places in the row's list of selected keys.
  int begin;   // of the block's first stripe
  int stride;  // from one of its stripes to the next
  int end;     // of all that its queries see
  int count;   // of the block's own

  // The block's key number `index`, which is `end` or more if index is `count` or more.
  __device__ __forceinline__ int key(int index) const {
    return begin + index / kStripeKeys * stride + index % kStripeKeys;
  }

  __device__ __forceinline__ explicit BlockShare(const AttentionJob& job) {
    const Attention& attention = job.attention;
    group = job.heads / attention.layout.kv_heads;
    kv_head = static_cast<int>(blockIdx.y) % attention.layout.kv_heads;
    split = static_cast<int>(blockIdx.y) / attention.layout.kv_heads;
    first_row = static_cast<int>(blockIdx.z) * job.tokens;
    // The last queries see the most keys, so they start first.
    first_query = static_cast<int>(gridDim.x - 1 - blockIdx.x) * kBlockQueries;
    query_end = min(first_query + kBlockQueries, job.tokens * group);

    const int32_t* first = job.positions + first_row + first_query / group;
    const int32_t* last = job.positions + first_row + (query_end - 1) / group;
    while (last > first && *last < 0) --last;  // A sequence's last rows may pad.
    const bool listed = attention.selected != nullptr;
    const int origin = listed ? 0 : job.run.begin;
    const int first_stripe = listed ? 0 : max(attention.first_key(*first) - origin, 0) / kStripeKeys;
    begin = origin + (first_stripe + (split + job.splits - first_stripe % job.splits) % job.splits) * kStripeKeys;
    stride = job.splits * kStripeKeys;
    end = min(listed ? attention.selected_count : job.run.end, attention.layout.keys_at(*last));
    const int reach = max(end - begin, 0);
    count = reach / stride * kStripeKeys + min(reach % stride, kStripeKeys);
  }
};

// The online softmax state of one warp's 16 queries, held in tensor-core fragments: kDepth columns of their q and
// kValues of their results. Keys come kKeys at a time. A lane has a part in two of the queries; see result_row().
template <int kDepth, int kValues, int kKeys>
struct WarpQueries {
  using Scores = float[kKeys / 8][4];

  int key_begin[2];
  int key_end[2];
  uint32_t q[kDepth / 16][4];
  float top[2] = {-INFINITY, -INFINITY};  // the largest score so far, in units of log 2
  float sum[2] = {};                      // this lane's part of the sum of 2^(score - top)
  float out[kValues / 8][4] = {};

  const BlockShare& share;
  int first_query;

  __device__ __forceinline__ WarpQueries(const AttentionJob& job, const BlockShare& block_share, int first)
      : share(block_share), first_query(first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = index(job, half) >= 0 ? job.positions[row_of(first_query + result_row(half))] : -1;
      key_begin[half] = job.attention.first_key(position);
      key_end[half] = min(job.run.end, job.attention.layout.keys_at(position));
    }
  }

  __device__ __forceinline__ int row_of(int query) const { return share.first_row + query / share.group; }

  // Row * heads + head of one of the lane's queries, or -1 if there is none. There is no register to keep it in.
  __device__ __forceinline__ int index(const AttentionJob& job, int half) const {
    const int query = unhoisted(first_query) + result_row(half);
    return query < share.query_end ? row_of(query) * job.heads + share.kv_head * share.group + query % share.group : -1;
  }

  __device__ __forceinline__ void load(const AttentionJob& job, int first_col) {
    const Attention& attention = job.attention;
    const int own[2] = {index(job, 0), index(job, 1)};
    const int size = attention.layout.head_size;
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) {
      const int col = first_col + i / 2 * 8 + result_col();
      float2 pair{0, 0};
      if (own[i % 2] >= 0 && col < size) {
        pair = *reinterpret_cast<const float2*>(attention.q.data + int64_t{own[i % 2]} * size + col);
      }
      q[i / 4][i % 4] = pack_query(pair);
    }
  }

  // scores += q k^T, over the tile's rows from `first_row` and its columns from `first_col`.
  template <class KeyTile>
  __device__ __forceinline__ void add_scores(Scores& scores, const KeyTile& keys, int first_row, int first_col) const {
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        uint32_t b[4];
        keys.load_rows(b, first_row + 16 * n, first_col + 16 * k);
        multiply_add(scores[2 * n], q[k], b[0], b[1]);
        multiply_add(scores[2 * n + 1], q[k], b[2], b[3]);
      }
    }
  }

  // Adds Attention::distance_bias to the scores, not yet scaled, of the keys from `first_key`.
  __device__ __forceinline__ void add_biases(Scores& scores, const AttentionJob& job, int first_key) const {
    const int extent = job.attention.extent();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = index(job, half);
      if (own < 0) continue;
      const float* biases = job.attention.distance_bias.data + int64_t{own} * extent;
      const int to_first = job.positions[own / job.heads] - first_key - result_col();
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int distance = to_first - (i / 2 * 8 + i % 2);
        if (distance >= 0 && distance < extent)
          scores[i / 2][2 * half + i % 2] += biases[distance] / job.attention.scale;
      }
    }
  }

  // Turns a tile's scores into softmax weights, and adds the weighted values to `out`. Row first_row + i of the tile
  // is key key_at(i).
  template <class KeyTile, class KeyAt>
  __device__ __forceinline__ void absorb(Scores& scores, float scale, KeyAt key_at, const KeyTile& values,
                                         int first_row, int first_col) {
    constexpr float kLog2OfE = 1.44269504089F;
    exponentiate<0>(scores, scale * kLog2OfE, key_at);
    exponentiate<1>(scores, scale * kLog2OfE, key_at);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      const auto& left = scores[2 * k];
      const auto& right = scores[2 * k + 1];
      const uint32_t a[4] = {pack_halves(left[0], left[1]), pack_halves(left[2], left[3]),
                             pack_halves(right[0], right[1]), pack_halves(right[2], right[3])};
#pragma unroll
      for (int n = 0; n < kValues / 16; ++n) {
        uint32_t b[4];
        values.load_columns(b, first_row + 16 * k, first_col + 16 * n);
        multiply_add(out[2 * n], a, b[0], b[1]);
        multiply_add(out[2 * n + 1], a, b[2], b[3]);
      }
    }
  }

  // Normalises the results, merges them with job.earlier, and writes them. The whole block calls it.
  __device__ __forceinline__ void store(const AttentionJob& job, int first_col) const {
    const auto held = [&](int query) { return query < 0 ? 0 : job.earlier.log_sum(job.out, query, job.heads); };
    const float upper = held(index(job, 0));
    const float lower = held(index(job, 1));
    __syncthreads();  // Several threads read the log-sum that one of them replaces.
    store_half<0>(job, first_col, upper);
    store_half<1>(job, first_col, lower);
  }

 private:
  // The online softmax for one of the lane's two queries: masks its scores, turns them into weights, and rescales its
  // sums if the maximum rose.
  template <int kHalf, class KeyAt>
  __device__ __forceinline__ void exponentiate(Scores& scores, float scale, KeyAt key_at) {
    const auto own = [](auto& results, int i) -> float& { return results[i / 2][2 * kHalf + i % 2]; };
    float new_top = top[kHalf];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = key_at(i / 2 * 8 + i % 2 + result_col());
      own(scores, i) = key >= key_begin[kHalf] && key < key_end[kHalf] ? own(scores, i) * scale : -INFINITY;
      new_top = fmaxf(new_top, own(scores, i));
    }
    new_top = warp_reduce<4>(new_top, Max{});
    const float base = new_top == -INFINITY ? 0 : new_top;
    // Far into a sequence, a tile seldom has a new top.
    if (new_top != top[kHalf]) {
      const float decay = exp2f(top[kHalf] - base);
      top[kHalf] = new_top;
      sum[kHalf] *= decay;
#pragma unroll
      for (int i = 0; i < kValues / 4; ++i) own(out, i) *= decay;
    }
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      own(scores, i) = exp2f(own(scores, i) - base);
      sum[kHalf] += own(scores, i);
    }
  }

  template <int kHalf>
  __device__ __forceinline__ void store_half(const AttentionJob& job, int first_col, float held) const {
    constexpr float kLog2 = 0.69314718056F;
    const float total = warp_reduce<4>(sum[kHalf], Sum{});
    const int own = index(job, kHalf);
    if (own < 0) return;

    const int at = own * job.splits + share.split;
    const Blend blend(job.earlier, held, total == 0 ? -INFINITY : top[kHalf] * kLog2 + logf(total));
    if (first_col + result_col() == 0) job.out.log_sums[at] = blend.merge.log_sum;
    if (total == 0 && job.splits > 1) return;  // JoinSplits does not read it.
    const float new_share = total == 0 ? 0 : blend.merge.second_share / total;
    const int size = job.attention.layout.value_size();
    auto* values = reinterpret_cast<float2*>(job.out.values + int64_t{at} * size + first_col + result_col());
#pragma unroll
    for (int n = 0; n < kValues / 8; ++n) {
      const bool inside = first_col + 8 * n < size;
      const float2 before = inside && blend.held_share != 0 ? values[4 * n] : float2{0, 0};
      const float2 after{new_share * out[n][2 * kHalf] + blend.held_share * before.x,
                         new_share * out[n][2 * kHalf + 1] + blend.held_share * before.y};
      if (inside) values[4 * n] = after;
    }
  }
};

}  // namespace moraine::cuda
