// Flash attention over paged keys and values, in float. A *chunk* of keys meets the tile's queries a *group* of up to
// four at a time, with each head spread over the lanes. f16 keys go from the cache straight into the products.
//
// A query's bits do not depend on its group. A score is the butterfly sum of kLanes chains, chain c having the head's
// values c, c + kLanes and so on. Weights and values are added in the order of the keys.
#include "cpu/simd/softmax.h"

namespace moraine::cpu::MORAINE_ISA {
namespace {

constexpr int kKeys = 16;  // in a chunk
constexpr int kLargestGroup = 4;
constexpr int kMostQueries = 32;  // that share a pass over the keys

using Four = float __attribute__((vector_size(4 * kLargestGroup)));

// Where one head of a chunk's keys is stored. The keys outside the tile's range are left out.
struct Stored {
  void locate(const AttentionTile& tile, int head, int position) {
    const KvLayout& layout = tile.layout;
    first = larger(tile.begin - position, 0);
    end = smaller(tile.end - position, kKeys);
    bytes = layout.size_of(head) * (layout.quantized() ? 1 : 2);
    adjacent = tile.listed == nullptr && layout.block_tokens % kKeys == 0;
    for (int i = first; i < (adjacent ? smaller(first + 1, end) : end); ++i) {
      const int key = tile.listed == nullptr ? position + i : tile.listed[position + i];
      std::byte* block = block_of(tile, key);
      if (layout.quantized()) __builtin_prefetch(layout.scales(block, head, key), 0, 2);
      rows[i] = layout.quantized() ? reinterpret_cast<std::byte*>(layout.codes(block, head, key))
                                   : reinterpret_cast<std::byte*>(layout.halves(block, head, key));
    }
    if (!adjacent || first >= end) return;
    const std::byte* row = rows[first];
    for (int i = first + 1; i < end; ++i) rows[i] = row += bytes;
  }

  // Leaves the keys to be prefetched a little at a time, in `turns` turns. Keys that lie apart are prefetched now.
  void start_prefetch(int turns) {
    if (adjacent && first < end) {
      ahead = rows[first];
      step = (end - first) * bytes / turns;
      return;
    }
    step = 0;
    for (int key = first; key < end; ++key) {
      for (int at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(rows[key] + at, 0, 2);
    }
  }

  const std::byte* rows[kKeys];
  int first = 0;
  int end = 0;
  int bytes = 0;
  bool adjacent = false;
  const std::byte* ahead = reinterpret_cast<const std::byte*>(this);
  size_t step = 0;
};

// One turn of prefetching, by a loop that reads kBytes in each of its own.
template <int kBytes>
MORAINE_INLINE void prefetch_turn(const std::byte*& ahead, size_t step) {
  for (size_t at = 0; at < kBytes; at += kCacheLine) __builtin_prefetch(ahead + at, 0, 2);
  ahead += step;
}

// One head of each chunk in turn, as rows of whole vectors of T: uint16_t for f16 that is read in place, and else
// float. The keys outside the tile's range are zeros.
template <class T>
class Chunks {
 public:
  Chunks(const AttentionTile& tile, int head, int position) : tile_(tile), head_(head) {
    next.locate(tile, head, position);
  }

  // Call it for each chunk in order.
  void move_to(int position, int prefetch_turns) {
    static constexpr T kZeros[kMaxSize] = {};
    for (int i = 0; i < kKeys; ++i) {
      if (i < next.first || i >= next.end) {
        rows[i] = kZeros;
      } else if constexpr (std::is_same_v<T, float>) {
        Floats* row = widened_ + i * ceil_div(tile_.layout.size_of(head_), kLanes);
        if (!next.adjacent || i == next.first) {
          const int key = tile_.listed == nullptr ? position + i : tile_.listed[position + i];
          widen_keys(row, tile_, head_, key, next.adjacent ? next.end - i : 1);
        }
        rows[i] = reinterpret_cast<const float*>(row);
      } else {
        rows[i] = reinterpret_cast<const T*>(next.rows[i]);
      }
    }
    next.locate(tile_, head_, position + kKeys);
    next.start_prefetch(prefetch_turns);
  }

  const T* rows[kKeys];
  Stored next;

 private:
  const AttentionTile& tile_;
  int head_;
  Floats widened_[std::is_same_v<T, float> ? kKeys * kMaxSize / kLanes : 1];
};

// Lane i of the result is the largest of the lanes that are a multiple of kApart from i.
template <int kApart>
MORAINE_INLINE Floats largest_across(Floats v) {
  if constexpr (kApart >= kLanes) {
    return v;
  } else {
    return largest_across<2 * kApart>(larger(v, shuffle<[](int lane) { return lane ^ kApart; }>(v, v)));
  }
}

// The running state of a group of queries. In a vector of scores, lane i belongs to query i % kQueries, and to the
// vector's key number i / kQueries.
template <int kQueries>
class Group {
 public:
  // `memory` has room for memory_vectors(). A group that the tile cannot fill repeats its last query.
  void start(const AttentionTile& tile, int first, Floats* memory) {
    first_ = first;
    count_ = smaller(kQueries, tile.count - first);
    vectors_ = ceil_div(tile.layout.head_size, kLanes);
    value_vectors_ = ceil_div(tile.layout.value_size(), kLanes);
    queries_ = memory;
    sums_ = Four{};
    weights_[kParts] = Floats{};
    out_ = memory + kQueries * vectors_;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int query = query_of(lane % kQueries);
      first_key_[lane] = larger(tile.first_keys[query], tile.begin) - lane / kQueries;
      last_key_[lane] = smaller(tile.positions[query], tile.end - 1) - lane / kQueries;
      top_[lane] = tile.softmax[query].top;
    }
    const int values = tile.layout.value_size();
    for (int q = 0; q < kQueries; ++q) {
      sums_[q] = tile.softmax[query_of(q)].sum;
      for (int i = 0; i < vectors_; ++i) queries_[i * kQueries + q] = scaled_query(tile, query_of(q), i * kLanes);
      for (int i = 0; i < value_vectors_; ++i) {
        out_[i * kQueries + q] = read_part(tile.out + query_of(q) * values, i * kLanes, values);
      }
    }
  }

  int memory_vectors() const { return kQueries * (vectors_ + value_vectors_); }

  // The turns that a chunk gives to prefetching the next one's keys, and its values.
  int key_turns() const { return kParts * vectors_; }
  int value_turns() const { return value_vectors_ / kStrip * kKeys; }

  // Takes in the chunk from `position`.
  template <class T>
  MORAINE_INLINE void take(const AttentionTile& tile, int position, Chunks<T>& keys, Chunks<T>& values) {
    score(keys);
    if (tile.extent > 0) add_biases(tile, position);
    weigh(position);
    const int strips = value_vectors_ / kStrip;
    const std::byte* ahead = values.next.ahead;
    const size_t step = &values == &keys ? 0 : values.next.step;
    for (int strip = 0; strip < strips; ++strip) {
      mix<kStrip>(values.rows, strip * kStrip, [&] { prefetch_turn<2 * kLanes * kStrip>(ahead, step); });
    }
    values.next.ahead = ahead;
    int done = strips * kStrip;
    if constexpr (kStrip > 4) {
      for (; done + 4 <= value_vectors_; done += 4) mix<4>(values.rows, done, [] {});
    }
    for (; done < value_vectors_; ++done) mix<1>(values.rows, done, [] {});
  }

  void write_results(const AttentionTile& tile) const {
    const int values = tile.layout.value_size();
    for (int q = 0; q < count_; ++q) {
      tile.softmax[first_ + q] = {top_[q], sums_[q]};
      for (int i = 0; i < value_vectors_; ++i) {
        write_part(tile.out + (first_ + q) * values, i * kLanes, values, out_[i * kQueries + q]);
      }
    }
  }

 private:
  static constexpr int kPartKeys = kLanes / kQueries;  // whose scores fill a vector
  static constexpr int kParts = kKeys / kPartKeys;
  static constexpr int kStrip = smaller(kSumVectors / kQueries, 8);  // vectors of values that are mixed at a time

  int query_of(int q) const { return first_ + smaller(q, count_ - 1); }
  MORAINE_INLINE float weight(int key, int q) const {
    return reinterpret_cast<const float*>(weights_)[key * kQueries + q];
  }

  // The lanes are added up afterwards, so that the products never wait for that.
  template <class T>
  MORAINE_INLINE void score(Chunks<T>& keys) {
    Floats chains[kParts][kLanes];
    const std::byte* ahead = keys.next.ahead;
    const size_t step = keys.next.step;
    for (int part = 0; part < kParts; ++part) {
      const T* const* rows = keys.rows + part * kPartKeys;
      Floats sums[kLanes] = {};
#pragma GCC unroll 2
      for (int i = 0; i < vectors_; ++i) {
        prefetch_turn<2 * kLanes * kPartKeys>(ahead, step);
        Floats queries[kQueries];
        unroll<kQueries>([&](auto q) { queries[q] = in_register(queries_[i * kQueries + q]); });
        unroll<kPartKeys>([&](auto k) {
          const Floats key = vector_at(rows[k], i);
          unroll<kQueries>([&](auto q) { sums[k * kQueries + q] = fused(queries[q], key, sums[k * kQueries + q]); });
        });
      }
      unroll<kLanes / 2>([&](auto i) { chains[part][i] = add_butterfly<kLanes / 2>(sums[i], sums[i + kLanes / 2]); });
    }
    keys.next.ahead = ahead;
    for (int part = 0; part < kParts; ++part) weights_[part] = row_sums<kLanes / 4>(chains[part]);
  }

  // Adds Attention::distance_bias to the scores, which are in bits.
  void add_biases(const AttentionTile& tile, int position) {
    for (int i = 0; i < kKeys * kQueries; ++i) {
      const int query = query_of(i % kQueries);
      const int distance = tile.positions[query] - position - i / kQueries;
      if (distance < 0 || distance >= tile.extent) continue;
      Floats& scores = weights_[i / kLanes];
      scores[i % kLanes] = __builtin_fmaf(tile.biases[query][distance], Softmax::kBitsPerNat, scores[i % kLanes]);
    }
  }

  // The online softmax: masks the chunk's scores, raises the top, and turns the scores into weights.
  MORAINE_INLINE void weigh(int position) {
    Floats largest = splat(kMasked);
    for (int part = 0; part < kParts; ++part) {
      const int key = position + part * kPartKeys;
      weights_[part] = ((last_key_ >= key) & (first_key_ <= key)) != 0 ? weights_[part] : splat(kMasked);
      largest = larger(largest, weights_[part]);
    }
    const Floats top = larger(top_, rounded(largest_across<kQueries>(largest)));
    if (any_lane(top != top_)) rescale(power_of_two(top_ - top));
    top_ = top;
    for (int part = 0; part < kParts; ++part) weights_[part] = in_register(weight_of(weights_[part], top));
    // Lanes past the group's add up the next keys' weights, and are never read.
    for (int key = 0; key < kKeys; ++key)
      sums_ += read<Four>(reinterpret_cast<const float*>(weights_) + key * kQueries);
  }

  // `kept` is the share of the earlier chunks that survives a new top.
  void rescale(Floats kept) {
    for (int q = 0; q < kQueries; ++q) {
      sums_[q] *= kept[q];
      for (int i = 0; i < value_vectors_; ++i) out_[i * kQueries + q] *= kept[q];
    }
  }

  // Adds the weighted values to kCount vectors of each query's result, from vector `first`.
  template <int kCount, class T, class Prefetch>
  MORAINE_INLINE void mix(const T* const* rows, int first, const Prefetch& prefetch) {
    Floats* out = out_ + first * kQueries;
    Floats sums[kCount * kQueries];
    unroll<kCount * kQueries>([&](auto i) { sums[i] = out[i]; });
#pragma GCC unroll 4
    for (int key = 0; key < kKeys; ++key) {
      prefetch();
      Floats weights[kQueries];
      unroll<kQueries>([&](auto q) { weights[q] = splat(weight(key, q)); });
      unroll<kCount>([&](auto i) {
        const Floats value = vector_at(rows[key], first + i);
        unroll<kQueries>([&](auto q) { sums[i * kQueries + q] = fused(weights[q], value, sums[i * kQueries + q]); });
      });
    }
    unroll<kCount * kQueries>([&](auto i) { out[i] = sums[i]; });
  }

  // The range of keys that each lane's query sees, less the lane's key number.
  Ints first_key_;
  Ints last_key_;
  Floats top_;
  Floats weights_[kParts + 1];  // of the chunk: [key][query], and then zeros
  Four sums_;
  int first_;
  int count_;
  int vectors_;
  int value_vectors_;
  Floats* queries_;  // [vector][query], as is `out_`
  Floats* out_;
};

// Up to kMostQueries queries from `first`. All groups are of the largest size, but for a last one of two or one.
template <class T>
void attend_from(const AttentionTile& tile, int first) {
  const int count = smaller(kMostQueries, tile.count - first);
  const int large = (count + 1) / kLargestGroup;
  const int rest = larger(count - large * kLargestGroup, 0);
  Group<kLargestGroup> fours[kMostQueries / kLargestGroup];
  Group<2> pair{};
  Group<1> single{};
  const auto for_each_group = [&](const auto& visit) __attribute__((always_inline)) {
    for (int i = 0; i < large; ++i) visit(fours[i], first + i * kLargestGroup);
    if (rest == 2) visit(pair, first + count - rest);
    if (rest == 1) visit(single, first + count - rest);
  };

  Floats memory[2 * kMostQueries * kMaxSize / kLanes];
  Floats* unused = memory;
  int key_turns = 0;
  int value_turns = 0;
  for_each_group([&](auto& group, int from) {
    group.start(tile, from, unused);
    unused += group.memory_vectors();
    key_turns += group.key_turns();
    value_turns += group.value_turns();
  });

  const int start = tile.begin / kKeys * kKeys;
  const bool latent = tile.layout.latent();
  Chunks<T> keys(tile, tile.kv_head, start);
  Chunks<T> own_values(tile, latent ? 0 : tile.layout.kv_heads + tile.kv_head, start);
  for (int position = start; position < tile.end; position += kKeys) {
    keys.move_to(position, key_turns);
    if (!latent) own_values.move_to(position, larger(value_turns, 1));
    for_each_group([&](auto& group, int) { group.take(tile, position, keys, latent ? keys : own_values); });
  }
  for_each_group([&](auto& group, int) { group.write_results(tile); });
}

}  // namespace

void attend(const AttentionTile& tile) {
  if (tile.has_whole_chunks) return attend_in_shorts(tile);
  const KvLayout& layout = tile.layout;
  const bool in_place = !layout.quantized() && (layout.head_size | layout.value_size()) % kLanes == 0;
  for (int first = 0; first < tile.count; first += kMostQueries) {
    (in_place ? attend_from<uint16_t> : attend_from<float>)(tile, first);
  }
}

}  // namespace moraine::cpu::MORAINE_ISA
