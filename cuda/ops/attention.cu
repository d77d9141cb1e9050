// Paged flash attention on the tensor cores, for prefill and decode alike.
//
// A decoded token's heads share one pass over the cache. When that makes too few blocks to fill the GPU, the keys are
// split among several (split-K, as in flash decoding) and a second kernel joins their results. In decode the grid never
// depends on a sequence's length, which in a replayed step only the device knows. Nor does the number of splits
// depend on the number of rows, so a decoded row's bits do not either.
#include "cuda/device/attention.cuh"
#include "cuda/ops/equal_length_groups.h"

namespace moraine::cuda {
namespace {

constexpr int kMaxSplits = 64;
constexpr int kMostSequences = UINT16_MAX;   // a grid's depth
constexpr int kBlocksPerMultiprocessor = 2;  // The wide kernel's blocks are twice as large, and one fits.

// Merges the splits' results by log-sum-exp. A block takes a query and a thread one of its values. A block has at least
// kMaxSplits threads.
struct JoinSplits {
  static constexpr int kThreads = KvLayout::kMaxLatentValues;

  Results out;
  Results parts;
  Earlier earlier;
  int heads;
  int size;
  int splits;

  __device__ void run() const {
    auto& log_sums = block_shared<float[kMaxSplits]>();
    const int64_t first = int64_t{blockIdx.x} * splits;
    const float held = earlier.log_sum(out, blockIdx.x, heads);
    const float own = thread_id() < splits ? parts.log_sums[first + thread_id()] : -INFINITY;
    if (thread_id() < splits) log_sums[thread_id()] = own;
    const int used = block_reduce(own == -INFINITY ? 0 : thread_id() + 1, Max{});
    if (thread_id() >= size) return;

    float top = -INFINITY;
    for (int split = 0; split < used; ++split) top = fmaxf(top, log_sums[split]);
    float total = 0;
    float value = 0;
#pragma unroll 8
    for (int split = 0; split < used; ++split) {
      const float weight = expf(log_sums[split] - top);
      const float part = parts.values[(first + split) * size + thread_id()];  // unwritten if the split saw no key
      total += weight;
      value += weight == 0 ? 0 : weight * part;
    }
    const Blend blend(earlier, held, used == 0 ? -INFINITY : top + logf(total));
    float& result = out.values[int64_t{blockIdx.x} * size + thread_id()];
    result = (used == 0 ? 0 : blend.merge.second_share * value / total) +
             (blend.held_share != 0 ? blend.held_share * result : 0);
    if (thread_id() == 0) out.log_sums[blockIdx.x] = blend.merge.log_sum;
  }
};

size_t part_bytes(int value_size) { return sizeof(float) * (value_size + 1); }
constexpr size_t kPaddingBytes = 2 * Scratch::kAlignment;

// The most keys that one block may have to visit.
int most_keys(const Attention& attention, const KvRun& run, const EqualLengthGroup& group) {
  const int seen = attention.layout.keys_at(group.last_position);
  if (attention.selected != nullptr) return std::min(seen, attention.selected_count);
  const int in_run = std::min(seen, run.end) - run.begin;
  return attention.window == 0 ? in_run : std::min(in_run, attention.window + std::min(group.tokens, kBlockQueries));
}

bool is_wide(const Attention& attention) {
  return attention.layout.latent() || attention.layout.head_size > kMaxNarrowHead || attention.selected != nullptr;
}

int query_runs(const Attention& attention, const EqualLengthGroup& group) {
  return ceil_div(group.tokens * (attention.heads() / attention.layout.kv_heads), kBlockQueries);
}

// How many rows' partial results the scratch holds, a row counting once for each split.
size_t room_for_parts(const Queue& queue, const Attention& attention) {
  return queue.scratch.left(kPaddingBytes) / (attention.heads() * part_bytes(attention.layout.value_size()));
}

// The number of splits is the least of three: how many fill the GPU (`wanted`), how many leave each split enough keys
// (`useful`), and how many partial results fit the scratch (`room`).
int count_splits(const Queue& queue, const Attention& attention, const KvRun& run, const EqualLengthGroup& group) {
  const int blocks = (is_wide(attention) ? 1 : kBlocksPerMultiprocessor) * queue.multiprocessors;
  const int wanted = blocks / (query_runs(attention, group) * attention.layout.kv_heads * group.count);
  const int useful = ceil_div(most_keys(attention, run, group), kStripeKeys);
  const size_t room = room_for_parts(queue, attention) / group.rows();
  return std::max(1, std::min({wanted, useful, static_cast<int>(std::min<size_t>(room, kMaxSplits))}));
}

// Launches attention for sequences of one length. With one split the kernel writes the output and merges earlier
// results itself. With more, JoinSplits does both.
void attend_group(const Queue& queue, const Batch& batch, Attention attention, const KvRun& run, bool merge,
                  const EqualLengthGroup& group, int splits) {
  const KvLayout& layout = attention.layout;
  const int size = layout.value_size();
  const int heads = attention.heads();
  const int runs = query_runs(attention, group);
  const size_t queries = static_cast<size_t>(group.rows()) * heads;

  Scratch scratch = queue.scratch;
  const Earlier earlier{merge, attention.sinks};
  const Results out{attention.out.row(group.first_row), attention.log_sum + int64_t{group.first_row} * heads};
  const Results parts =
      splits == 1 ? out : Results{scratch.take<float>(queries * splits * size), scratch.take<float>(queries * splits)};
  attention.q.data = attention.q.row(group.first_row);
  if (attention.selected != nullptr) attention.selected = attention.list(group.first_row, 0);
  attention.distance_bias.data = attention.distance_bias.row(group.first_row);
  const AttentionJob job{.out = parts,
                         .earlier = splits == 1 ? earlier : Earlier{},
                         .attention = attention,
                         .run = run,
                         .positions = batch.positions + group.first_row,
                         .slots = batch.slots + group.first_row,
                         .tokens = group.tokens,
                         .heads = heads,
                         .splits = splits};
  (is_wide(attention) ? attend_wide : attend_heads)(queue, job, dim3(runs, layout.kv_heads * splits, group.count));
  if (splits > 1) {
    launch(queue, JoinSplits{out, parts, earlier, heads, size, splits}, static_cast<unsigned>(queries),
           round_up(std::max(size, kMaxSplits), kWarp));
  }
}

// The most rows for one launch. A prefill chunk that is deep in its context would be seconds of work for one kernel. So
// under a display's watchdog, a launch gets only what takes the slowest card a few tenths of a second.
int most_prefill_rows(const Queue& queue, const Attention& attention, const KvRun& run, const EqualLengthGroup& group) {
  if (!queue.has_watchdog) return kMostSequences;
  constexpr int64_t kProductsPerMultiprocessor = int64_t{1} << 34;
  const int64_t for_each_key = 2 * int64_t{attention.q.width};  // at most: scores, and then values
  const int64_t for_each_row = for_each_key * std::max(most_keys(attention, run, group), 1);
  return static_cast<int>(
      std::clamp<int64_t>(kProductsPerMultiprocessor * queue.multiprocessors / for_each_row, 1, kMostSequences));
}

}  // namespace

void enqueue(const Queue& queue, const ops::Attend& op) {
  for (EqualLengthGroup group : equal_length_groups(op.batch)) {
    // In sparse attention each row has its own list of keys, so each counts as a sequence.
    if (op.attention.selected != nullptr) group = {group.first_row, group.rows(), 1, group.last_position};
    if (!op.batch.is_decode()) {
      for (const EqualLengthGroup& part : cut(group, most_prefill_rows(queue, op.attention, op.run, group))) {
        attend_group(queue, op.batch, op.attention, op.run, op.merge, part,
                     count_splits(queue, op.attention, op.run, part));
      }
      continue;
    }
    // Every row gets the splits that it would have alone, and the scratch decides how many share a launch.
    const int splits = count_splits(queue, op.attention, op.run, {0, 1, 1, group.last_position});
    const size_t fitting = splits == 1 ? kMostSequences : room_for_parts(queue, op.attention) / splits;
    for (const EqualLengthGroup& part : cut(group, static_cast<int>(std::min<size_t>(fitting, kMostSequences)))) {
      attend_group(queue, op.batch, op.attention, op.run, op.merge, part, splits);
    }
  }
}

size_t attend_scratch(const OpLimits& limits, int multiprocessors) {
  constexpr size_t kMostForDecode = size_t{32} << 20;
  const size_t splits = std::min(kMaxSplits, limits.context / kStripeKeys + 1);
  const size_t of_row = splits * limits.heads * part_bytes(limits.head_size);
  const size_t of_full_gpu = part_bytes(std::min(limits.head_size, kMaxNarrowHead)) * kBlockQueries *
                             kBlocksPerMultiprocessor * multiprocessors;
  return std::max(std::min(of_full_gpu, of_row * limits.rows), std::min(kMostForDecode, of_row * limits.sequences)) +
         kPaddingBytes;
}

}  // namespace moraine::cuda
