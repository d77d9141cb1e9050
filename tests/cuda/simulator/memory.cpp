// The simulated driver's memory: each device's VRAM, and pinned RAM, whose page tables take VRAM on every device.
#include <sys/mman.h>

#include <map>
#include <mutex>

#include "tests/cuda/simulator/driver.h"

using simt::fault_number, simt::has_fault;

namespace {

constexpr size_t kPage = 4096, kMiB = size_t{1} << 20;
constexpr size_t kMostMapped = size_t{4} << 30;
constexpr size_t kLargestRegistration = (size_t{512} << 30) - 1;  // as in driver 580

enum class Kind { kDevice, kMapped, kRegistered };

struct Region {
  Kind kind;
  size_t bytes;
  int device;
};

std::mutex mutex;
std::map<const std::byte*, Region> regions;
std::atomic<size_t> registered = 0;

size_t whole(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

int64_t page_table_bytes(size_t pinned) {
  return static_cast<int64_t>(whole(pinned, kPage) / kPage * fault_number("pin_tax", 8));
}

// Poisoned memory that ends, but for its alignment, at a page that cannot be touched.
cudaError_t allocate(void** memory, size_t bytes, Kind kind) {
  if (const cudaError_t error = simt::device_error(); error != cudaSuccess) return error;
  const std::scoped_lock lock(mutex);
  const bool fits = kind == Kind::kDevice ? std::cmp_less_equal(bytes, simt::free_vram()) : bytes <= kMostMapped;
  if (!fits) return cudaErrorMemoryAllocation;
  const size_t usable = whole(bytes, kPage);
  void* pages = mmap(nullptr, usable + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED || mprotect(pages, usable, PROT_READ | PROT_WRITE) != 0) return cudaErrorMemoryAllocation;
  std::byte* start = static_cast<std::byte*>(std::memset(pages, simt::kPoison, usable)) + usable - whole(bytes, 256);
  regions[start] = {kind, bytes, simt::selected};
  if (kind == Kind::kDevice) simt::devices[simt::selected].allocated += bytes;
  *memory = start;
  return cudaSuccess;
}

cudaError_t release(void* memory, Kind kind) {
  const std::scoped_lock lock(mutex);
  auto* start = static_cast<std::byte*>(memory);
  const auto found = regions.find(start);
  if (found == regions.end() || found->second.kind != kind) simt::die("released memory that was not so allocated");
  const Region region = found->second;
  regions.erase(found);
  if (kind == Kind::kDevice) simt::devices[region.device].allocated -= region.bytes;
  if (kind == Kind::kRegistered) {
    registered -= region.bytes;
  } else {
    munmap(start - reinterpret_cast<uintptr_t>(start) % kPage, whole(region.bytes, kPage) + kPage);
  }
  return cudaSuccess;
}

}  // namespace

size_t simt::total_vram() { return fault_number("vram_mib", 4096) * kMiB; }

int64_t simt::free_vram() {
  const Device& device = devices[selected];
  const size_t room = has_fault("full") ? total_vram() / 64 : total_vram();
  const size_t late = device.graphs > 0 ? fault_number("late_mib", 0) * kMiB : 0;
  return static_cast<int64_t>(room - device.allocated - late) - page_table_bytes(registered);
}

simt::Reach simt::reach_of(const void* memory, size_t bytes) {
  const std::scoped_lock lock(mutex);
  const auto* start = static_cast<const std::byte*>(memory);
  const auto next = regions.upper_bound(start);
  if (next != regions.begin()) {
    const auto& [first, region] = *std::prev(next);
    if (start < first + region.bytes) return start + bytes <= first + region.bytes ? Reach::kKnown : Reach::kTorn;
  }
  return next != regions.end() && next->first < start + bytes ? Reach::kTorn : Reach::kPageable;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (const cudaError_t error = simt::device_error(); error != cudaSuccess) return error;
  *free = std::max<int64_t>(simt::free_vram(), 0);
  *total = simt::total_vram();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return allocate(memory, bytes, Kind::kDevice); }
cudaError_t cudaFree(void* memory) { return release(memory, Kind::kDevice); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return allocate(memory, bytes, Kind::kMapped);
}
cudaError_t cudaFreeHost(void* memory) { return release(memory, Kind::kMapped); }

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  if (const cudaError_t error = simt::device_error(); error != cudaSuccess) return error;
  if (has_fault("no_pinning")) return cudaErrorNotSupported;
  if (bytes > fault_number("largest_pin", kLargestRegistration)) return cudaErrorInvalidValue;
  if (simt::reach_of(memory, bytes) != simt::Reach::kPageable) return cudaErrorInvalidValue;
  const std::scoped_lock lock(mutex);
  if (registered + bytes > fault_number("most_pinned", UINT64_MAX) || page_table_bytes(bytes) > simt::free_vram()) {
    return cudaErrorMemoryAllocation;
  }
  regions[static_cast<std::byte*>(memory)] = {Kind::kRegistered, bytes, simt::selected};
  registered += bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) { return release(memory, Kind::kRegistered); }

cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned /*flags*/) {
  *device = static_cast<std::byte*>(host) + (has_fault("wsl") ? kPage : 0);
  return cudaSuccess;
}
