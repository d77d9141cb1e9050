// Expands a run of MLA's latents to keys and values for each head, by batched GEMMs that write the block directly.
#include "core/units.h"
#include "cuda/device/cached_keys.cuh"

namespace moraine::cuda {
namespace {

constexpr size_t kPanelBytes = 16 * kMiB;

// A block takes a key. It copies the latent, in f16, to `latents`, and the rotary values to every head.
struct GatherLatents {
  static constexpr int kThreads = 128;

  ops::ExpandLatents op;
  uint16_t* latents;  // [keys][rank]

  __device__ void run() const {
    const int key = op.begin + static_cast<int>(blockIdx.x);
    const int rank = op.from.latent_values;
    std::byte* source = op.table.block(op.slot, key / op.from.block_tokens);
    for (int col = 8 * thread_id(); col < rank; col += 8 * kThreads) {
      *reinterpret_cast<uint4*>(latents + int64_t{blockIdx.x} * rank + col) = eight(source, key, col);
    }
    const int pieces = (op.from.head_size - rank) / 8;
    for (int item = thread_id(); item < op.to.kv_heads * pieces; item += kThreads) {
      const int col = item % pieces * 8;
      *reinterpret_cast<uint4*>(op.to.halves(op.block, item / pieces, key) + op.to_latent.cols + col) =
          eight(source, key, rank + col);
    }
    if (grid_thread_id() == 0) *op.entry = op.block;
  }

  __device__ __forceinline__ uint4 eight(std::byte* source, int key, int col) const {
    if (!op.from.quantized()) return *reinterpret_cast<const uint4*>(op.from.halves(source, 0, key) + col);
    const auto* codes = reinterpret_cast<const uint32_t*>(op.from.codes(source, 0, key) + col);
    return decode_eight(codes[0], codes[1], half_to_float(op.from.scales(source, 0, key)[col / kv_q8::kGroup]));
  }
};

// One half of the expansion. `first_head` counts as in the cache, where values are further heads.
struct Product {
  Matrix weights;
  cublasOperation_t order;  // in which cuBLAS, which is column-major, must read a head's weights
  int outputs;
  int first_head;
};

// Takes as many heads at a time as the scratch holds.
void multiply(const Queue& queue, Scratch scratch, const ops::ExpandLatents& op, const uint16_t* latents,
              const Product& product) {
  const Matrix& weights = product.weights;
  const int heads = op.to.kv_heads;
  const int rank = op.from.latent_values;
  const int rows = weights.rows / heads;
  const int64_t of_head = int64_t{rows} * weights.cols;
  const auto step = static_cast<int>(std::clamp<size_t>(scratch.left() / (sizeof(uint16_t) * of_head), 1, heads));
  auto* panel = scratch.take<uint16_t>(step * of_head);
  const int size = op.to.size_of(product.first_head);
  const float one = 1;
  const float zero = 0;
  for (int first = 0; first < heads; first += step) {
    const int count = std::min(step, heads - first);
    decode_panel(
        queue, panel,
        {weights.data + int64_t{first} * rows * weights.row_bytes(), weights.type, count * rows, weights.cols});
    check(
        cublasGemmStridedBatchedEx(queue.blas, product.order, CUBLAS_OP_N, product.outputs, op.end - op.begin, rank,
                                   &one, panel, CUDA_R_16F, weights.cols, of_head, latents, CUDA_R_16F, rank, 0, &zero,
                                   op.to.halves(op.block, product.first_head + first, op.begin), CUDA_R_16F, size,
                                   int64_t{op.to.block_tokens} * size, count, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "multiply matrices");
  }
}

}  // namespace

void enqueue(const Queue& queue, const ops::ExpandLatents& op) {
  Scratch scratch = queue.scratch;
  auto* latents = scratch.take<uint16_t>(static_cast<size_t>(op.end - op.begin) * op.from.latent_values);
  launch(queue, GatherLatents{op, latents}, op.end - op.begin);
  multiply(queue, scratch, op, latents, {op.to_latent, CUBLAS_OP_N, op.to_latent.cols, 0});
  multiply(queue, scratch, op, latents, {op.from_latent, CUBLAS_OP_T, op.to.value_size(), op.to.kv_heads});
}

size_t expand_scratch(const OpLimits& limits) {
  if (limits.head_inputs == 0) return 0;
  const size_t latent = sizeof(uint16_t) * limits.head_size;
  return latent * std::min(limits.context, +ops::ExpandLatents::kMostKeys) +
         std::min(kPanelBytes, latent * limits.heads * Attention::kMaxBiasedHeadSize) + 2 * Scratch::kAlignment;
}

}  // namespace moraine::cuda
