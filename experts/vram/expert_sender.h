#pragma once

#include "core/step_record.h"
#include "experts/host/host_store.h"

namespace moraine {

// Uploads experts from the host store to one GPU, on its side queue.
class ExpertSender {
 public:
  // The size of the pinned ring through which experts pass if the store is not pinned.
  static uint64_t ring_bytes(std::span<const ExpertLayer> layers);

  ExpertSender(std::span<const ExpertLayer> layers, HostStore& store, Backend& backend);

  // Sends `experts` to consecutive slots from `first_slot`. If they pass through the ring, `threads` threads copy them
  // into it, and the call may wait for earlier uploads.
  void send(int layer, std::span<const int> experts, const ExpertSlots& slots, int first_slot, int threads = 1);

  // Whether send() only queues copies, and never waits.
  bool is_direct() const { return store_->mode() == HostMode::kPinned; }
  // What the caller of send() waits for, as the Recorder names it.
  Activity feeding() const {
    return store_->mode() == HostMode::kCached ? Activity::kExpertDisk : Activity::kAwaitLink;
  }

 private:
  void send_pinned(const ExpertAddress* sources, std::span<const int> experts, const ExpertSlots& slots,
                   int first_slot);
  void send_through_ring(int layer, std::span<const int> experts, const ExpertSlots& slots, int first_slot,
                         int threads);

  std::span<const ExpertLayer> layers_;
  HostStore* store_;
  SideQueue* side_;
  uint64_t ring_bytes_;
  Buffer ring_;
  uint64_t used_ = 0;
};

}  // namespace moraine
