// Experts in VRAM for a few rows, as in decode: mat-vecs that find their weights through the routes. A "pair" is a
// token with one of its routes. Blocks that take the same slab are neighbours in a grid, so an expert that several
// tokens use is read from VRAM once, and then from the L2 cache.
#include "core/ops/batch_parts.h"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/matvec.cuh"

namespace moraine::cuda {
namespace {

using Sums = SlabSums<1>;

// Grid: routes, slabs of the hidden rows. One half of a block takes the gate's slab and the other the up's. Without an
// up matrix, the whole block takes the gate's.
struct GateAndUp {
  static constexpr int kThreads = kSlabThreads;
  static constexpr int kBlocks = 2;

  Rows hidden;  // a row a route
  Rows x;
  Routes routes;
  ExpertTable table;

  __device__ void run() const {
    const int pair = static_cast<int>(blockIdx.x);
    const ExpertAddress* expert = resident(routes, table, pair);
    if (expert == nullptr) return;
    const int first = static_cast<int>(blockIdx.y) * kSlabRows;
    const bool has_up = table.activation.has_up();
    const int half = block_threads() / (has_up ? 2 : 1);
    const bool is_up = thread_id() >= half;
    const Matrix weights{is_up ? expert->up : expert->gate, is_up ? table.up_type : table.gate_type, table.hidden,
                         table.width};

    Sums sums;
    sums.add_spans(weights, first, {x.row(pair / routes.per_token), 1, x.width}, thread_id() - (is_up ? half : 0),
                   half);
    const auto& totals = sums.share();
    if (thread_id() >= min(kSlabRows, table.hidden - first)) return;
    const int warps = half / kWarp;
    const float* biases =
        table.biases == nullptr ? nullptr : table.biases_of(routes.experts[pair]) + first + thread_id();
    const float2 bias = biases == nullptr ? float2{0, 0} : float2{biases[0], biases[table.hidden]};
    const auto product = [&](int part) {
      return table.scale_of(routes.experts[pair], part) *
             Sums::total(totals, thread_id(), part * warps, (part + 1) * warps);
    };
    hidden.row(pair)[first + thread_id()] = table.activation(product(0) + bias.x, has_up ? product(1) + bias.y : 1);
  }
};

// Grid: tokens, slabs of the output. A block sums over all of its token's experts, so the order of the sum is fixed.
struct Down {
  static constexpr int kThreads = kSlabThreads;
  static constexpr int kBlocks = 2;

  struct Route {
    const std::byte* down;
    const float* biases;  // optional
    float weight;
    float scaled_weight;  // of the product, apart from its bias
  };

  Rows out;
  Rows hidden;
  Routes routes;
  ExpertTable table;
  Epilogue epilogue;

  __device__ void run() const {
    add_slab();
    epilogue.run();
  }

  __device__ __forceinline__ void add_slab() const {
    const int first_pair = static_cast<int>(blockIdx.x) * routes.per_token;
    auto& held = block_shared<Route[Routes::kMaxPerToken]>();
    const ExpertAddress* expert = nullptr;
    if (thread_id() < routes.per_token) {
      const float weight = routes.weights[first_pair + thread_id()];
      expert = resident(routes, table, first_pair + thread_id());
      const int index = routes.experts[first_pair + thread_id()];
      held[thread_id()] = expert == nullptr
                              ? Route{}
                              : Route{expert->down, table.biases_of(index), weight, weight * table.scale_of(index, 2)};
    }
    if (__syncthreads_count(expert != nullptr) == 0) return;

    const int first = static_cast<int>(blockIdx.y) * kSlabRows;
    Sums sums;
    const int spans = span_count(table.down_type, table.hidden);
    const int stride = row_bytes(table.down_type, table.hidden);
#pragma unroll 1
    for (int item = thread_id(); item < routes.per_token * spans; item += block_threads()) {
      const Route route = held[item / spans];
      if (route.down == nullptr) continue;
      sums.add_span({route.down, table.down_type, table.width, table.hidden}, stride, first,
                    {hidden.row(first_pair + item / spans), 1, table.hidden}, item % spans, route.scaled_weight);
    }
    const auto& totals = sums.share();
    if (thread_id() >= min(kSlabRows, table.width - first)) return;
    float sum = Sums::total(totals, thread_id(), 0, block_threads() / kWarp);
    for (int i = 0; table.biases != nullptr && i < routes.per_token; ++i) {
      if (held[i].down != nullptr) sum += held[i].weight * held[i].biases[2 * table.hidden + first + thread_id()];
    }
    out.row(blockIdx.x)[first + thread_id()] += sum;
  }
};

void run_pass(const Queue& queue, Rows out, Rows x, Routes routes, const ExpertTable& table, const Sequel& sequel) {
  const int pairs = x.count * routes.per_token;
  Scratch scratch = queue.scratch;
  const Rows hidden{scratch.take<float>(static_cast<size_t>(pairs) * table.hidden), pairs, table.hidden};
  launch(queue, GateAndUp{hidden, x, routes, table}, dim3(pairs, ceil_div(table.hidden, kSlabRows)),
         (table.activation.has_up() ? 2 : 1) * threads_for(span_count(table.gate_type, table.width), kSlabThreads / 2));
  launch(queue, Down{out, hidden, routes, table, {queue, sequel}}, dim3(x.count, ceil_div(table.width, kSlabRows)),
         threads_for(routes.per_token * span_count(table.down_type, table.hidden), kSlabThreads));
}

}  // namespace

// The scratch is certain to hold kFewRows rows.
void run_experts_few(const Queue& queue, const ops::RunExperts& op, const Sequel& sequel) {
  for (int first = 0; first < op.x.count; first += kFewRows) {
    const int rows = std::min(kFewRows, op.x.count - first);
    run_pass(queue, part_of(op.out, first, rows), part_of(op.x, first, rows), op.routes.from_row(first), op.table,
             first + rows == op.x.count ? sequel : Sequel{});
  }
}

}  // namespace moraine::cuda
