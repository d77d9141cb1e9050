#pragma once

#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>

#include <cstdint>

// The few operations that need PTX or a storage class. The tests' simulator replaces this file and compiles all others.
namespace moraine::cuda {

// The block's one T in shared memory, uninitialised.
template <class T>
__device__ __forceinline__ T& block_shared() {
  __shared__ T value;
  return value;
}

// Acquire and release at system scope, which orders memory against the host as well as the device.
__device__ __forceinline__ uint32_t load_acquire(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ void store_release(uint32_t* address, uint32_t value) {
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(address), "r"(value) : "memory");
}

__device__ __forceinline__ int64_t nanoseconds() {
  int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time) : : "memory");
  return time;
}

// Programmatic dependent launch: waits until the previous kernel has ended and its writes are visible, and then lets
// the next one start. See cuda/graphs.h.
__device__ __forceinline__ void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns `value`, but hides that from the compiler. What is derived from the result is so worked out where it is used,
// and not ahead of the loop around it, where it would hold registers throughout.
__device__ __forceinline__ int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Rounds two values that f16 can hold.
__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | (static_cast<uint32_t>(pair.y) << 16);
}

// Tensor-core fragments. The whole warp calls each function below. With g = lane / 4 and t = lane % 4, a lane's word of
// an 8 x 8 matrix of f16 holds columns 2t and 2t + 1 of row g.

// Loads four such matrices from shared memory. Lane 8i + r names row r of matrix i.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], const uint16_t* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&words)[4], const uint16_t* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
}

// c += a b^T on the tensor cores. `a` is 16 x 16: top left, bottom left, top right, bottom right. `b` is 8 x 16: left,
// right. `c` is 16 x 8: columns 2t and 2t + 1 of row g, then of row g + 8.
__device__ __forceinline__ void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t left, uint32_t right) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(left), "r"(right));
#else
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[2 * side]), "r"(a[2 * side + 1]), "r"(side == 0 ? left : right));
  }
#endif
}

// c = start + a b^T in signed bytes, with 16 columns, of which a lane's word holds 4t to 4t + 3. `top` is of row g of
// `a`, `bottom` of row g + 8, and `b` of row g. `c` lies as above.
__device__ __forceinline__ void multiply_bytes(uint32_t (&c)[4], uint32_t top, uint32_t bottom, uint32_t b,
                                               uint32_t start) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
               : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
               : "r"(top), "r"(bottom), "r"(b), "r"(start));
#else
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%4, %4};"
                 : "=r"(c[2 * side]), "=r"(c[2 * side + 1])
                 : "r"(side == 0 ? top : bottom), "r"(b), "r"(start));
  }
#endif
}

}  // namespace moraine::cuda
