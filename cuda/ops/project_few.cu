// Projections of a few rows, as in decode: one mat-vec launch for all the matrices that share the input.
#include "cuda/device/epilogue.cuh"
#include "cuda/device/matvec.cuh"
#include "cuda/device/norm.cuh"

namespace moraine::cuda {
namespace {

// With a norm, every block normalises the input for itself, and the first also writes the norm's result.
template <int kTokens>
struct ProjectFew {
  static constexpr int kThreads = kSlabThreads;
  static constexpr int kBlocks = kTokens == 1 ? 2 : 1;
  static constexpr bool kFuses = kTokens <= kMostFusedRows;

  // What a block multiplies.
  struct Share {
    int which;  // of the projections
    int first_row;
    int first_token;
  };

  struct Shared {
    float scales[kTokens];
    Share share;  // There is no register to keep it in.
  };

  Rows x;
  Norm norm;
  Epilogue epilogue;
  Projection projections[ops::Project::kMaxProjections];
  int first_slab[ops::Project::kMaxProjections + 1];

  // Blocks that read the same slab are neighbours, so all but one find it in the L2 cache.
  __device__ __forceinline__ Share share() const {
    const int block = static_cast<int>(blockIdx.x);
    const int tiles = kTokens == 1 ? 1 : ceil_div(x.count, kTokens);
    const int slab = block / tiles;
    int which = 0;
    while (slab >= first_slab[which + 1]) ++which;
    return {which, (slab - first_slab[which]) * kSlabRows, block % tiles * kTokens};
  }

  __device__ void run() const {
    auto& shared = block_shared<Shared>();
    auto& scales = shared.scales;
    if (kFuses && norm.exists()) find_scales(scales, /*writes=*/blockIdx.x == 0);
    SlabSums<kTokens> sums;
    const Share own = share();
    if (thread_id() == 0) shared.share = own;
    // Copied, or the loop would keep its address, to read the type again.
    const Matrix& chosen = projections[own.which].weights;
    const Matrix weights{chosen.data, static_cast<DType>(unhoisted(static_cast<int>(chosen.type))), chosen.rows,
                         x.width};
    sums.add_spans(weights, own.first_row, {x.row(own.first_token), x.count - own.first_token, x.width}, thread_id(),
                   block_threads(), [&](float* values, int count, int t, int col) {
                     if (kFuses && norm.exists()) normalise(values, count, col, scales[min(t, x.count - 1)]);
                   });
    const auto& totals = sums.share();

    const auto [which, first_row, first_token] = shared.share;
    const Projection& projection = projections[which];
    for (int index = thread_id(); index < kTokens * kSlabRows; index += block_threads()) {
      const int token = first_token + index / kSlabRows;
      const int row = first_row + index % kSlabRows;
      if (token >= x.count || row >= projection.weights.rows) continue;
      store_product(projection, token, row, SlabSums<kTokens>::total(totals, index, 0, block_threads() / kWarp));
    }
    if (kFuses) epilogue.run();
  }

  __device__ __forceinline__ void normalise(float* values, int count, int col, float scale) const {
#pragma unroll
    for (int i = 0; i < count; i += 4) Norm::apply(values + i, norm.op.weight, col + i, scale);
  }

  __device__ __forceinline__ void find_scales(float (&scales)[kTokens], bool writes) const {
    for (int token = 0; token < x.count; ++token) {
      const float scale = norm.block_scale(token);
      if (thread_id() == 0) scales[token] = scale;
      if (writes) norm.write(token, scale, thread_id(), block_threads());
    }
    __syncthreads();
  }
};

template <int kTokens>
void launch_tiles(const Queue& queue, const ops::RmsNorm* norm, const ops::Project& op, const Sequel& sequel) {
  const std::span<const Projection> projections = op.projections();
  ProjectFew<kTokens> kernel{norm != nullptr ? norm->x : op.x, {}, {queue, sequel}, {}, {}};
  if (norm != nullptr) kernel.norm = {*norm};
  int spans = 0;
  for (size_t i = 0; i < std::min<size_t>(projections.size(), +ops::Project::kMaxProjections); ++i) {
    kernel.projections[i] = projections[i];
    kernel.first_slab[i + 1] = kernel.first_slab[i] + ceil_div(projections[i].weights.rows, kSlabRows);
    spans = std::max(spans, span_count(projections[i].weights.type, op.x.width));
  }
  launch(queue, kernel, kernel.first_slab[projections.size()] * ceil_div(op.x.count, kTokens),
         threads_for(spans, kSlabThreads));
}

}  // namespace

void project_few(const Queue& queue, const ops::RmsNorm* norm, const ops::Project& op, const Sequel& sequel) {
  if (op.x.count == 1) {
    launch_tiles<1>(queue, norm, op, sequel);
  } else if (op.x.count <= kMostFusedRows) {
    launch_tiles<kMostFusedRows>(queue, norm, op, sequel);
  } else {
    launch_tiles<8>(queue, norm, op, sequel);
  }
}

}  // namespace moraine::cuda
