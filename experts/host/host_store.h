#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>

#include "experts/host/bulk_copy.h"
#include "experts/host/expert_copy.h"
#include "io/file/mapping.h"

namespace moraine {

class HostCache;

enum class HostMode {
  kPinned,    // an ExpertCopy, registered with the device
  kUnpinned,  // an ExpertCopy that the driver will not register, so experts reach the device through a pinned ring
  kMmap,      // the files, mapped: the kernel pages experts in and out
  kCached,    // as many experts as a budget holds; the others are read from the files once they are routed to
};

constexpr const char* name(HostMode mode) {
  return std::array{"pinned", "unpinned", "mmap", "cached"}[static_cast<size_t>(mode)];
}

constexpr bool is_copy(std::optional<HostMode> mode) {
  return mode == HostMode::kPinned || mode == HostMode::kUnpinned;
}

// In which order a cache hands out a layer's experts, and so in which their results are added.
enum class ExpertOrder {
  kReadyFirst,  // which keeps the CPU busiest while the disk reads
  kAscending,   // which gives the same bits whatever is cached
};

// The RAM of HostMode::kCached.
struct HostCacheBudget {
  uint64_t bytes = 0;  // of its own, which it never gives back
  // The share of each layer's experts that is mapped from the files instead. They are in the page cache for as long as
  // nothing else on the machine needs that RAM, since the other experts are read past it.
  double paged_share = 0;
};

// What kUnpinned means for the user, as the end of a warning.
inline constexpr const char* kWithoutPinning =
    "falling back to unpinned experts, so prompts are slower and the CPU computes every miss of a decode step";

// The routed experts in host memory or on disk, in one of the HostModes. Weights keep the file's own quantised layout,
// which both the CPU and the GPU can read.
//
// It has two readers. The CPU's kernels get addresses from with_experts(), on the mailbox thread, or on the step thread
// if there is no GPU. Experts bound for a GPU are read in place from pinned() or else copied by copy_out(), on the step
// thread.
class HostStore {
 public:
  // least_cache_bytes() is the smallest `cache_bytes` that works. cached_expert_bytes() is how many bytes of experts
  // (in expert_bytes() terms) a cache of `cache_bytes` keeps from one call to the next: none at the smallest.
  static uint64_t least_cache_bytes(std::span<const ExpertLayer> layers);
  static uint64_t cached_expert_bytes(std::span<const ExpertLayer> layers, uint64_t cache_bytes);

  // If `backend` refuses to pin, the mode becomes kUnpinned, and the log says why. Only kCached heeds `budget`. An
  // ExpertCopy is spread over NUMA nodes by `topology`. It is taken from `kept` if that has one, and is otherwise read
  // and left there too. It leaves out the experts `omitted`, which are never asked for.
  HostStore(std::span<const ExpertLayer> layers, HostMode mode, Backend& backend, HostCacheBudget budget = {},
            const cpu::Topology* topology = nullptr, KeptCopy* kept = nullptr, const OmittedExperts& omitted = {});
  ~HostStore();

  HostMode mode() const { return mode_; }
  std::span<const ExpertLayer> layers() const { return layers_; }
  // The layer's table for the CPU: its shape, biases and scales, without addresses.
  const ExpertTable& table(int layer) const { return layers_[layer].shape; }
  // Addresses [count] that the device can read, each matrix aligned to 16 bytes; null unless mode() is kPinned.
  const ExpertAddress* pinned(int layer) const {
    return mode_ == HostMode::kPinned ? addresses_[layer].data() : nullptr;
  }

  // Calls `use` one or more times with addresses [count]. Each expert named in `routes` (any order, repeats and -1
  // allowed) has an address in exactly one call, valid during that call. One thread at a time.
  void with_experts(int layer, std::span<const int32_t> routes, const std::function<void(const ExpertAddress*)>& use,
                    ExpertOrder order = ExpertOrder::kReadyFirst);

  // Copies experts' gate, up and down matrices out, for sending to a GPU. Safe beside with_experts() on another thread,
  // never waits for it to finish computing, and does not disturb the cache: what is absent is read from the file.
  struct Copy {
    int expert;
    std::array<std::byte*, 3> to;

    void add_to(std::vector<ByteCopy>& matrices, const ExpertLayer& layer, const ExpertAddress& from) const;
  };
  void copy_out(int layer, std::span<const Copy> copies, int threads = 1);

  // Between steps, these say what a step is going to ask of with_experts() and of copy_out(), in order, so that a cache
  // can read the files ahead. A wrong guess costs only time. expect_nothing() ends the reading.
  void expect_uses(std::span<const ExpertId> experts);
  void expect_copies(std::span<const ExpertId> experts);
  void expect_nothing();

  // Throws if a model file has changed, so that an expert given out may have been wrong. An ExpertCopy no longer
  // depends on the files.
  void check_files() const;

  // Whole experts read since the start. Safe from any thread.
  uint64_t disk_reads() const;

 private:
  void pin(Backend& backend);
  void map_all();

  HostMode mode_;
  std::vector<ExpertLayer> layers_;
  std::vector<std::vector<float>> extras_;  // by layer: ExpertLayer::read_extras()
  KeptCopy copy_;
  Buffer registration_;
  std::map<const File*, Mapping> mappings_;
  AddressTables addresses_;  // empty for a cache that leaves nothing to the page cache
  std::unique_ptr<HostCache> cache_;
  std::set<const File*> cached_files_;
};

}  // namespace moraine
