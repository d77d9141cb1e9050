#pragma once

#include <functional>
#include <vector>

#include "core/ops/recurrence.h"
#include "core/pinned_pages.h"
#include "tiers/format/kv_sizes.h"

namespace moraine {

// One device's portion of the VRAM tier and of the running sequences' states, and the addresses by which its ops reach
// blocks. Every device has every slot of the tier. The first slots are in memory of its own, and the others in memory
// that it borrows from the expert cache while they are in use.
class DeviceKv {
 public:
  struct Spec {
    Backend* backend = nullptr;
    BlockFormat format;  // with the reads of this device's layers
    KvPortion portion;
    std::vector<std::byte*> loans;    // the memory of the tier's last slots
    std::function<void(int)> borrow;  // says how many of `loans` are in use from now on
  };

  DeviceKv(Spec spec, const KvSizes& sizes, const PinnedPages& host);

  Backend& backend() const { return *spec_.backend; }
  const BlockFormat& format() const { return spec_.format; }
  // Whether the host tier is pinned, so that the device can read it in place.
  bool host_is_mapped() const { return host_.pinned(); }

  // For block tables: the address to which a KvLayout's offset is added. Only this portion's slices are there.
  std::byte* address(Place place) const;
  std::byte* window_address(int slot, int index) const;
  // The running sequences' recurrent state, from `offset` floats into a whole one.
  State state(size_t offset) const;

  // Calls `visit` for this device's bytes of a slot of the VRAM tier, or of a piece of state (see KvSizes::state_of),
  // with their offset in the whole block.
  void each_run(int slot, const std::function<void(size_t offset, std::byte* device, size_t bytes)>& visit) const;

  // From now on, only the tier's first `slots` are in use.
  void resize(int slots) const;

 private:
  std::byte* memory_of(int slot) const;
  std::byte* state_of(int slot) const;

  const Spec spec_;
  const KvSizes sizes_;
  const PinnedPages& host_;
  const int own_blocks_;
  const size_t state_bytes_;
  Buffer memory_;  // its own blocks, and then the states
};

}  // namespace moraine
