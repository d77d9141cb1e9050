#pragma once

#include <map>

#include "core/backend.h"

namespace moraine::cpu {

// An emulated device's bounded memory, and the host memory that it may reach. As with CUDA's portable memory, what one
// device has mapped, every device reaches.
class EmulatedMemory {
 public:
  explicit EmulatedMemory(size_t capacity) : capacity_(capacity) {}

  size_t free_bytes() const { return capacity_ - used_; }

  // Tagged (see kDeviceTag), and full of NaN like memory that nothing has written.
  Buffer allocate(size_t bytes);
  // Counts `bytes` against the capacity without allocating them, for memory that lives elsewhere.
  void charge(size_t bytes);
  // Makes host memory reachable while the result, which also holds `owner`, lives.
  static Buffer map(Buffer owner, size_t bytes);

  // Where the `bytes` at a device address really are. Throws unless the device may reach all of them.
  template <class T>
  T* reach(T* address, size_t bytes) const {
    const void* resolved = resolve(static_cast<const void*>(address), bytes);
    return const_cast<T*>(static_cast<const T*>(resolved));
  }

 private:
  const void* resolve(const void* address, size_t bytes) const;

  size_t capacity_;
  size_t used_ = 0;
  std::multimap<uintptr_t, size_t> ranges_;  // the size of each of its own allocations, by its tagged address
};

}  // namespace moraine::cpu
