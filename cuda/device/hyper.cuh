#pragma once

#include "cuda/device/norm.cuh"

// Reading a hyper-connection. A thread takes four columns of every stream; a stream is as wide as a matrix, so they are
// aligned.
namespace moraine::cuda {

inline constexpr int kMostStreams = HyperResidual::kMaxCount;

__device__ __forceinline__ float4 add_scaled(float4 sum, float weight, float4 x) {
  return {sum.x + weight * x.x, sum.y + weight * x.y, sum.z + weight * x.z, sum.w + weight * x.w};
}

__device__ __forceinline__ void load_streams(float4 (&values)[kMostStreams], const HyperResidual& streams, int row,
                                             int col) {
#pragma unroll
  for (int from = 0; from < kMostStreams; ++from) {
    values[from] =
        from < streams.count ? four(streams.residual.row(row), from * streams.width() + col) : float4{0, 0, 0, 0};
  }
}

// A block takes a row. The weighted sum does not need the Sinkhorn mixture, so the last warp computes the mixture while
// the others sum.
struct ReadHyperResidual {
  static constexpr int kReaders = 512;
  static constexpr int kThreads = kReaders + kWarp;

  Rows out;
  HyperResidual streams;
  HyperMixer mixer;
  Rows lagged;
  Norm norm;     // optional: follows
  Rows cleared;  // optional: is then set to zeros

  explicit ReadHyperResidual(const HyperRead& ops)
      : out(ops.read->out),
        streams(ops.read->streams),
        mixer(ops.read->mixer),
        lagged(ops.read->lagged),
        cleared(ops.cleared) {
    if (ops.norm != nullptr) norm = {*ops.norm};
  }

  int threads() const { return threads_for(out.width / 4, kReaders) + kWarp; }

  __device__ void run() const { run_row(static_cast<int>(blockIdx.x)); }

  // A block of any two or more warps may call it.
  __device__ __forceinline__ void run_row(int row) const {
    read(row);
    __syncthreads();
    if (norm.exists()) norm.run_row(row);
    __syncthreads();
    for (int col = thread_id(); col < cleared.width; col += block_threads()) cleared.row(row)[col] = 0;
  }

 private:
  __device__ __forceinline__ void read(int row) const {
    const int count = streams.count;
    float* weights = streams.weights.row(row);
    auto& reading = block_shared<float[kMostStreams]>();
    const bool lags = lagged.data != nullptr;
    if (lags && thread_id() < count) reading[thread_id()] = lagged.row(row)[thread_id()];
    if (const int i = thread_id(); i < min(2 * count, streams.weights.width)) {
      const float gate = sigmoid(mixer.scales[i / count] * weights[i] + mixer.base[i]);
      weights[i] = i < count ? gate + mixer.epsilon : 2 * gate;
      if (i < count) (lags ? lagged.row(row) : reading)[i] = gate + mixer.epsilon;
    }
    __syncthreads();

    const int readers = block_threads() - kWarp;
    if (thread_id() >= readers) {
      if (streams.weights.width > count) make_mixture(weights + 2 * count, mixer.base + 2 * count);
      return;
    }
    for (int col = 4 * thread_id(); col < out.width; col += 4 * readers) {
      float4 values[kMostStreams];
      load_streams(values, streams, row, col);
      float4 sum{0, 0, 0, 0};
#pragma unroll
      for (int from = 0; from < kMostStreams; ++from) {
        if (from < count) sum = add_scaled(sum, reading[from], values[from]);
      }
      four(out.row(row), col) = sum;
    }
  }

  // Sinkhorn normalisation; see HyperMixer. The whole warp calls it. Four lanes take a source, each with two targets.
  // Entries that do not exist stay zero.
  __device__ __forceinline__ void make_mixture(float* mixture, const float* base) const {
    const int count = streams.count;
    const auto place = [&](int i) { return lane_id() / 4 * count + lane_id() % 4 + 4 * i; };
    const auto exists = [&](int i) { return lane_id() / 4 < count && lane_id() % 4 + 4 * i < count; };
    float own[2];
    const auto update = [&](auto value) {
      const float2 next{value(0), value(1)};
      own[0] = exists(0) ? next.x : 0;
      own[1] = exists(1) ? next.y : 0;
    };
    const auto over_targets = [&] { return warp_reduce<4>(own[0] + own[1], Sum{}); };
    const auto over_sources = [&](float sum) {
#pragma unroll
      for (int distance = 4; distance < kWarp; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
      return sum;
    };

#pragma unroll
    for (int i = 0; i < 2; ++i) own[i] = exists(i) ? mixer.scales[2] * mixture[place(i)] + base[place(i)] : -INFINITY;
    const float top = warp_reduce<4>(fmaxf(own[0], own[1]), Max{});
    update([&](int i) { return expf(own[i] - top); });
    const float total = over_targets();
    update([&](int i) { return own[i] / total + mixer.epsilon; });
    for (int round = 0; round < mixer.rounds; ++round) {
      if (round > 0) {
        const float sum = over_targets() + mixer.epsilon;
        update([&](int i) { return __fdividef(own[i], sum); });
      }
      update([&](int i) { return __fdividef(own[i], over_sources(own[i]) + mixer.epsilon); });
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (exists(i)) mixture[place(i)] = own[i];
    }
  }
};

}  // namespace moraine::cuda
