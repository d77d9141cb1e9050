#pragma once

#include "cuda/device/byte_rows.cuh"
#include "cuda/device/half_rows.cuh"

// A grouped GEMM: each group of rows is multiplied by its own expert's matrix. grouped_f16.cu and grouped_int8.cu do it
// on the tensor cores. Their grid: groups, tiles of kTileOutputs outputs, products. Groups come first so that those of
// one expert run together, and share its weights in the L2 cache.
namespace moraine::cuda {

inline constexpr int kGroupRows = 128;
inline constexpr int kTileOutputs = 128;

// Up to kGroupRows consecutive rows of the output.
struct RowGroup {
  int expert;
  int first;
  int count;
};

struct GroupedProducts {
  using Part = const std::byte* ExpertAddress::*;

  struct Product {
    Projection projection;  // with experts, only the shape and type of its weights count
    Part part = nullptr;
  };

  Product products[2];
  int product_count = 1;

  // With no experts, the groups are just runs of `rows` rows.
  const ExpertAddress* experts = nullptr;
  const RowGroup* groups = nullptr;  // [group_count]; the unused have no rows
  int group_count = 0;
  int rows = 0;
  const int* sources = nullptr;  // optional: for each row of the output, its row of the input

  dim3 grid() const {
    return dim3(group_count, ceil_div(products[0].projection.weights.rows, +kTileOutputs), product_count);
  }

  // The rest is about the calling block.
  __device__ __forceinline__ RowGroup group() const {
    const int first = static_cast<int>(blockIdx.x) * kGroupRows;
    return experts != nullptr ? groups[blockIdx.x] : RowGroup{0, first, min(+kGroupRows, rows - first)};
  }
  __device__ __forceinline__ static int first_output() { return static_cast<int>(blockIdx.y) * kTileOutputs; }
  __device__ __forceinline__ const Projection& projection() const { return products[blockIdx.z].projection; }
  __device__ __forceinline__ int source(int row) const { return sources != nullptr ? sources[row] : row; }

  __device__ __forceinline__ Matrix weights(const RowGroup& group) const {
    Matrix matrix = projection().weights;
    if (experts != nullptr) matrix.data = experts[group.expert].*products[blockIdx.z].part;
    return matrix;
  }
};

// For experts only: it neither scales, nor adds a bias, nor accumulates.
void multiply_groups(const Queue& queue, const GroupedProducts& job, const HalfRows& x);
// For quantised weights only.
void multiply_groups(const Queue& queue, const GroupedProducts& job, const ByteRows& x);

}  // namespace moraine::cuda
