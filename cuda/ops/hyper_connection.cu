// Hyper-connections.
#include "cuda/device/hyper.cuh"

namespace moraine::cuda {
namespace {

// Grid: rows, columns.
struct WriteHyperResidual {
  static constexpr int kThreads = 128;

  HyperResidual streams;
  Rows x;

  __device__ void run() const {
    const int count = streams.count;
    const int col = 4 * (static_cast<int>(blockIdx.y) * block_threads() + thread_id());
    const bool mixes = streams.weights.data != nullptr;
    auto& weights = block_shared<float[(1 + kMostStreams) * kMostStreams]>();
    float4 before[kMostStreams];
    if (mixes && col < x.width) load_streams(before, streams, static_cast<int>(blockIdx.x), col);
    const float4 value = col < x.width ? four(x.row(blockIdx.x), col) : float4{0, 0, 0, 0};
    for (int i = thread_id(); mixes && i < (1 + count) * count; i += block_threads()) {
      weights[i] = streams.weights.row(blockIdx.x)[count + i];
    }
    __syncthreads();
    if (col >= x.width) return;

    for (int to = 0; to < count; ++to) {
      float4 sum = mixes ? add_scaled({0, 0, 0, 0}, weights[to], value) : value;
#pragma unroll
      for (int from = 0; from < kMostStreams; ++from) {
        if (mixes && from < count) sum = add_scaled(sum, weights[(1 + from) * count + to], before[from]);
      }
      four(streams.residual.row(blockIdx.x), to * x.width + col) = sum;
    }
  }
};

}  // namespace

void read_hyper(const Queue& queue, const HyperRead& ops) {
  const ReadHyperResidual kernel(ops);
  launch(queue, kernel, kernel.out.count, kernel.threads());
}

void enqueue(const Queue& queue, const ops::WriteHyperResidual& op) {
  const int threads = threads_for(op.x.width / 4, WriteHyperResidual::kThreads);
  launch(queue, WriteHyperResidual{op.streams, op.x}, dim3(op.x.count, ceil_div(op.x.width / 4, threads)), threads);
}

}  // namespace moraine::cuda
