// The simulated driver's devices, of which there are $MORAINE_SIMULATED_GPUS, and its errors.
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>

#include "tests/cuda/simulator/driver.h"

using simt::has_fault;

namespace {

constexpr int kMultiprocessors = 16;

std::mutex mutex;
std::set<const void*> loaded_kernels;

int count_devices() {
  const char* count = std::getenv("MORAINE_SIMULATED_GPUS");
  return count != nullptr ? std::min(std::stoi(count), simt::kMostDevices) : 1;
}

}  // namespace

bool simt::is_loaded(const void* kernel) {
  const std::scoped_lock lock(mutex);
  return loaded_kernels.contains(kernel);
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "this thread has not selected the device";
    case cudaErrorInvalidConfiguration:
      return "invalid launch configuration";
    case cudaErrorNoKernelImageForDevice:
      return "the kernel is not loaded";
    case cudaErrorStreamCaptureUnsupported:
      return "not permitted while the stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    case cudaErrorNotSupported:
      return "operation not supported";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorLaunchTimeout:
      return "the launch timed out and was terminated";
    default:
      return "invalid argument";
  }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = has_fault("no_driver") ? 0 : has_fault("old_driver") ? 12020 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = count_devices();
  if (has_fault("no_driver") || has_fault("old_driver")) return cudaErrorInsufficientDriver;
  return has_fault("no_device") ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {"simulated GPU (CUDA kernels on the CPU)", 8, 6, simt::total_vram(),
                 static_cast<int>(has_fault("unified"))};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  if (attribute == cudaDevAttrMultiProcessorCount) *value = kMultiprocessors;
  if (attribute == cudaDevAttrMemoryClockRate) *value = 9'751'000;
  if (attribute == cudaDevAttrGlobalMemoryBusWidth) *value = 384;
  if (attribute == cudaDevAttrKernelExecTimeout) *value = static_cast<int>(has_fault("watchdog"));
  if (attribute == cudaDevAttrCanUseHostPointerForRegisteredMem) *value = static_cast<int>(!has_fault("wsl"));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* address, int size, int device) {
  std::snprintf(address, size, "FFFF:FF:%02X.0", device);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  simt::selected = device < count_devices() ? device : -1;
  return simt::selected >= 0 ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaSetDeviceFlags(unsigned /*flags*/) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  if (has_fault("no_kernels")) return cudaErrorNoKernelImageForDevice;
  const std::scoped_lock lock(mutex);
  attributes->ptxVersion = has_fault("old_code") ? 75 : 90;
  loaded_kernels.insert(kernel);
  return cudaSuccess;
}
