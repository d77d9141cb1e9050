#pragma once

// The layer between the SIMD kernels and an instruction set. This folder is compiled once for each of AVX2, AVX-512
// with VNNI, and NEON with dot products, each time in its own namespace, MORAINE_ISA. The tests compile it once more
// over SIMDe, so that a machine without AVX-512 can run that code. MORAINE_512 is defined in the two 512-bit builds,
// and MORAINE_NEON in the NEON one.
//
// A *lane* is 32 bits, and a vector has kLanes of them: 4, 8 or 16. A *quad* is four lanes. Floats8, Ints8 and Words8
// have eight lanes at any width, one for each run of a span. Plain arithmetic uses the operators; only what those
// cannot express is in the layer. x86_isa.h describes each function, and neon_isa.h only what differs.

#include "core/host_device.h"

#define MORAINE_INLINE [[gnu::always_inline]] inline

namespace moraine::cpu::MORAINE_ISA {

// Loads at any alignment.
template <class Vector>
MORAINE_INLINE Vector read(const void* at) {
  Vector value;
  __builtin_memcpy(&value, at, sizeof value);
  return value;
}

template <class Vector>
MORAINE_INLINE void write(void* at, Vector value) {
  __builtin_memcpy(at, &value, sizeof value);
}

template <class Vector>
struct LowAndHigh {
  Vector low;
  Vector high;
};

}  // namespace moraine::cpu::MORAINE_ISA

#ifdef __aarch64__
#define MORAINE_NEON
#include "cpu/simd/neon_isa.h"
#else
#include "cpu/simd/x86_isa.h"
#endif
