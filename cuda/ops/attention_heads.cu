// Flash attention over a cache that has keys and values for each KV head. A warp takes 16 of its block's queries.
#include "cuda/device/attention.cuh"

namespace moraine::cuda {
namespace {

// For keys of up to kHead values, and values of up to kValues.
template <int kHead, int kValues, bool kQuantized>
struct Attend {
  static constexpr int kThreads = kBlockQueries / 16 * kWarp;
  static constexpr int kBlocks = kHead > 128 ? 2 : 3;
  static constexpr int kKeys = kValues > 128 ? 32 : 64;
  static constexpr int kScored = kHead == 64 || kHead == 192 ? kKeys : kKeys / 2;  // at a time, as registers allow

  struct Shared {
    Tile<kKeys, kHead> keys;
    Tile<kKeys, kValues> values;
    alignas(16) uint16_t scales[2][kQuantized ? kKeys / 16 : 1][16 * kHead / kv_q8::kGroup];  // by side and warp
  };

  AttentionJob job;

  __device__ void run() const {
    const BlockShare share(job);
    auto& shared = block_shared<Shared>();
    if (share.count > 0) fetch(shared, share, share.begin);

    const int first_query = share.first_query + 16 * warp_id();
    WarpQueries<kHead, kValues, kScored> queries(job, share, first_query);
    // A warp with no query still helps to fetch.
    const bool has_queries = first_query < share.query_end;
    if (has_queries && share.count > 0) queries.load(job, 0);

    for (int done = 0; done < share.count; done += kKeys) {
      const int first_key = share.key(done);
      await_tiles();
#pragma unroll 1
      for (int first = 0; has_queries && first < min(+kKeys, share.count - done); first += kScored) {
        float scores[kScored / 8][4] = {};
        queries.add_scores(scores, shared.keys, first, 0);
        if (job.attention.distance_bias.data != nullptr) queries.add_biases(scores, job, first_key + first);
        queries.absorb(
            scores, job.attention.scale, [&](int row) { return first_key + first + row; }, shared.values, first, 0);
      }
      __syncthreads();
      if (done + kKeys < share.count) fetch(shared, share, share.key(done + kKeys));
    }
    queries.store(job, 0);
  }

  // A warp fetches 16 positions, which lie in one KV block. What is past `end` or the head's size becomes zeros: the
  // cache may hold NaN there, which a weight of zero would not cancel.
  __device__ __forceinline__ void fetch(Shared& shared, const BlockShare& share, int first_key) const {
    const int first = 16 * warp_id();
    if (first >= kKeys) return;
    const int position = first_key + first;
    const int slot = job.slots[unhoisted(share.first_row)];
    std::byte* block =
        position < share.end ? job.run.table.block(slot, position / job.attention.layout.block_tokens) : nullptr;
    if constexpr (kQuantized) {
      fetch_codes(shared, block, share.kv_head, position, share.end);
    } else {
      fetch_halves(shared, block, share.kv_head, position, share.end);
    }
  }

  // Codes and scales wait in shared memory, since the registers are full, and all are in flight before the first is
  // decoded.
  __device__ __forceinline__ void fetch_codes(Shared& shared, std::byte* block, int kv_head, int position,
                                              int end) const {
    const KvLayout& layout = job.attention.layout;
    constexpr int kPieces = kHead / 16;
    constexpr int kRowsAtOnce = kWarp / kPieces;
    const int lane = unhoisted(lane_id());
    const int col = lane % kPieces * 16;
    const int first_row = lane / kPieces;
    const auto tile = [&](int side) -> auto& { return side == 0 ? shared.keys : shared.values; };
    const auto exists = [&](int row, int size) { return position + row < end && col < size; };
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int head = kv_head + side * layout.kv_heads;
      const int size = layout.size_of(head);
      const uint8_t* codes = position < end ? layout.codes(block, head, position) : nullptr;
      if (position < end && 16 * lane < size) {
        __pipeline_memcpy_async(shared.scales[side][warp_id()] + 8 * lane,
                                layout.scales(block, head, position) + 8 * lane, sizeof(uint4));
      }
#pragma unroll 2
      for (int row = first_row; row < 16; row += kRowsAtOnce) {
        tile(side).fetch(16 * warp_id() + row, col,
                         exists(row, size) ? reinterpret_cast<const uint16_t*>(codes + row * size + col) : nullptr);
      }
    }
    await_copies();
    __syncwarp();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int size = layout.size_of(side * layout.kv_heads);
#pragma unroll 2
      for (int row = first_row; row < 16; row += kRowsAtOnce) {
        const unsigned group = static_cast<unsigned>(row * size + col) / kv_q8::kGroup;
        widen_codes(tile(side), 16 * warp_id() + row, col,
                    exists(row, size) ? shared.scales[side][warp_id()][group] : uint16_t{0});
      }
    }
  }

  __device__ __forceinline__ void fetch_halves(Shared& shared, std::byte* block, int kv_head, int position,
                                               int end) const {
    const KvLayout& layout = job.attention.layout;
    fetch_head(shared.keys, block, kv_head, position, end);
    fetch_head(shared.values, block, layout.kv_heads + kv_head, position, end);
  }

  template <int kWidth>
  __device__ __forceinline__ void fetch_head(Tile<kKeys, kWidth>& tile, std::byte* block, int head, int position,
                                             int end) const {
    const KvLayout& layout = job.attention.layout;
    const uint16_t* halves = position < end ? layout.halves(block, head, position) : nullptr;
    const int size = layout.size_of(head);
    constexpr unsigned kPieces = kWidth / 8;
#pragma unroll 2
    for (unsigned item = unhoisted(lane_id()); item < 16 * kPieces; item += kWarp) {
      const auto row = static_cast<int>(item / kPieces);
      const auto col = static_cast<int>(item % kPieces * 8);
      tile.fetch(16 * warp_id() + row, col, position + row < end && col < size ? halves + row * size + col : nullptr);
    }
  }
};

template <int kHead>
void launch_attend(const Queue& queue, const AttentionJob& job, dim3 grid) {
  if (job.attention.layout.quantized()) {
    launch(queue, Attend<kHead, kHead, true>{job}, grid);
  } else {
    launch(queue, Attend<kHead, kHead, false>{job}, grid);
  }
}

}  // namespace

void attend_heads(const Queue& queue, const AttentionJob& job, dim3 grid) {
  const KvLayout& layout = job.attention.layout;
  if (layout.head_size <= 64) {
    launch_attend<64>(queue, job, grid);
  } else if (layout.head_size <= 128) {
    launch_attend<128>(queue, job, grid);
  } else if (layout.head_size <= 192 && layout.value_size() <= 128 && !layout.quantized()) {
    launch(queue, Attend<192, 128, false>{job}, grid);  // as expanded MLA has them
  } else {
    launch_attend<kMaxNarrowHead>(queue, job, grid);
  }
}

}  // namespace moraine::cuda
