// Gathers one layer's slices of many KV blocks from pinned RAM. As copies, each would be too short to keep PCIe busy.
#include "cuda/device/copy.cuh"

namespace moraine::cuda {
namespace {

// Thread blocks take KV blocks in turn. The grid keeps up to a megabyte of reads in flight, several times what PCIe
// carries in one round trip.
struct StageSlices {
  static constexpr int kThreads = 256;
  static constexpr int kMostBlocks = 64;

  ops::StageSlices op;

  __device__ void run() const {
    const auto floats = static_cast<int>(round_up(op.bytes, sizeof(float4)) / sizeof(float));
    for (int block = op.begin + static_cast<int>(blockIdx.x); block < op.end; block += static_cast<int>(gridDim.x)) {
      const auto* from = reinterpret_cast<const float4*>(op.blocks[block] + op.offset);
      fill(Workers::of_block(), {reinterpret_cast<float*>(op.place_of(block)), 1, floats},
           [&](int i) { return from[i]; });
    }
  }
};

}  // namespace

void enqueue(const Queue& queue, const ops::StageSlices& op) {
  launch(queue, StageSlices{op}, std::min(op.end - op.begin, +StageSlices::kMostBlocks));
}

}  // namespace moraine::cuda
