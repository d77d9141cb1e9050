#pragma once

#include <deque>
#include <memory>

#include "tiers/device_mover.h"
#include "tiers/kv_store.h"
#include "tiers/kv_view.h"

namespace moraine {

// The three-tier KV store, put together. The scheduler talks to `store`, and a step to each device's view.
struct TieredKv {
  struct OnDevice {
    OnDevice(const DeviceKv& memory, const KvSizes& sizes, DiskQueue& disk, Recorder& recorder, HostAttention::Cpu cpu,
             const OpLimits& limits)
        : host_attention(memory.backend().info().kind != DeviceKind::kCpu && sizes.host_blocks > 0 &&
                                 memory.format().shareable_bytes() > 0
                             ? std::make_unique<HostAttention>(memory, recorder, cpu, limits)
                             : nullptr),
          view(memory, sizes, disk, recorder, host_attention.get()) {}

    std::unique_ptr<HostAttention> host_attention;  // null if no step could use it
    KvView view;
  };

  // `disk_store` is null if that tier is off, and outlives this. `root` is the key that it was opened with. Each of
  // `specs` has a recorder.
  TieredKv(BlockFormat block_format, const KvSizes& sizes, const BlockKey& root, DiskStore* disk_store,
           std::vector<DeviceKv::Spec> specs, std::span<Recorder* const> recorders, HostAttention::Cpu cpu,
           const OpLimits& limits)
      : format(std::move(block_format)),
        memory(format, sizes, std::move(specs)),
        disk(disk_store),
        mover(format, memory, disk, *recorders.back()),
        store(format, sizes, root, mover,
              disk_store != nullptr ? disk_store->take_inventory() : std::vector<DiskStore::Stored>{},
              memory.host_is_mapped()) {
    for (const DeviceKv& device : memory.devices()) {
      devices.emplace_back(device, sizes, disk, *recorders[devices.size()], cpu, limits);
    }
  }

  const BlockFormat format;
  KvMemory memory;
  DiskQueue disk;
  DeviceMover mover;
  KvStore store;
  std::deque<OnDevice> devices;
};

}  // namespace moraine
