#include <cublas_v2.h>

#include <numeric>
#include <vector>

#include "core/half.h"

struct SimulatedBlas {
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

namespace {

// `length` values, which start at value `first` and are `step` apart.
std::vector<float> line(const void* matrix, cudaDataType type, int64_t first, int64_t step, int length) {
  std::vector<float> values(length);
  for (int i = 0; i < length; ++i) {
    const int64_t at = first + i * step;
    values[i] = type == CUDA_R_32F ? static_cast<const float*>(matrix)[at]
                                   : moraine::half_to_float(static_cast<const uint16_t*>(matrix)[at]);
  }
  return values;
}

int64_t bytes_of(cudaDataType type, int64_t values) { return values * (type == CUDA_R_32F ? 4 : 2); }

}  // namespace

const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "an invalid call"; }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new SimulatedBlas;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

// Like the real one, it forgets the workspace.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  *handle = {stream, false};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* memory, size_t /*bytes*/) {
  handle->has_workspace = simt::require_aligned(memory, 256) != nullptr;
  return CUBLAS_STATUS_SUCCESS;
}

// c = alpha op(a) b + beta c, all column-major. A result in f16 cannot be added to.
cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op, int m, int n, int k,
                            const void* alpha, const void* a, cudaDataType a_type, int a_stride, const void* b,
                            cudaDataType b_type, int b_stride, const void* beta, void* c, cudaDataType c_type,
                            int c_stride, cublasComputeType_t /*compute*/, cublasGemmAlgo_t /*algorithm*/) {
  const bool is_transposed = a_op == CUBLAS_OP_T;
  const bool can_write = c_type == CUDA_R_32F || (a_type == CUDA_R_16F && *static_cast<const float*>(beta) == 0);
  if (!handle->has_workspace || b_op != CUBLAS_OP_N || a_type != b_type || !can_write ||
      a_stride < (is_transposed ? k : m) || b_stride < k || c_stride < m) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const auto work = [=, scale = *static_cast<const float*>(alpha), keep = *static_cast<const float*>(beta)] {
    std::vector<std::vector<float>> right(n);
    for (int j = 0; j < n; ++j) right[j] = line(b, b_type, int64_t{j} * b_stride, 1, k);
    for (int i = 0; i < m; ++i) {
      const std::vector<float> left =
          is_transposed ? line(a, a_type, int64_t{i} * a_stride, 1, k) : line(a, a_type, i, a_stride, k);
      for (int j = 0; j < n; ++j) {
        const float sum = scale * std::transform_reduce(left.begin(), left.end(), right[j].begin(), 0.0F);
        const int64_t at = int64_t{j} * c_stride + i;
        if (c_type == CUDA_R_16F) {
          static_cast<uint16_t*>(c)[at] = moraine::float_to_half(sum);
        } else {
          static_cast<float*>(c)[at] = sum + (keep != 0 ? keep * static_cast<float*>(c)[at] : 0);
        }
      }
    }
  };
  return simt::enqueue(handle->stream, work) == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op, int m,
                                          int n, int k, const void* alpha, const void* a, cudaDataType a_type,
                                          int a_stride, long long a_step, const void* b, cudaDataType b_type,
                                          int b_stride, long long b_step, const void* beta, void* c,
                                          cudaDataType c_type, int c_stride, long long c_step, int count,
                                          cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  const auto after = [](const void* matrix, cudaDataType type, long long values) {
    return static_cast<const std::byte*>(matrix) + bytes_of(type, values);
  };
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  for (int i = 0; i < count && status == CUBLAS_STATUS_SUCCESS; ++i) {
    status =
        cublasGemmEx(handle, a_op, b_op, m, n, k, alpha, after(a, a_type, i * a_step), a_type, a_stride,
                     after(b, b_type, i * b_step), b_type, b_stride, beta,
                     static_cast<std::byte*>(c) + bytes_of(c_type, i * c_step), c_type, c_stride, compute, algorithm);
  }
  return status;
}
