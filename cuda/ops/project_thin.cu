// The mat-vec of a router or of a hyper-connection, in one launch with the norm before it and the ops after it.
//
// Such a matrix has too few slabs to occupy a GPU, so a block takes a single row. Its threads take the same spans as
// project_few()'s, and are added in the same order, so the products have the same bits.
#include "cuda/device/dispatch.cuh"
#include "cuda/device/hyper.cuh"
#include "cuda/device/mailbox.cuh"
#include "cuda/device/matvec.cuh"
#include "cuda/device/route.cuh"

namespace moraine::cuda {
namespace {

struct ReadRows {
  static constexpr int kThreads = ReadHyperResidual::kThreads;

  ReadHyperResidual read;

  int threads() const { return read.threads(); }

  __device__ __forceinline__ void run() const {
    for (int row = 0; row < read.out.count; ++row) read.run_row(row);
  }
};

struct RouteRows {
  static constexpr int kThreads = Route::kThreads;

  Route route;
  Dispatch dispatch;  // none if it has no rows
  Post post;

  int threads() const { return round_up(std::max(route.logits.width, dispatch.dispatch.count), kWarp); }

  __device__ __forceinline__ void run() const {
    for (int row = 0; row < route.logits.count; ++row) {
      route.run_row(row);
      __syncthreads();
    }
    if (dispatch.rows == 0) return;
    dispatch.run();
    if (post.mail.slot == nullptr) return;
    __syncthreads();
    post.write(Workers::of_block());
    __syncthreads();
    post.publish();
  }
};

// Grid: rows of the matrix, tokens. The last block to finish runs `then`.
template <class Then>
struct ProjectThin {
  static constexpr int kThreads = Then::kThreads;

  struct Shared {
    float totals[kThreads / kWarp];
  };

  Rows x;
  Norm norm;
  Projection projection;
  int readers;  // threads that take spans
  Handoff* handoff;
  Then then;

  __device__ void run() const {
    const auto row = static_cast<int>(blockIdx.x);
    const auto token = static_cast<int>(blockIdx.y);
    const float scale = norm.exists() ? norm.block_scale(token) : 1;
    float sum = thread_id() < readers ? own_sum(row, token, scale) : 0;
    if (norm.exists())
      norm.write(token, scale, static_cast<int>(grid_thread_id()), static_cast<int>(gridDim.x) * block_threads());

    sum = warp_reduce<kSlabRows>(sum, Sum{});
    sum += __shfl_xor_sync(kAllLanes, sum, 8);
    sum += __shfl_xor_sync(kAllLanes, sum, 16);
    auto& totals = block_shared<Shared>().totals;
    if (lane_id() == 0) totals[warp_id()] = sum;
    __syncthreads();
    if (thread_id() == 0) {
      float product = 0;
      for (int warp = 0; warp < readers / kWarp; ++warp) product += totals[warp];
      store_product(projection, token, row, product);
    }
    if (is_last_block(handoff)) then.run();
  }

  __device__ __forceinline__ float own_sum(int row, int token, float scale) const {
    float sum = 0;
    visit_floats(projection.weights.type, [&]<class Format>(Format) {
      const std::byte* weights = projection.weights.data + int64_t{row} * row_bytes<Format>(x.width);
#pragma unroll 2
      for (int col = 8 * thread_id(); col < x.width; col += 8 * readers) {
        float in[8];
        float weight[8];
        read_eight<Format>(weight, weights, col);
        read_eight<quant::F32>(in, x.row(token), col);
        if (norm.exists()) {
          Norm::apply(in, norm.op.weight, col, scale);
          Norm::apply(in + 4, norm.op.weight, col + 4, scale);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) sum = fmaf(weight[i], in[i], sum);
      }
    });
    return sum;
  }
};

template <class Then>
void launch_thin(const Queue& queue, const ops::RmsNorm* norm, const ops::Project& op, const Then& then) {
  const Projection& projection = op.projections().front();
  const int readers = threads_for(span_count(projection.weights.type, op.x.width), kSlabThreads);
  ProjectThin<Then> kernel{norm != nullptr ? norm->x : op.x, {}, projection, readers, queue.handoff, then};
  if (norm != nullptr) kernel.norm = {*norm};
  launch(queue, kernel, dim3(projection.weights.rows, op.x.count), std::max(readers, then.threads()));
}

}  // namespace

void project_thin(const Queue& queue, const ops::RmsNorm* norm, const ops::Project& op, const HyperRead& then) {
  launch_thin(queue, norm, op, ReadRows{ReadHyperResidual(then)});
}

void project_thin(const Queue& queue, const ops::RmsNorm* norm, const ops::Project& op, const Routing& then) {
  const ops::Route& route = *then.route;
  RouteRows rows{{route.batch.positions, route.routes, route.logits, route.router}, {}, {}};
  if (const auto* dispatch = then.dispatch) rows.dispatch = {dispatch->dispatch, dispatch->routes, dispatch->rows};
  if (const auto* post = then.post) rows.post = {{queue, *post}, post->x, post->routes, post->table.addresses};
  launch_thin(queue, norm, op, rows);
}

}  // namespace moraine::cuda
