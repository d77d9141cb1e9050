#pragma once

#include "tiers/device_mover.h"
#include "tiers/kv_store.h"
#include "tiers/kv_view.h"

namespace moraine {

// The three-tier KV store, put together. The scheduler talks to `store`, and a step to `view`.
struct TieredKv {
  // `disk_store` is null if that tier is off, and outlives this. `root` is the key that it was opened with.
  TieredKv(Backend& backend, BlockFormat block_format, const KvSizes& tier_sizes, const BlockKey& root,
           DiskStore* disk_store, Recorder& recorder, HostAttention::Cpu cpu, const OpLimits& limits)
      : format(std::move(block_format)),
        sizes(tier_sizes),
        memory(backend, format, sizes),
        disk(disk_store),
        mover(backend, format, memory, disk, recorder),
        store(format, sizes, root, mover,
              disk_store != nullptr ? disk_store->take_inventory() : std::vector<DiskStore::Stored>{},
              memory.host_is_mapped()),
        host_attention(backend.info().kind != DeviceKind::kCpu && sizes.host_blocks > 0 && format.shareable_bytes() > 0
                           ? std::make_unique<HostAttention>(backend, format, memory, recorder, cpu, limits)
                           : nullptr),
        view(backend, format, sizes, memory, disk, recorder, host_attention.get()) {}

  const BlockFormat format;
  const KvSizes sizes;
  KvMemory memory;
  DiskQueue disk;
  DeviceMover mover;
  KvStore store;
  std::unique_ptr<HostAttention> host_attention;  // null if no step could use it
  KvView view;
};

}  // namespace moraine
