// The indexer's scores, which ops::SelectTopK chooses among, computed on the tensor cores.
//
// A warp keeps a row's queries in its registers as the right operand, and the keys pass by as the left one, so nearly
// all of the sum over heads stays within a lane. In prefill the four warps of a block take four rows through the same
// keys. In decode they take one row through a quarter of the keys each.
#include "cuda/device/cached_keys.cuh"
#include "cuda/ops/indexer.h"

namespace moraine::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLeastKeysInSplit = 256;

// Grid: runs of `together` rows, splits of the keys. For heads of up to kSize values, kHeads at a time.
template <int kSize, int kHeads>
struct ScoreKeys {
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kBlocks = 2;
  static constexpr int kKeys = kSize > 128 ? 32 : 64;
  static constexpr int kLanesForKey = 8;
  static constexpr int kKeysAtOnce = kThreads / kLanesForKey;

  using KeyTile = Tile<kKeys, kSize>;

  static constexpr int kTogether = kHeads > 32 ? 32 : kHeads;  // heads whose products a lane holds at a time
  using Products = float[kTogether / 8][4];

  struct EightHeads {
    uint32_t q[kSize / 8];
    float weights[2];
  };

  struct Queries {
    EightHeads of[kHeads / 8];
  };

  IndexerJob job;
  int together;  // 1 or kWarps

  __device__ void run() const {
    const int first_row = static_cast<int>(blockIdx.x) * together;
    const int seen = job.places(min(first_row + together, job.rows) - 1);
    const int length = max(round_up(ceil_div(seen, static_cast<int>(gridDim.y)), +kKeys), kLeastKeysInSplit);
    const int begin = static_cast<int>(blockIdx.y) * length;
    const int end = min(seen, begin + length);
    if (begin >= end) return;

    const KvLayout& layout = job.selection.layout;
    const int slot = job.slots[first_row];
    const int own_key = thread_id() / kLanesForKey;
    auto& tiles = block_shared<KeyTile[2]>();
    KeyCopy<kSize, kLanesForKey> copies[kKeys / kKeysAtOnce];
    const auto fetch = [&](int first) {
      int keys[kKeys / kKeysAtOnce];
      std::byte* blocks[kKeys / kKeysAtOnce];
#pragma unroll
      for (int i = 0; i < kKeys / kKeysAtOnce; ++i) {
        const int place = first + i * kKeysAtOnce + own_key;
        keys[i] = place < end ? job.key_at(first_row, place) : -1;
        blocks[i] = keys[i] >= 0 ? job.run.table.block(slot, keys[i] / layout.block_tokens) : nullptr;
      }
#pragma unroll
      for (int i = 0; i < kKeys / kKeysAtOnce; ++i) {
        copies[i].start(tiles[first / kKeys % 2], i * kKeysAtOnce + own_key, layout, blocks[i], 0, keys[i]);
      }
    };

    const int row = first_row + warp_id() % together;
    const int own_end = row < job.rows ? min(end, job.places(row)) : 0;
    for (int first_head = 0; first_head < job.selection.heads(); first_head += kHeads) {
      fetch(begin);
      const Queries queries = load(min(row, job.rows - 1), first_head);
      for (int first = begin; first < end; first += kKeys) {
        KeyTile& tile = tiles[first / kKeys % 2];
        await_copies();
#pragma unroll
        for (int i = 0; i < kKeys / kKeysAtOnce; ++i) copies[i].finish(tile, i * kKeysAtOnce + own_key, layout);
        __syncthreads();
        if (first + kKeys < end) fetch(first + kKeys);

#pragma unroll 1
        for (int at = warp_id() / together * 16; at < min(kKeys, own_end - first); at += kWarps / together * 16) {
          float sums[2] = {};
#pragma unroll
          for (int eights = 0; eights < kHeads / 8; eights += kTogether / 8) {
            Products products = {};
            multiply(products, queries, eights, tile, at);
            if (job.selection.by_head) {
              store_apart(products, row, first_head + 8 * eights, first + at, own_end);
            } else {
              add_heads(sums, products, queries, eights);
            }
          }
          if (job.selection.by_head) continue;
          const float2 totals{warp_reduce<4>(sums[0], Sum{}), warp_reduce<4>(sums[1], Sum{})};
          const int half = lane_id() % 4;
          if (const int key = first + at + result_row(half); half < 2 && key < own_end) {
            float& total = job.scores.row(row)[key];
            total = (half == 0 ? totals.x : totals.y) + (first_head > 0 ? total : 0);
          }
        }
      }
      __syncthreads();
    }
  }

  __device__ __forceinline__ EightHeads load_eight(int row, int first_head) const {
    const IndexerTopK& selection = job.selection;
    const int size = selection.layout.head_size;
    const int head = first_head + result_row(0);
    const auto* pairs = reinterpret_cast<const float2*>(selection.q.row(row) + head * size + result_col());
    EightHeads heads;
#pragma unroll
    for (int k = 0; k < kSize / 8; ++k) {
      heads.q[k] = pack_query(head < selection.heads() && 8 * k < size ? pairs[4 * k] : float2{0, 0});
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int weighted = first_head + result_col() + i;
      heads.weights[i] = weighted < selection.weights.width ? selection.weights.row(row)[weighted] : 0;
    }
    return heads;
  }

  __device__ __forceinline__ Queries load(int row, int first_head) const {
    // There are registers for the loads of only 16 heads. Each round moves the earlier heads down, and fills the top.
    constexpr int kTop = kHeads / 8 - 2;
    Queries queries{};
#pragma unroll 1
    for (int first = first_head; first < first_head + kHeads; first += 16) {
#pragma unroll
      for (int n = 0; n < kHeads / 8; ++n) {
        const int eight = first + 8 * (n - kTop);
        queries.of[n] = n < kTop ? queries.of[min(n + 2, kTop + 1)] : load_eight(row, eight);
      }
    }
    return queries;
  }

  // Multiplies the tile's 16 keys from `first` by the queries of the heads from 8 * `eights`.
  __device__ __forceinline__ static void multiply(Products& products, const Queries& queries, int eights,
                                                  const KeyTile& tile, int first) {
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      uint32_t a[4];
      tile.load_left(a, first, 16 * k);
#pragma unroll
      for (int n = 0; n < kTogether / 8; ++n) {
        multiply_add(products[n], a, queries.of[eights + n].q[2 * k], queries.of[eights + n].q[2 * k + 1]);
      }
    }
  }

  // Stores each head's products as the scores of its own list.
  __device__ __forceinline__ void store_apart(const Products& products, int row, int first_head, int first_place,
                                              int end) const {
    const int heads = job.selection.heads();
#pragma unroll
    for (int i = 0; i < kTogether / 2; ++i) {
      const int head = first_head + i / 4 * 8 + result_col() + i % 2;
      const int place = first_place + result_row(i % 4 / 2);
      if (head < heads && place < end) job.scores.row(int64_t{row} * heads + head)[place] = products[i / 4][i % 4];
    }
  }

  // Adds the lane's part of the scores of the keys at result_row(0) and result_row(1).
  __device__ __forceinline__ static void add_heads(float (&sums)[2], const Products& products, const Queries& queries,
                                                   int eights) {
#pragma unroll
    for (int i = 0; i < kTogether / 2; ++i) {
      const float product = products[i / 4][i % 4];
      sums[i % 4 / 2] += queries.of[eights + i / 4].weights[i % 2] * (product < 0 ? 0 : product);  // NaN stays NaN.
    }
  }
};

}  // namespace

void score_keys(const Queue& queue, const IndexerJob& job, bool one_sequence) {
  const int together = one_sequence ? kWarps : 1;
  const int runs = ceil_div(job.rows, together);
  // Prefill takes several waves of blocks, so that the last wave, which is not full, matters little.
  const int blocks = (one_sequence ? 8 : 2) * queue.multiprocessors;
  const dim3 grid(runs, std::min(std::max(blocks / runs, 1), ceil_div(job.scores.width, kLeastKeysInSplit)));
  const int size = job.selection.layout.head_size;
  if (size <= 64) {
    launch(queue, ScoreKeys<64, 16>{job, together}, grid);
  } else if (size <= 128 && job.selection.heads() <= 16) {
    launch(queue, ScoreKeys<128, 16>{job, together}, grid);
  } else if (size <= 128) {
    launch(queue, ScoreKeys<128, 64>{job, together}, grid);
  } else {
    launch(queue, ScoreKeys<IndexerTopK::kMaxHeadSize, 16>{job, together}, grid);
  }
}

}  // namespace moraine::cuda
