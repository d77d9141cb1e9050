#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <memory>
#include <vector>

#include "core/host_device.h"

// What the host side of every CUDA op shares: error checks, scratch memory, and the Queue that kernels are launched on.
// An op only enqueues work. It allocates nothing and never waits, so it can be captured in a CUDA graph. The thread
// that calls the back end runs all of this, with the device already selected.
namespace moraine::cuda {

// Unless `status` is success, these throw an Error such as "CUDA failed to <action>". Running out of memory is
// Fault::kDoesNotFit.
void check(cudaError_t status, const char* action);
void check(cublasStatus_t status, const char* action);

template <auto kDestroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle handle) const {
    kDestroy(handle);
  }
};

// Owns one of CUDA's handles.
template <class Handle, auto kDestroy>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

// Every kernel of the module, filled in as the module is loaded.
std::vector<const void*>& all_kernels();

// A bump allocator over the workspace, for one op's intermediate results. Each op takes from its own copy of
// Queue::scratch, so all ops reuse the same memory, which is safe because the stream is in order.
class Scratch {
 public:
  static constexpr size_t kAlignment = 256;

  Scratch() = default;
  Scratch(std::byte* memory, size_t bytes) : next_(memory), left_(bytes) {}

  size_t left(size_t reserved = 0) const { return left_ > reserved ? left_ - reserved : 0; }

  template <class T>
  T* take(size_t count) {
    return reinterpret_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  std::byte* take_bytes(size_t bytes);

  std::byte* next_ = nullptr;
  size_t left_ = 0;
};

// What ops::PostMisses leaves for ops::AddReply. It is in device memory, so that neither has to read the Mailbox's copy
// over PCIe.
struct Handoff {
  int32_t misses;      // of the last post; 0 once its wait has given up
  uint32_t abandoned;  // as Mailbox::Control::abandoned
  uint32_t arrivals;   // blocks of the running kernel that have called is_last_block(); 0 between kernels
  // What the waits of step number `waited_in` have taken so far.
  uint32_t waited_in;
  int64_t waited_nanoseconds;
  int64_t polls;
};

// A CUDA stream, with all that an op needs to launch on it. The back end owns the handles and the memory.
struct Queue {
  cudaStream_t stream = nullptr;
  cublasHandle_t blas = nullptr;
  int multiprocessors = 0;
  Scratch scratch;
  Handoff* handoff = nullptr;
  bool only_decodes = false;       // see Backend::announce
  bool has_int8_products = false;  // as in DeviceInfo
  bool has_watchdog = false;       // as in DeviceInfo
  bool overlaps = false;           // whether kernels are launched with programmatic dependent launch; see Graphs
};

}  // namespace moraine::cuda
