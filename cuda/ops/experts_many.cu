// Experts in VRAM for many rows, as in prefill. A "pair" is a token with one of its routes.
//
// The pairs whose experts are here are sorted by expert, on the device. They then go through a grouped GEMM a *window*
// at a time, as many as the scratch holds. So however many tokens there are, a weight is decoded once for each
// kGroupRows of its pairs. Only the device knows how many pairs are here, so some windows are empty.
#include "cuda/device/grouped.cuh"
#include "cuda/footprint.h"

namespace moraine::cuda {
namespace {

// The pairs, by expert and then by token. The order is the same in every run, and so are the sums that it decides.
struct Sorting {
  int* counts;  // [experts in the table's range]
  int* total;
  int* pairs;   // [total]
  int* tokens;  // [total]: of each of those
  int* places;  // of each pair that is here, in `pairs`
};

// A block takes an expert, and a thread a run of the pairs. It is launched to count, and then to place.
struct SortPairs {
  static constexpr int kThreads = 1024;

  Sorting sorting;
  Routes routes;
  ExpertTable table;
  int pairs;
  bool places;

  __device__ void run() const {
    const auto index = static_cast<int>(blockIdx.x);
    const int expert = table.first + index;
    const int run = table.holds(expert) ? ceil_div(pairs, block_threads()) : 0;
    const int end = min((thread_id() + 1) * run, pairs);
    int count = 0;
    for (int pair = thread_id() * run; pair < end; ++pair) count += static_cast<int>(routes.experts[pair] == expert);
    const Prefix own = block_prefix(count);
    if (!places) {
      if (thread_id() == 0) sorting.counts[index] = own.total;
      return;
    }

    int lower = 0;
    for (int other = thread_id(); other < index; other += block_threads()) lower += sorting.counts[other];
    lower = block_reduce(lower, Sum{});
    if (thread_id() == 0 && blockIdx.x + 1 == gridDim.x) *sorting.total = lower + own.total;
    for (int pair = thread_id() * run, place = lower + own.before; pair < end; ++pair) {
      if (routes.experts[pair] != expert) continue;
      sorting.pairs[place] = pair;
      sorting.tokens[place] = pair / routes.per_token;
      sorting.places[pair] = place++;
    }
  }
};

// Places [first, first + size) of the sorted pairs. Row i of each intermediate result belongs to place first + i.
struct Window {
  Sorting sorting;
  int first;
  int size;

  // The pair of the calling block's row, or -1.
  __device__ __forceinline__ int own_pair() const {
    const int place = first + static_cast<int>(blockIdx.x);
    return place < *sorting.total ? sorting.pairs[place] : -1;
  }
};

// Cuts a window into groups. One block, with a thread for each expert.
struct GroupPairs {
  static constexpr int kThreads = Routes::kMaxExperts;

  RowGroup* groups;
  int capacity;
  Window window;
  int first_expert;
  int experts;

  __device__ void run() const {
    const int count = thread_id() < experts ? window.sorting.counts[thread_id()] : 0;
    const int start = block_prefix(count).before - window.first;
    const int begin = max(start, 0);
    const int end = max(min(start + count, window.size), begin);
    const Prefix own = block_prefix(ceil_div(end - begin, +kGroupRows));
    for (int first = begin, group = own.before; first < end; first += kGroupRows) {
      groups[group++] = {first_expert + thread_id(), first, min(+kGroupRows, end - first)};
    }
    for (int unused = own.total + thread_id(); unused < capacity; unused += block_threads()) groups[unused] = {0, 0, 0};
  }
};

// A block rounds the input of a token or, if the window has a size, of one of its pairs.
template <class Rounded>
struct RoundInputs {
  static constexpr int kThreads = 256;

  Rounded out;
  Rows x;
  Window window;
  int per_token;

  __device__ void run() const {
    const int pair = window.size > 0 ? window.own_pair() : static_cast<int>(blockIdx.x) * per_token;
    if (pair < 0) return;
    const float* row = x.row(pair / per_token);
    out.fill(blockIdx.x, [&](int col) { return row[col]; });
  }
};

// Applies the scales, the biases and the activation, and rounds the result. A block takes a pair.
template <class Rounded>
struct ActivatePairs {
  static constexpr int kThreads = 256;

  Rounded hidden;
  Rows gate;
  Rows up;
  Window window;
  Routes routes;
  ExpertTable table;

  __device__ void run() const {
    const int pair = window.own_pair();
    if (pair < 0) return;
    const float* biases = table.biases_of(routes.experts[pair]);
    const auto bias = [&](int i) { return biases == nullptr ? 0 : biases[i]; };
    const float2 scale{table.scale_of(routes.experts[pair], 0), table.scale_of(routes.experts[pair], 1)};
    hidden.fill(blockIdx.x, [&](int col) {
      const float second = table.activation.has_up() ? scale.y * up.row(blockIdx.x)[col] + bias(table.hidden + col) : 1;
      return table.activation(scale.x * gate.row(blockIdx.x)[col] + bias(col), second);
    });
  }
};

// Adds a window's weighted results to `out`. A block takes a pair, and that of a token's first route in the window
// adds all of the token's, in the order of its routes.
struct AddResults {
  static constexpr int kThreads = 256;

  struct Result {
    const float* products;  // null if the route is not in the window
    const float* biases;    // optional
    float weight;
    float scale;
  };

  Rows out;
  Rows results;
  Window window;
  Routes routes;
  ExpertTable table;

  __device__ void run() const {
    const int own = window.own_pair();
    if (own < 0) return;
    const int token = own / routes.per_token;
    auto& held = block_shared<Result[Routes::kMaxPerToken]>();
    const int pair = token * routes.per_token + thread_id();
    if (thread_id() < routes.per_token) held[thread_id()] = result_of(pair);
    if (__syncthreads_count(pair < own && held[thread_id()].products != nullptr) > 0) return;

    for (int col = 4 * thread_id(); col < out.width; col += 4 * block_threads()) {
      float4 sum{0, 0, 0, 0};
      for (int i = 0; i < routes.per_token; ++i) {
        const Result result = held[i];
        if (result.products == nullptr) continue;
        const float4 product = four(result.products, col);
        const auto term = [&](float value, int j) {
          return result.weight *
                 (result.scale * value + (result.biases == nullptr ? 0 : result.biases[2 * table.hidden + col + j]));
        };
        sum = {sum.x + term(product.x, 0), sum.y + term(product.y, 1), sum.z + term(product.z, 2),
               sum.w + term(product.w, 3)};
      }
      float4& total = four(out.row(token), col);
      total = {total.x + sum.x, total.y + sum.y, total.z + sum.z, total.w + sum.w};
    }
  }

  __device__ __forceinline__ Result result_of(int pair) const {
    const int expert = routes.experts[pair];
    const int row = table.holds(expert) ? window.sorting.places[pair] - window.first : -1;
    if (row < 0 || row >= window.size) return {};
    return {results.row(row), table.biases_of(expert), routes.weights[pair], table.scale_of(expert, 2)};
  }
};

// The floats of scratch for a pair's products. The down products overwrite the gate and up products.
size_t product_floats(int width, int hidden) { return std::max(width, 2 * hidden); }

// The op takes kFixedBytes of scratch, kSortedBytes for each pair, and pair_bytes() for each pair of a window. ByteRows
// are smaller than HalfRows.
constexpr size_t kFixedBytes = Routes::kMaxExperts * (sizeof(RowGroup) + sizeof(int)) + 12 * Scratch::kAlignment;
constexpr size_t kSortedBytes = 3 * sizeof(int);

size_t pair_bytes(int width, int hidden) {
  return HalfRows::row_bytes(width) + HalfRows::row_bytes(hidden) + sizeof(float) * product_floats(width, hidden) + 1;
}

Sorting sort_pairs(const Queue& queue, Scratch& scratch, const ops::RunExperts& op) {
  const int pairs = op.x.count * op.routes.per_token;
  const int experts = op.table.count - op.table.first;
  const Sorting sorting{scratch.take<int>(experts), scratch.take<int>(1), scratch.take<int>(pairs),
                        scratch.take<int>(pairs), scratch.take<int>(pairs)};
  for (const bool places : {false, true}) {
    launch(queue, SortPairs{sorting, op.routes, op.table, pairs, places}, experts,
           threads_for(pairs / 16, SortPairs::kThreads));
  }
  return sorting;
}

template <class Rounded>
void run_windows(const Queue& queue, const ops::RunExperts& op) {
  const ExpertTable& table = op.table;
  const int pairs = op.x.count * op.routes.per_token;
  const int experts = table.count - table.first;
  const size_t room = queue.scratch.left(kFixedBytes + kSortedBytes * pairs) / pair_bytes(table.width, table.hidden);
  const int size = even_part(pairs, static_cast<int>(std::clamp<size_t>(room, 1, pairs)));
  const int capacity = size / kGroupRows + std::min(size, experts);

  Scratch scratch = queue.scratch;
  const Sorting sorting = sort_pairs(queue, scratch, op);
  auto* groups = scratch.take<RowGroup>(capacity);
  const Rows gate{scratch.take<float>(size * product_floats(table.width, table.hidden)), size, table.hidden};
  const Rows up{gate.row(size), size, table.hidden};
  const Rows results{gate.data, size, table.width};
  const Rounded hidden = Rounded::take(scratch, size, table.hidden);
  // Where there is room, each token is rounded once, and not for each of its pairs.
  const bool is_by_token = op.x.count <= size;
  const Rounded input = Rounded::take(scratch, std::min(op.x.count, size), table.width);
  const auto threads = [](int width) { return threads_for(width / 4, 256); };
  if (is_by_token) launch(queue, RoundInputs<Rounded>{input, op.x, {}, 1}, op.x.count, threads(table.width));

  const auto product = [](Rows out, DType type, int cols, GroupedProducts::Part part) {
    return GroupedProducts::Product{{out.data, {nullptr, type, out.width, cols}}, part};
  };
  GroupedProducts inward{.products = {product(gate, table.gate_type, table.width, &ExpertAddress::gate),
                                      product(up, table.up_type, table.width, &ExpertAddress::up)},
                         .product_count = table.activation.has_up() ? 2 : 1,
                         .experts = table.addresses,
                         .groups = groups,
                         .group_count = capacity};
  GroupedProducts outward = inward;
  outward.products[0] = product(results, table.down_type, table.hidden, &ExpertAddress::down);
  outward.product_count = 1;

  for (Window window{sorting, 0, size}; window.first < pairs; window.first += size) {
    launch(queue, GroupPairs{groups, capacity, window, table.first, experts}, 1, round_up(experts, kWarp));
    if (is_by_token) {
      inward.sources = sorting.tokens + window.first;
    } else {
      launch(queue, RoundInputs<Rounded>{input, op.x, window, op.routes.per_token}, size, threads(table.width));
    }
    multiply_groups(queue, inward, input);
    launch(queue, ActivatePairs<Rounded>{hidden, gate, up, window, op.routes, table}, size, threads(table.hidden));
    multiply_groups(queue, outward, hidden);
    launch(queue, AddResults{op.out, results, window, op.routes, table}, size, threads(table.width));
  }
}

}  // namespace

void run_experts_many(const Queue& queue, const ops::RunExperts& op) {
  const ExpertTable& table = op.table;
  if (table.count <= table.first) return;
  const bool all_are_quantised = is_quantised(table.gate_type) && is_quantised(table.down_type) &&
                                 (!table.activation.has_up() || is_quantised(table.up_type));
  queue.has_int8_products&& all_are_quantised ? run_windows<ByteRows>(queue, op) : run_windows<HalfRows>(queue, op);
}

// This covers run_experts_few() too, which takes less for each pair.
size_t experts_scratch(const OpLimits& limits) {
  if (limits.experts == 0) return 0;
  const size_t pair = pair_bytes(limits.width, limits.expert_hidden);
  const size_t fewest = size_t{kFewRows} * limits.experts_per_token;
  const size_t all = std::max(fewest, static_cast<size_t>(limits.most_rows()) * limits.experts_per_token);
  return kFixedBytes + kSortedBytes * all + std::clamp(expert_window_bytes(limits) / pair, fewest, all) * pair;
}

}  // namespace moraine::cuda
