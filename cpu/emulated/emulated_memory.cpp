#include "cpu/emulated/emulated_memory.h"

#include <cstring>
#include <mutex>

#include "core/error.h"
#include "core/pages.h"
#include "core/units.h"
#include "cpu/address.h"

namespace moraine::cpu {
namespace {

using Ranges = std::multimap<uintptr_t, size_t>;

std::mutex mapped_mutex;
Ranges mapped;  // host memory; guarded by `mapped_mutex`

bool covers(const Ranges& ranges, uintptr_t at, size_t bytes) {
  const auto above = ranges.upper_bound(at);
  return above != ranges.begin() && at + bytes <= std::prev(above)->first + std::prev(above)->second;
}

// A buffer at `address` that calls `leave` and then frees `owner`.
Buffer wrap(Buffer owner, uintptr_t address, std::function<void()> leave) {
  auto release = [before = std::move(leave), held = std::make_shared<Buffer>(std::move(owner))](std::byte*) {
    before();
    held->reset();
  };
  return {reinterpret_cast<std::byte*>(address), std::move(release)};  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

void EmulatedMemory::charge(size_t bytes) {
  if (bytes > free_bytes()) {
    fail(Fault::kDoesNotFit, "the emulated device cannot allocate {}: {} of {} are free", format_bytes(bytes),
         format_bytes(free_bytes()), format_bytes(capacity_));
  }
  used_ += bytes;
}

Buffer EmulatedMemory::allocate(size_t bytes) {
  Buffer pages = allocate_pages(bytes);
  charge(bytes);
  // Only the start of a large buffer is poisoned, so that one which is mostly unused takes no RAM.
  std::memset(pages.get(), 0xff, std::min<size_t>(bytes, 16 * kMiB));
  const uintptr_t address = reinterpret_cast<uintptr_t>(pages.get()) | kDeviceTag;
  return wrap(std::move(pages), address, [this, bytes, range = ranges_.emplace(address, bytes)] {
    ranges_.erase(range);
    used_ -= bytes;
  });
}

Buffer EmulatedMemory::map(Buffer owner, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(owner.get());
  const std::lock_guard lock(mapped_mutex);
  return wrap(std::move(owner), address, [range = mapped.emplace(address, bytes)] {
    const std::lock_guard leaving(mapped_mutex);
    mapped.erase(range);
  });
}

const void* EmulatedMemory::resolve(const void* address, size_t bytes) const {
  if (address == nullptr) return nullptr;
  const auto at = reinterpret_cast<uintptr_t>(address);
  if (covers(ranges_, at, bytes)) return untagged(address);
  const std::lock_guard lock(mapped_mutex);
  if (!covers(mapped, at, bytes)) {
    fail(Fault::kInternal, "the emulated device was given {} bytes at {:#x}, which it cannot reach", bytes, at);
  }
  return address;
}

}  // namespace moraine::cpu
