#pragma once

// Stands in for the part of CUDA's runtime and built-in functions that cuda/ uses. Like the real one, it is included
// before anything else.
#include <algorithm>
#include <bit>
#include <cmath>
#include <typeinfo>
#include <utility>

#include "tests/cuda/simulator/simt.h"

#define CUDART_VERSION 13000
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __builtin_assume_aligned(address, alignment) simt::require_aligned<const void>(address, alignment)

using simt::blockDim, simt::blockIdx, simt::gridDim, simt::threadIdx;

using dim3 = simt::Dim3;
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};

inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline void sincospif(float x, float* sine, float* cosine) {
  *sine = static_cast<float>(std::sin(M_PI * x));
  *cosine = static_cast<float>(std::cos(M_PI * x));
}
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
template <class T>
T __ldcv(const T* address) {
  return *address;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = (uint64_t{high} << 32) | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((bytes >> (8 * ((selector >> (4 * i)) & 7U))) & 0xffU) << (8 * i);
  return result;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>(((uint64_t{high} << 32) | low) >> (shift % 32));
}

inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
  return sum;
}

template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

template <class T>
T atomicMax(T* address, T value) {
  return std::exchange(*address, std::max(*address, value));
}

inline void __threadfence() {}
inline void __threadfence_system() {}
inline int __syncthreads_count(bool vote, int line = __builtin_LINE()) { return simt::barrier(vote, line); }
inline void __syncthreads(int line = __builtin_LINE()) { simt::barrier(false, line); }
inline void __syncwarp(int line = __builtin_LINE()) { simt::exchange(&line, 0, line); }

template <class T>
T __shfl_xor_sync(unsigned /*lanes*/, T value, int distance, int line = __builtin_LINE()) {
  return simt::offered<T>(simt::exchange(&value, sizeof value, line), (threadIdx.x % simt::kLanes) ^ distance);
}

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) { simt::start_copy(to, from, bytes); }
inline void __pipeline_commit() {}
inline void __pipeline_wait_prior(int /*batches*/) { simt::finish_copies(); }

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidDevice,
  cudaErrorInvalidConfiguration,
  cudaErrorMemoryAllocation,
  cudaErrorNotReady,
  cudaErrorNoDevice,
  cudaErrorStubLibrary,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorStreamCaptureUnsupported,
  cudaErrorStreamCaptureInvalidated,
  cudaErrorNotSupported,
  cudaErrorIllegalAddress,
  cudaErrorLaunchTimeout,
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrKernelExecTimeout,
  cudaDevAttrMemoryClockRate,
  cudaDevAttrGlobalMemoryBusWidth,
  cudaDevAttrCanUseHostPointerForRegisteredMem
};
enum cudaDataType { CUDA_R_16F, CUDA_R_32F };

inline constexpr unsigned cudaDeviceScheduleBlockingSync = 4, cudaStreamNonBlocking = 1, cudaMemcpyDefault = 4,
                          cudaHostAllocPortable = 1, cudaHostAllocMapped = 2, cudaHostRegisterPortable = 1,
                          cudaHostRegisterMapped = 2, cudaStreamCaptureModeRelaxed = 2, cudaEventDisableTiming = 2;

using cudaStream_t = struct SimulatedStream*;
using cudaEvent_t = struct SimulatedEvent*;
using cudaGraph_t = struct SimulatedGraph*;
using cudaGraphExec_t = struct SimulatedGraph*;

struct cudaDeviceProp {
  char name[256];
  int major, minor;
  size_t totalGlobalMem;
  int integrated;
};
struct cudaFuncAttributes {
  int ptxVersion;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaDeviceGetPCIBusId(char* address, int size, int device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaSetDeviceFlags(unsigned flags);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);

cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned flags);
cudaError_t cudaHostUnregister(void* memory);
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned flags);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, unsigned kind, cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, unsigned mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* copy, cudaGraph_t graph, unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph);

namespace simt {

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work, bool overlaps = false);
cudaError_t launch(cudaStream_t stream, const void* entry, const char* name, dim3 grid, dim3 block,
                   unsigned most_threads, bool overlaps, std::function<void()> kernel);

// For kernels. The first comes before each look at a word that the host writes, and tells whether the host's writes
// show. The second comes before each release of a word to the host.
bool poll_host();
void tell_host();
int64_t device_time();

}  // namespace simt

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 6 };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <class Kernel>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*entry)(Kernel), const Kernel& kernel) {
  const bool overlaps = config->numAttrs > 0 && config->attrs->val.programmaticStreamSerializationAllowed != 0;
  return simt::launch(config->stream, reinterpret_cast<const void*>(entry), typeid(Kernel).name(), config->gridDim,
                      config->blockDim, Kernel::kThreads, overlaps, [entry, kernel] { entry(kernel); });
}
