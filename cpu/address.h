#pragma once

#include <cstdint>

namespace moraine::cpu {

// The emulated device's addresses have this bit set, so host code that reads through one faults, as it would with a
// CUDA pointer. Kernels clear the bit from the addresses that they find in tables; the emulated back end clears it from
// all the others. The bit is above any address on x86-64 and aarch64, and below the top byte, which aarch64 ignores.
inline constexpr uintptr_t kDeviceTag = uintptr_t{1} << 54;

template <class T>
[[gnu::always_inline]] inline T* untagged(T* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) & ~kDeviceTag);
}

}  // namespace moraine::cpu
