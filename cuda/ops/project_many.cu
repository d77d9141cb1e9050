// Projections of many rows, as in prefill, by cuBLAS. Quantised and BF16 weights are converted to f16 a *panel* of rows
// at a time. Where int8 is faster, the grouped GEMM takes the quantised ones as they are.
#include "cuda/device/grouped.cuh"

namespace moraine::cuda {
namespace {

constexpr size_t kPanelBytes = size_t{32} << 20;
constexpr int kPanelRowMultiple = 64;

// A block takes a row of `x`, and converts it to HalfRows or ByteRows.
template <class Rounded>
struct RoundRows {
  static constexpr int kThreads = 256;

  Rounded out;
  Rows x;

  __device__ void run() const {
    const float* row = x.row(blockIdx.x);
    out.fill(blockIdx.x, [&](int col) { return row[col]; });
  }
};

// A thread decodes 16 weights.
struct DecodePanel {
  static constexpr int kThreads = 256;

  uint16_t* panel;
  Matrix weights;

  __device__ void run() const {
    const int groups = ceil_div(weights.cols, 16);
    const int row = static_cast<int>(grid_thread_id()) / groups;
    const int first = static_cast<int>(grid_thread_id()) % groups * 16;
    if (row >= weights.rows) return;
    const Sixteen decoded = decode_sixteen(weights, row, first);
    auto* out = reinterpret_cast<uint4*>(panel + int64_t{row} * weights.cols + first);
    out[0] = decoded.halves(0);
    if (first + 8 < weights.cols) out[1] = decoded.halves(1);
  }
};

// cuBLAS knows nothing of HalfRows' scales. So an output that it accumulates into is first divided by them, and every
// result is then multiplied by them and given its bias. A block takes a row, and nearly always has nothing to do.
struct Rescale {
  static constexpr int kThreads = 256;

  Rows out;
  const float* scales;  // optional
  bool divide;
  const float* bias;  // optional
  float bias_scale;

  __device__ void run() const {
    const float scale = scales != nullptr ? scales[blockIdx.x] : 1;
    if (scale == 1 && bias == nullptr) return;
    const float factor = divide ? 1 / scale : scale;
    float* row = out.row(blockIdx.x);
    for (int col = thread_id(); col < out.width; col += kThreads) {
      row[col] = row[col] * factor + (bias != nullptr ? bias_scale * bias[col] : 0);
    }
  }
};

// Computes outputs [first, first + count). `weights` holds only those rows. `x` and `weights` are both of `type`.
void multiply(const Queue& queue, const Projection& projection, int first, int count, const void* weights,
              const void* x, int tokens, cudaDataType type) {
  const int cols = projection.weights.cols;
  const float beta = projection.accumulate ? 1 : 0;
  // cuBLAS is column-major, so it sees out^T = weights x^T.
  check(cublasGemmEx(queue.blas, CUBLAS_OP_T, CUBLAS_OP_N, count, tokens, cols, &projection.scale, weights, type, cols,
                     x, type, cols, &beta, projection.out + first, CUDA_R_32F, projection.weights.rows,
                     CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "multiply matrices");
}

void multiply_by_panels(const Queue& queue, Scratch scratch, const Projection& projection, HalfRows x, int tokens) {
  const Matrix& weights = projection.weights;
  const auto fitting = static_cast<int>(std::min(scratch.left(), kPanelBytes) / (sizeof(uint16_t) * weights.cols));
  const int step = std::min(weights.rows, std::max(fitting / kPanelRowMultiple, 1) * kPanelRowMultiple);
  auto* panel = scratch.take<uint16_t>(static_cast<size_t>(step) * weights.cols);
  for (int first = 0; first < weights.rows; first += step) {
    const Matrix part{weights.data + first * weights.row_bytes(), weights.type, std::min(step, weights.rows - first),
                      weights.cols};
    decode_panel(queue, panel, part);
    multiply(queue, projection, first, part.rows, panel, x.values, tokens, CUDA_R_16F);
  }
}

template <class Rounded>
Rounded round_rows(const Queue& queue, Scratch& scratch, Rows x) {
  const Rounded out = Rounded::take(scratch, x.count, x.width);
  launch(queue, RoundRows<Rounded>{out, x}, x.count, threads_for(x.width / 4, RoundRows<Rounded>::kThreads));
  return out;
}

}  // namespace

void decode_panel(const Queue& queue, uint16_t* panel, const Matrix& weights) {
  launch(queue, DecodePanel{panel, weights},
         ceil_div(weights.rows * ceil_div(weights.cols, 16), DecodePanel::kThreads));
}

void project_many(const Queue& queue, Rows x, std::span<const Projection> projections) {
  const auto takes_bytes = [&](const Projection& each) {
    return queue.has_int8_products && is_quantised(each.weights.type);
  };
  if (std::ranges::any_of(projections, takes_bytes)) {
    Scratch scratch = queue.scratch;
    const auto bytes = round_rows<ByteRows>(queue, scratch, x);
    for (const Projection& projection : projections) {
      if (!takes_bytes(projection)) continue;
      multiply_groups(queue,
                      {.products = {{projection}, {}}, .group_count = ceil_div(x.count, kGroupRows), .rows = x.count},
                      bytes);
    }
  }

  Scratch scratch = queue.scratch;
  HalfRows halves;
  for (const Projection& projection : projections) {
    if (takes_bytes(projection)) continue;
    const Matrix& weights = projection.weights;
    const Rows out{projection.out, x.count, weights.rows};
    const float* scales = nullptr;
    if (weights.type == DType::kF32) {
      // Routers are F32, and rounding would change which experts they pick.
      multiply(queue, projection, 0, weights.rows, weights.data, x.data, x.count, CUDA_R_32F);
    } else {
      if (halves.values == nullptr) halves = round_rows<HalfRows>(queue, scratch, x);
      scales = halves.scales;
      if (projection.accumulate) launch(queue, Rescale{out, scales, true, nullptr, 0}, x.count);
      if (weights.type == DType::kF16) {
        multiply(queue, projection, 0, weights.rows, weights.data, halves.values, x.count, CUDA_R_16F);
      } else {
        multiply_by_panels(queue, scratch, projection, halves, x.count);
      }
    }
    if (scales != nullptr || projection.bias != nullptr) {
      launch(queue, Rescale{out, scales, false, projection.bias, projection.scale}, x.count);
    }
  }
}

size_t project_scratch(const OpLimits& limits) {
  const size_t row = sizeof(uint16_t) * limits.input_cols;
  const size_t panel = std::max(std::min(kPanelBytes, row * limits.input_cols), row * kPanelRowMultiple);
  return std::max(limits.rows, limits.sequences) * HalfRows::row_bytes(limits.input_cols) + panel +
         3 * Scratch::kAlignment;
}

}  // namespace moraine::cuda
