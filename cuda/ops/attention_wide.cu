// Flash attention over heads that are too wide for a warp's registers, such as MLA's, and over lists of keys.
//
// Two warps share 16 queries. Each holds one half of their columns, scores the keys over that half, and swaps the
// scores with the other. Each then sums one half of the values. The queries thus never leave the registers, and shared
// memory has room for two tiles, of which one arrives while the other is used. In a latent cache both are keys, which
// serve as the values too. Otherwise one is the keys and the other the values.
#include "cuda/device/attention.cuh"

namespace moraine::cuda {
namespace {

// For keys of up to kWidth values, and values of up to kValues.
template <int kWidth, int kValues, bool kLatent>
struct AttendWide {
  static constexpr int kThreads = 2 * kBlockQueries / 16 * kWarp;
  static constexpr int kKeys = 16;
  static constexpr int kLanesForKey = kThreads / kKeys;
  // Finding a key takes two dependent loads, from the list of selected keys and from the block table, so it is done far
  // ahead, for this many keys at a time.
  static constexpr int kLocated = 128;

  struct Shared {
    Tile<kKeys, kWidth> tiles[2];
    float4 scores[kKeys / 8][kThreads];
    std::byte* blocks[2 * kLocated];  // a ring of each key's KV block, by its number in the share; null for none
    int keys[2 * kLocated];           // a ring of the keys themselves, indexed as `blocks`; -1 for none
  };

  AttentionJob job;

  __device__ void run() const {
    const KvLayout& layout = job.attention.layout;
    const BlockShare share(job);
    const int count = share.count;
    auto& shared = block_shared<Shared>();
    KeyCopy<kWidth, kLanesForKey> copy;
    const int own_key = thread_id() / kLanesForKey;
    const auto keys_tile = [&](int first) -> auto& { return shared.tiles[kLatent ? first / kKeys % 2 : 0]; };
    const auto start_copy = [&](auto& tile, int head, int first) {
      const int place = (first + own_key) % (2 * kLocated);
      copy.start(tile, own_key, layout, shared.blocks[place], head, shared.keys[place]);
    };
    const auto fetch = [&](int first) {
      if (first < count) start_copy(keys_tile(first), kLatent ? 0 : share.kv_head, first);
    };
    const auto await = [&](auto& tile) {
      await_copies();
      copy.finish(tile, own_key, layout);
      __syncthreads();
    };

    const int side = warp_id() % 2;
    const int first_query = share.first_query + warp_id() / 2 * 16;
    const bool has_queries = first_query < share.query_end;  // A warp with none still helps to fetch.
    WarpQueries<kWidth / 2, kValues / 2, kKeys> queries(job, share, first_query);
    if (count > 0) {
      locate(shared, share, 0);
      __syncthreads();
      fetch(0);
      if (has_queries) queries.load(job, side * kWidth / 2);
    }

    for (int first = 0; first < count; first += kKeys) {
      auto& tile = keys_tile(first);
      auto& values = kLatent ? tile : shared.tiles[1];
      await(tile);
      if constexpr (kLatent) {
        fetch(first + kKeys);
      } else {
        start_copy(values, layout.kv_heads + share.kv_head, first);
      }
      if (first % kLocated == 0) locate(shared, share, first + kLocated);

      float scores[kKeys / 8][4] = {};
      if (has_queries) queries.add_scores(scores, tile, 0, side * kWidth / 2);
      add_other_side(scores, shared);
      if constexpr (!kLatent) {
        await(values);
        fetch(first + kKeys);
      }
      const int* keys = shared.keys + first % (2 * kLocated);
      if (has_queries) {
        queries.absorb(scores, job.attention.scale, [&](int row) { return keys[row]; }, values, 0, side * kValues / 2);
      }
    }
    queries.store(job, side * kValues / 2);
  }

  __device__ __forceinline__ void locate(Shared& shared, const BlockShare& share, int first) const {
    if (thread_id() >= kLocated) return;
    const Attention& attention = job.attention;
    int key = share.key(first + thread_id());
    if (key >= share.end) {
      key = -1;
    } else if (attention.selected != nullptr) {
      key = attention.list(share.first_row, share.kv_head)[key];
    }
    const bool exists = key >= job.run.begin && key < job.run.end;
    const int place = (first + thread_id()) % (2 * kLocated);
    shared.keys[place] = exists ? key : -1;
    shared.blocks[place] =
        exists ? job.run.table.block(job.slots[share.first_row], key / attention.layout.block_tokens) : nullptr;
  }

  // Adds the partner warp's partial scores. The whole block calls it. Both warps of a pair get the same bits.
  __device__ __forceinline__ static void add_other_side(float (&scores)[kKeys / 8][4], Shared& shared) {
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      shared.scores[n][thread_id()] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      const float4 other = shared.scores[n][thread_id() ^ kWarp];
      scores[n][0] += other.x;
      scores[n][1] += other.y;
      scores[n][2] += other.z;
      scores[n][3] += other.w;
    }
  }
};

}  // namespace

void attend_wide(const Queue& queue, const AttentionJob& job, dim3 grid) {
  constexpr int kValues = KvLayout::kMaxLatentValues;
  const int size = job.attention.layout.head_size;
  if (job.attention.layout.latent()) {
    if (size <= 128) return launch(queue, AttendWide<128, 128, true>{job}, grid);
    if (size <= kValues) return launch(queue, AttendWide<kValues, kValues, true>{job}, grid);
    return launch(queue, AttendWide<KvLayout::kMaxLatentSize, kValues, true>{job}, grid);
  }
  if (size <= 128) return launch(queue, AttendWide<128, 128, false>{job}, grid);
  if (size <= 256) return launch(queue, AttendWide<256, 256, false>{job}, grid);
  launch(queue, AttendWide<KvLayout::kMaxHeadSize, KvLayout::kMaxHeadSize, false>{job}, grid);
}

}  // namespace moraine::cuda
