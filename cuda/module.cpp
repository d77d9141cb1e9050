// The module's entry points, and the reasons why a GPU can be unusable.
#include "cuda/module.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/error.h"
#include "cuda/backend.h"
#include "cuda/runtime.h"

namespace moraine::cuda {
namespace {

template <class... Args>
[[noreturn]] void unusable(fmt::format_string<Args...> format, Args&&... args) {
  cudaGetLastError();
  fail(Fault::kDoesNotFit, format, std::forward<Args>(args)...);
}

std::string version_name(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

int count_gpus() {
  int driver = 0;
  int count = 0;
  cudaDriverGetVersion(&driver);
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  if (status == cudaErrorNoDevice) return 0;
  if (driver == 0 || status == cudaErrorStubLibrary) {
    unusable("no NVIDIA driver was found (libcuda.so.1): install one, or start the container with its GPUs");
  }
  if (status == cudaErrorInsufficientDriver) {
    unusable(
        "the NVIDIA driver is too old: it supports CUDA {} and this build needs {}; update it, or build with an "
        "older CUDA Toolkit",
        version_name(driver), version_name(CUDART_VERSION));
  }
  unusable("the NVIDIA driver does not start ({}): check nvidia-smi, and reboot if the driver was just updated",
           cudaGetErrorString(status));
}

void require_gpu(int ordinal) {
  const int count = count_gpus();
  if (ordinal >= 0 && ordinal < count) return;
  if (std::getenv("CUDA_VISIBLE_DEVICES") != nullptr) {
    unusable("there is no GPU {} among the {} that CUDA_VISIBLE_DEVICES leaves visible: change or unset it", ordinal,
             count);
  }
  if (count == 0) unusable("the NVIDIA driver finds no GPU: check nvidia-smi and the permissions of /dev/nvidia*");
  unusable("there is no GPU {}: gpu.devices counts from 0, and this machine has {}", ordinal, count);
}

// Defeats CUDA's lazy loading. Loading a kernel at its first launch can wait for a running kernel, such as the
// mailbox's wait, and takes memory that the plan has counted as free.
void load_kernels(int ordinal) {
  if (const cudaError_t status = cudaSetDevice(ordinal); status != cudaSuccess) {
    unusable("GPU {} cannot be used ({}): see what else runs on it with nvidia-smi", ordinal,
             cudaGetErrorString(status));
  }
  for (const void* kernel : all_kernels()) {
    cudaFuncAttributes attributes{};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
    if (status == cudaSuccess) continue;
    if (status == cudaErrorMemoryAllocation) {
      unusable("GPU {} is too full to take the kernels: see what else runs on it with nvidia-smi", ordinal);
    }
    cudaDeviceProp gpu{};
    check(cudaGetDeviceProperties(&gpu, ordinal), "describe the GPU");
    const int architecture = 10 * gpu.major + gpu.minor;
    if (architecture < 75) {
      unusable("{} has compute capability {}.{}, and Moraine needs 7.5 or later", gpu.name, gpu.major, gpu.minor);
    }
    unusable("this build has no kernels for {} ({}): build with -DCMAKE_CUDA_ARCHITECTURES={}", gpu.name,
             cudaGetErrorString(status), architecture);
  }
}

// The bus moves two words in each cycle of the clock that the driver reports.
double memory_bandwidth(int ordinal) {
  int kilohertz = 0;
  int bits = 0;
  const bool is_known = cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal) == cudaSuccess &&
                        cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, ordinal) == cudaSuccess;
  cudaGetLastError();
  return is_known ? 2e3 * kilohertz * bits / 8 : 0;
}

// Exceptions stay on this side of the module's boundary.
template <class Body>
auto guarded(const char* version, char* message, size_t message_size, const Body& body) -> decltype(body()) {
  try {
    if (std::string_view(version) != MORAINE_VERSION) {
      unusable("the CUDA module is of version {} and the program of {}: build them together", MORAINE_VERSION, version);
    }
    return body();
  } catch (const std::exception& error) {
    std::snprintf(message, message_size, "%s", error.what());
    return {};
  }
}

}  // namespace
}  // namespace moraine::cuda

moraine::Backend* moraine_open_cuda(const char* version, int ordinal, const moraine::CudaOptions& options,
                                    char* message, size_t message_size) {
  using namespace moraine::cuda;
  return guarded(version, message, message_size, [&] {
    require_gpu(ordinal);
    load_kernels(ordinal);
    return make_backend(ordinal, options).release();
  });
}

int moraine_list_cuda(const char* version, moraine::CudaGpu* gpus, int most, char* message, size_t message_size) {
  using namespace moraine::cuda;
  return guarded(version, message, message_size, [&] {
    require_gpu(0);
    const int count = std::min(count_gpus(), most);
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      cudaDeviceProp properties{};
      check(cudaGetDeviceProperties(&properties, ordinal), "describe a GPU");
      std::snprintf(gpus[ordinal].name, sizeof gpus->name, "%s", properties.name);
      gpus[ordinal].total_bytes = properties.totalGlobalMem;
      gpus[ordinal].bandwidth = memory_bandwidth(ordinal);
      gpus[ordinal].is_integrated = properties.integrated != 0;
    }
    return count;
  });
}
