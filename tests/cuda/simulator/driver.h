#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "tests/cuda/simulator/faults.h"

// What the parts of the simulated driver share.
namespace simt {

struct Device {
  // An error in a kernel. Like CUDA's, it fails every later call for this device until the process ends.
  std::atomic<cudaError_t> sticky = cudaSuccess;
  std::atomic<size_t> allocated = 0;
  std::atomic<int> graphs = 0;  // instantiated ones
};

inline constexpr int kMostDevices = 8;
inline Device devices[kMostDevices];
inline constinit thread_local int selected = -1;

// Why the calling thread cannot use its device, if it cannot.
inline cudaError_t device_error() { return selected < 0 ? cudaErrorInvalidDevice : devices[selected].sticky.load(); }

size_t total_vram();
// Of the calling thread's device. It is negative if the driver has promised more than there is.
int64_t free_vram();

// Where a range of addresses lies. A range that is only partly in one allocation or registration is kTorn.
enum class Reach { kKnown, kPageable, kTorn };
Reach reach_of(const void* memory, size_t bytes);

bool is_loaded(const void* kernel);

}  // namespace simt
