#include "cpu/ops/attender.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/ops/log_sum.h"

namespace moraine::cpu {
namespace {

constexpr int kItemsPerMember = 4;
constexpr int kMaxQueries = AttentionTile::kMaxQueries;

// See AttentionTile. Runs end where blocks do, and splits at multiples of 256.
bool has_whole_chunks(const Attention& attention) {
  return attention.is_always_dense && attention.layout.latent() &&
         attention.layout.block_tokens % AttentionTile::kChunkKeys == 0;
}

// Splits are short at first, so that a short context can occupy a team, and later long, so that merging costs little.
struct Band {
  int first_key;
  int first_split;
  int keys_in_split;
};
constexpr std::array<Band, 3> kBands = {{{8192, 20, 1024}, {2048, 8, 512}, {0, 0, 256}}};

int split_of(int key) {
  const Band& band = *std::ranges::find_if(kBands, [&](const Band& each) { return each.first_key <= key; });
  return band.first_split + (key - band.first_key) / band.keys_in_split;
}

int first_key_of(int split) {
  const Band& band = *std::ranges::find_if(kBands, [&](const Band& each) { return each.first_split <= split; });
  return band.first_key + (split - band.first_split) * band.keys_in_split;
}

size_t sums_bytes(size_t queries, const OpLimits& limits) {
  return queries * (sizeof(Softmax) + sizeof(float) * limits.head_size);
}

size_t most_queries(const OpLimits& limits) { return round_up<size_t>(size_t{1} * limits.rows * limits.heads, 8); }

// Merges a split's sums into the attention over other keys, `out`, by log-sum-exp.
void combine(float* out, float& log_sum, const float* values, Softmax softmax, int size) {
  if (softmax.sum == 0) return;
  const float part_log_sum = (softmax.top + std::log2(softmax.sum)) / Softmax::kBitsPerNat;
  const LogSumMerge merge(log_sum, part_log_sum);
  const float factor = merge.second_share / softmax.sum;
  for (int i = 0; i < size; ++i) out[i] = merge.first_share * out[i] + factor * values[i];
  log_sum = merge.log_sum;
}

struct Span {
  int begin;
  int end;
};

// The keys of `run` that the rows from `first_row` to `last_row` see. For sparse attention it is instead the places of
// those keys in the one row's list for that KV head.
Span seen(const Batch& batch, const Attention& attention, const KvRun& run, int kv_head, int first_row, int last_row) {
  if (batch.positions[last_row] < 0) return {};
  if (attention.selected == nullptr) {
    const int first = attention.first_key(batch.positions[first_row]) / 16 * 16;
    const int end = std::max(first, attention.layout.keys_at(batch.positions[last_row]));
    return {std::clamp(run.begin, first, end), std::clamp(run.end, first, end)};
  }
  const int32_t* list = attention.list(last_row, kv_head);
  const auto below = [&](int key) {
    const auto is_below = [&](int32_t listed) { return listed >= 0 && listed < key; };
    return static_cast<int>(std::partition_point(list, list + attention.selected_count, is_below) - list);
  };
  return {below(run.begin), below(run.end)};
}

}  // namespace

// The two phases of one op. compute() runs the kernel over one split of a tile, and deliver() merges its sums into the
// output, which starts from nothing, from the heads' sinks, or with `merge` from the result that is there. A tile's
// splits must be delivered in order.
class Attender::Job {
 public:
  Job(const Kernels& kernels, const Batch& batch, const Attention& attention, const KvRun& run, bool merge,
      Sums unfinished)
      : kernels_(kernels), batch_(batch), attention_(attention), run_(run), merge_(merge), unfinished_(unfinished) {}

  void compute(Item item, Sums sums) const {
    const Tile& tile = *item.tile;
    const KvLayout& layout = attention_.layout;
    AttentionTile work{.count = tile.count, .scale = attention_.scale, .layout = layout, .kv_head = tile.kv_head};
    work.extent = attention_.extent();
    work.has_whole_chunks = has_whole_chunks(attention_);
    for (int i = 0; i < tile.count; ++i) {
      const int position = batch_.positions[(tile.first + i) / group_];
      const size_t query = query_of(tile, i);
      work.queries[i] = attention_.q.data + query * layout.head_size;
      work.positions[i] = layout.keys_at(position) - 1;
      work.first_keys[i] = attention_.first_key(position);
      work.biases[i] = attention_.distance_bias.data + query * work.extent;
      if (run_.resumes && item.split == tile.first_split) {
        copy(sums, i, unfinished_, query);
      } else {
        sums.softmax[i] = {};
        std::fill_n(sums.values + i * size_, size_, 0.0F);
      }
    }
    work.begin = std::max(tile.begin, first_key_of(item.split));
    work.end = std::min(tile.end, first_key_of(item.split + 1));
    if (work.begin >= work.end) return;
    if (attention_.selected != nullptr) work.listed = attention_.list(tile.first / group_, tile.kv_head);
    work.blocks = run_.table.blocks + static_cast<size_t>(batch_.slots[tile.first / group_]) * run_.table.stride;
    work.out = sums.values;
    work.softmax = sums.softmax;
    kernels_.attend(work);
  }

  void deliver(Item item, Sums sums) const {
    const Tile& tile = *item.tile;
    for (int i = 0; i < tile.count; ++i) {
      const size_t query = query_of(tile, i);
      float* out = attention_.out.data + query * size_;
      float& log_sum = attention_.log_sum[query];
      if (!merge_ && item.split == tile.first_split) {
        std::fill_n(out, size_, 0.0F);
        log_sum = attention_.sinks == nullptr ? -INFINITY : attention_.sinks[query % heads_];
      }
      if (run_.goes_on && item.split == tile.last_split) {
        copy(unfinished_, query, sums, i);
      } else {
        combine(out, log_sum, sums.values + i * size_, sums.softmax[i], size_);
      }
    }
  }

 private:
  size_t query_of(const Tile& tile, int i) const {
    return static_cast<size_t>((tile.first + i) / group_) * heads_ + tile.kv_head * group_ + (tile.first + i) % group_;
  }

  void copy(Sums to, size_t to_query, Sums from, size_t from_query) const {
    to.softmax[to_query] = from.softmax[from_query];
    std::copy_n(from.values + from_query * size_, size_, to.values + to_query * size_);
  }

  const Kernels& kernels_;
  const Batch& batch_;
  const Attention& attention_;
  const KvRun& run_;
  const bool merge_;
  const Sums unfinished_;
  const int size_ = attention_.layout.value_size();
  const int heads_ = attention_.heads();
  const int group_ = heads_ / attention_.layout.kv_heads;
};

size_t Attender::workspace_bytes(const OpLimits& limits, int members) {
  return sums_bytes(kMaxQueries, limits) * kItemsPerMember * members + sums_bytes(most_queries(limits), limits);
}

Attender::Attender(Team& team, const Kernels& kernels, const OpLimits& limits)
    : team_(team),
      kernels_(kernels),
      partial_bytes_(sums_bytes(kMaxQueries, limits)),
      partials_(allocate_pages(partial_bytes_ * kItemsPerMember * team.size())),
      most_queries_(most_queries(limits)),
      unfinished_(allocate_pages(sums_bytes(most_queries_, limits))) {}

Attender::Sums Attender::partial(int index) const {
  auto* softmax = reinterpret_cast<Softmax*>(partials_.get() + index * partial_bytes_);
  return {softmax, reinterpret_cast<float*>(softmax + kMaxQueries)};
}

// Cuts the batch's queries into tiles. Later rows come first, since they see the most keys. In sparse attention no tile
// spans two rows, because each row has its own list of keys.
void Attender::list_tiles(const Batch& batch, const Attention& attention, const KvRun& run) {
  const int group = attention.heads() / attention.layout.kv_heads;
  // Only the kernel that converts keys for a whole tile gains from a large one.
  const int most = has_whole_chunks(attention) ? kMaxQueries : kMaxQueries / 2;
  tiles_.clear();
  for (int end = batch.rows, begin = 0; end > 0; end = begin) {
    begin = end - 1;
    const auto is_joined = [&](int row) {
      const bool is_level = batch.positions[row] >= 0 && batch.positions[row] == batch.positions[row + 1];
      return batch.continues(row, 1) || (is_level && batch.slots[row] == batch.slots[row + 1]);
    };
    while (attention.selected == nullptr && begin > 0 && is_joined(begin - 1)) --begin;
    for (int kv_head = 0; kv_head < attention.layout.kv_heads; ++kv_head) {
      for (int last = end * group; last > begin * group; last -= most) {
        const int count = std::min(most, last - begin * group);
        const Span keys = seen(batch, attention, run, kv_head, (last - count) / group, (last - 1) / group);
        // The split that the next run begins in is the last of this one, even if it has no key here.
        const int last_key = run.goes_on ? keys.end : std::max(keys.begin, keys.end - 1);
        tiles_.push_back(
            {kv_head, last - count, count, keys.begin, keys.end, split_of(keys.begin), split_of(last_key)});
      }
    }
  }
}

void Attender::run(const Batch& batch, const Attention& attention, const KvRun& run, bool merge) {
  list_tiles(batch, attention, run);
  auto* softmax = reinterpret_cast<Softmax*>(unfinished_.get());
  const Job job(kernels_, batch, attention, run, merge, {softmax, reinterpret_cast<float*>(softmax + most_queries_)});
  const bool has_splits =
      std::ranges::any_of(tiles_, [](const Tile& tile) { return tile.last_split > tile.first_split; });
  if (has_splits && std::ssize(tiles_) < kItemsPerMember * team_.size()) return run_splits_apart(job);
  team_.run(static_cast<int>(tiles_.size()), [&](int index, int member) {
    for (Item item{&tiles_[index], tiles_[index].first_split}; item.split <= item.tile->last_split; ++item.split) {
      job.compute(item, partial(member));
      job.deliver(item, partial(member));
    }
  });
}

// With too few tiles to occupy the team, as in decode, a split is an item of work. They run in waves of as many as
// there are partial buffers, and the member that gets a tile's first split of a wave then delivers all of that tile's.
void Attender::run_splits_apart(const Job& job) {
  items_.clear();
  for (const Tile& tile : tiles_) {
    for (int split = tile.first_split; split <= tile.last_split; ++split) items_.push_back({&tile, split});
  }
  for (std::span<const Item> rest = items_; !rest.empty();) {
    const int count = std::min(static_cast<int>(rest.size()), kItemsPerMember * team_.size());
    team_.run(count, [&](int index, int) { job.compute(rest[index], partial(index)); });
    team_.run(count, [&](int first, int) {
      if (first > 0 && rest[first - 1].tile == rest[first].tile) return;
      for (int i = first; i < count && rest[i].tile == rest[first].tile; ++i) job.deliver(rest[i], partial(i));
    });
    rest = rest.subspan(count);
  }
}

}  // namespace moraine::cpu
