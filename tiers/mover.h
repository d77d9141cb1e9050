#pragma once

#include "tiers/block.h"
#include "tiers/disk/disk_store.h"

namespace moraine {

// Copies blocks between slots for the Pager. Copies may finish in any order, and any may fail. DeviceMover is the real
// one.
class Mover {
 public:
  struct Copy {
    uint64_t ticket = 0;
    Place from;
    Place to;
    BlockRecord record;  // when `to` is the disk
  };
  using Completion = DiskStore::Completion;

  virtual ~Mover() = default;

  // Queues a copy, and returns at once. Nothing else may change either slot until the copy's ticket completes.
  virtual void start(Copy copy) = 0;
  // Moves copies along, and returns those that ended: with `wait`, at least one, unless none is under way. If it
  // throws, because the device failed, the copies that this affected complete later as failures.
  virtual std::vector<Completion> poll(bool wait) = 0;

  // Zeroes a slot in memory that no copy is using. Never throws.
  virtual void wipe(Place place) = 0;

  // From now on only the first `slots` of the VRAM tier are used. See KvSizes::borrowed_blocks. Never throws.
  virtual void resize_vram(int slots) = 0;

  // See DiskStore.
  virtual void erase(int disk_slot) = 0;
  virtual void touch(int disk_slot) = 0;
  virtual void set_ends(int disk_slot, const PromptEnds& ends) = 0;
  virtual bool take_disk_loss() = 0;
  virtual bool holds(int disk_slot) const = 0;
};

}  // namespace moraine
