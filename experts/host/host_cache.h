#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "experts/host/expert_reader.h"
#include "experts/host/host_cache_policy.h"
#include "experts/host/host_store.h"
#include "io/async/async_io.h"

namespace moraine {

// HostMode::kCached: a cache of experts in RAM, within a budget, filled from the model's files. HostStore describes the
// calls and their threads, and HostCacheLayout the kinds of slot.
class HostCache {
 public:
  // `layers` must outlive the cache. Throws Fault::kDoesNotFit if `budget` is below HostStore::least_cache_bytes().
  // If the budget leaves a share to the page cache, `mapped` has every expert's place in the files, and outlives it
  // too.
  HostCache(std::span<const ExpertLayer> layers, HostCacheBudget budget, std::unique_ptr<IoQueue> queue,
            std::span<const std::vector<ExpertAddress>> mapped = {});

  void with_experts(int layer, std::span<const int32_t> routes, const std::function<void(const ExpertAddress*)>& use,
                    ExpertOrder order = ExpertOrder::kReadyFirst);
  void copy_out(int layer, std::span<const HostStore::Copy> copies, int threads = 1);
  void expect_uses(std::span<const ExpertId> experts);
  void expect_copies(std::span<const ExpertId> experts);
  void expect_nothing();
  uint64_t disk_reads() const { return disk_reads_; }

 private:
  struct Layer {
    const ExpertLayer& source;
    SlotArray kept;
    HostCachePolicy policy;
  };
  // An expert that copy_out() is going to be asked for. If it is cached, it is lent, and so stays until then.
  struct ExpectedCopy {
    ExpertId id;
    int slot;
  };

  using Use = std::function<void(const ExpertAddress*)>;

  bool is_read_ahead(int layer);
  void use_read_ahead(int layer, const Use& use);
  void read_and_use(int layer, const Use& use, ExpertOrder order);
  ExpertAddress address_of(int layer, HostCachePolicy::Place hit) const;
  void plan_copies(std::span<const ExpertId> experts);
  void forget_copies(size_t count);

  Buffer memory_;
  std::span<const std::vector<ExpertAddress>> mapped_;
  std::unique_ptr<IoQueue> queue_;
  std::vector<Layer> layers_;
  std::mutex policy_mutex_;  // never held during a read, a copy or a callback
  std::atomic<uint64_t> disk_reads_ = 0;

  // Only with_experts() uses these, so they need no lock.
  SlotArray transit_;
  std::optional<ExpertReader> uses_;  // over the transit slots, while experts are expected
  HostCachePolicy::Visit visit_;
  std::vector<ExpertAddress> addresses_;

  std::mutex copy_mutex_;               // guards these, which only copy_out() uses
  std::optional<ExpertReader> copies_;  // over the bounce slots
  std::deque<ExpectedCopy> expected_;
};

}  // namespace moraine
