#pragma once

#include <deque>

#include "tiers/device_kv.h"

namespace moraine {

// Owns the memory of the VRAM and host tiers, and of the running sequences' states. All of it is allocated at start.
class KvMemory {
 public:
  // `devices` are those that run layers, in that order.
  KvMemory(const BlockFormat& format, const KvSizes& sizes, std::vector<DeviceKv::Spec> devices);
  KvMemory(const BlockFormat& format, const KvSizes& sizes, Backend& backend)
      : KvMemory(format, sizes, {{&backend, format, KvPortion(format)}}) {}

  const std::deque<DeviceKv>& devices() const { return devices_; }
  std::byte* on_host(int slot) const { return host_.data() + slot * block_bytes_; }
  bool host_is_mapped() const { return host_.pinned(); }
  // The bytes of a block in the device's slot that are in use: all, except in the last piece of a state.
  size_t used_bytes(int device_slot) const;

 private:
  size_t block_bytes_;
  size_t state_bytes_;
  int device_blocks_;
  PinnedPages host_;
  std::deque<DeviceKv> devices_;
};

}  // namespace moraine
