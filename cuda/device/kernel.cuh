#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/device/hardware.cuh"
#include "cuda/ops/launches.h"

// How kernels are written and launched, and the reductions that they share.
//
// A kernel is a struct with its arguments as members, `kThreads` (the most threads in a block) and a device function
// run(). launch() passes the struct by value to the one __global__ template, entry(), on the Queue's stream. Blocks are
// whole warps along x. A comment "Grid: a, b, c" on a kernel says what blockIdx.x, y and z count.
//
// No kernel uses __restrict__ or __ldg: the loads that those allow may be moved ahead of take_turn(), and so read what
// the previous kernel has not yet written.
namespace moraine::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

// A kernel may also define `kBlocks`, how many of its blocks an SM must hold at once. ptxas needs some such figure:
// without one it saves registers by waiting for each few loads in turn.
template <class Kernel>
inline constexpr int kResidentBlocks = 1;
template <class Kernel>
  requires requires { Kernel::kBlocks; }
inline constexpr int kResidentBlocks<Kernel> = Kernel::kBlocks;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kResidentBlocks<Kernel>)
    entry(const __grid_constant__ Kernel kernel) {
  take_turn();
  kernel.run();
}

// Adds a kernel to all_kernels() when the module is loaded.
template <class Kernel>
struct Listing {
  Listing() { all_kernels().push_back(reinterpret_cast<const void*>(&entry<Kernel>)); }
};

template <class Kernel>
Listing<Kernel> listing;

template <class Kernel>
void launch(const Queue& queue, const Kernel& kernel, dim3 grid, int threads = Kernel::kThreads) {
  static_cast<void>(&listing<Kernel>);  // Whatever can be launched is thereby in all_kernels().
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.stream = queue.stream;
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early;
  config.numAttrs = queue.overlaps ? 1 : 0;
  check(cudaLaunchKernelEx(&config, entry<Kernel>, kernel), "launch a kernel");
}

// A block size: the whole warps, up to `most` threads, that take `items` in the fewest rounds with the fewest lanes
// idle.
inline int threads_for(int items, int most) {
  items = std::max(items, 1);
  return round_up(even_part(items, most), kWarp);
}

// For a kernel whose grid is rows, columns, with a thread for each column.
template <class Kernel>
void launch_columns(const Queue& queue, const Kernel& kernel, int rows, int columns) {
  const int threads = threads_for(columns, Kernel::kThreads);
  launch(queue, kernel, dim3(rows, ceil_div(columns, threads)), threads);
}

__device__ __forceinline__ int thread_id() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int block_threads() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int lane_id() { return thread_id() % kWarp; }
__device__ __forceinline__ int warp_id() { return thread_id() / kWarp; }
__device__ __forceinline__ int64_t grid_thread_id() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// The four floats from column `col`, which is a multiple of 4.
__device__ __forceinline__ float4& four(float* row, int col) { return *reinterpret_cast<float4*>(row + col); }
__device__ __forceinline__ float4 four(const float* row, int col) {
  return *reinterpret_cast<const float4*>(row + col);
}

enum class Scope { kDevice, kSystem };

// Every block of the grid calls it once, with all its threads. It is true in the block that comes last, whose later
// accesses then follow all blocks' earlier ones, as seen from `kScope`. No block waits for another.
template <Scope kScope = Scope::kDevice>
__device__ __forceinline__ bool is_last_block(Handoff* handoff) {
  const auto fence = [] { kScope == Scope::kSystem ? __threadfence_system() : __threadfence(); };
  const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
  __syncthreads();
  if (blocks == 1) return true;
  bool is_last = false;
  if (thread_id() == 0) {
    fence();
    is_last = atomicAdd(&handoff->arrivals, 1U) == blocks - 1;
    if (is_last) {
      fence();
      handoff->arrivals = 0;
    }
  }
  return __syncthreads_count(is_last) != 0;
}

struct Sum {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

// Reduces each run of kLanes lanes, and returns the run's result in each of its lanes. The whole warp calls it.
template <int kLanes = kWarp, class T, class Op>
__device__ __forceinline__ T warp_reduce(T value, Op op) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Reduces over the block, and returns the result in every thread. Zero must be an identity of `op`. The whole block
// calls it, and it is a barrier too.
template <class T, class Op>
__device__ __forceinline__ T block_reduce(T value, Op op) {
  auto& of_warp = block_shared<T[kWarp]>();
  value = warp_reduce(value, op);
  if (lane_id() == 0) of_warp[warp_id()] = value;
  __syncthreads();
  value = lane_id() < block_threads() / kWarp ? of_warp[lane_id()] : T{};
  __syncthreads();
  return warp_reduce(value, op);
}

// A sum over the lanes or threads before this one, and over all of them.
struct Prefix {
  int before;
  int total;
};

// An exclusive prefix sum over the warp. The whole warp calls it.
__device__ __forceinline__ Prefix warp_prefix(int value) {
  Prefix prefix{0, value};
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int other = __shfl_xor_sync(kAllLanes, prefix.total, distance);
    prefix = {prefix.before + ((lane_id() & distance) != 0 ? other : 0), prefix.total + other};
  }
  return prefix;
}

// An exclusive prefix sum over the block. The whole block calls it, and it is a barrier too.
__device__ __forceinline__ Prefix block_prefix(int value) {
  auto& of_warp = block_shared<int[kWarp]>();
  const Prefix own = warp_prefix(value);
  if (lane_id() == 0) of_warp[warp_id()] = own.total;
  __syncthreads();
  value = lane_id() < block_threads() / kWarp ? of_warp[lane_id()] : 0;
  __syncthreads();
  return {own.before + warp_reduce(lane_id() < warp_id() ? value : 0, Sum{}), warp_reduce(value, Sum{})};
}

}  // namespace moraine::cuda
