// Routes tokens, decides who computes each routed expert, and fetches the chosen misses over PCIe. See
// core/ops/expert_dispatch.h.
#include "cuda/device/dispatch.cuh"
#include "cuda/device/route.cuh"

namespace moraine::cuda {
namespace {

// Copies experts by reading pinned host memory from a kernel, since only the device knows which are wanted. The grid
// keeps half a megabyte of reads in flight, several times what PCIe carries in one round trip.
struct Fetch {
  static constexpr int kThreads = 256;
  static constexpr int kGrid = 32;
  static constexpr int kBatch = 4;

  ExpertDispatch dispatch;
  const ExpertAddress* sources;

  __device__ void run() const {
    const int fetches = dispatch.report->fetches;
    if (fetches == 0) return;
    for (int rank = 0; rank < fetches; ++rank) {
      const ExpertSlots& slots = dispatch.staging_of(rank);
      const ExpertAddress source = sources[dispatch.fetches[rank]];
      copy(slots.matrix(rank % dispatch.piece, 0), source.gate, slots.bytes[0]);
      copy(slots.matrix(rank % dispatch.piece, 1), source.up, slots.bytes[1]);
      copy(slots.matrix(rank % dispatch.piece, 2), source.down, slots.bytes[2]);
    }
    __syncthreads();
    if (thread_id() == 0) atomicMax(&dispatch.report->fetched_at, static_cast<unsigned long long>(nanoseconds()));
  }

  __device__ __forceinline__ static void copy(std::byte* to, const std::byte* from, size_t bytes) {
    constexpr int64_t kStride = int64_t{kGrid} * kThreads;
    const auto count = static_cast<int64_t>(ceil_div(bytes, sizeof(uint4)));  // Both sides are padded.
    for (int64_t first = grid_thread_id(); first < count; first += kBatch * kStride) {
      uint4 values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kStride < count) values[i] = reinterpret_cast<const uint4*>(from)[first + i * kStride];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kStride < count) reinterpret_cast<uint4*>(to)[first + i * kStride] = values[i];
      }
    }
  }
};

}  // namespace

void enqueue(const Queue& queue, const ops::Route& op) {
  launch(queue, Route{op.batch.positions, op.routes, op.logits, op.router}, op.batch.rows,
         round_up(op.logits.width, kWarp));
}

void enqueue(const Queue& queue, const ops::DispatchExperts& op) {
  const int threads = std::clamp(op.rows * op.routes.per_token / 4, op.dispatch.count, +Dispatch::kThreads);
  launch(queue, Dispatch{op.dispatch, op.routes, op.rows}, 1, round_up(threads, kWarp));
}

void enqueue(const Queue& queue, const ops::FetchExperts& op) {
  launch(queue, Fetch{op.dispatch, op.sources}, Fetch::kGrid);
}

}  // namespace moraine::cuda
