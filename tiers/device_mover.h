#pragma once

#include <deque>

#include "core/recorder.h"
#include "tiers/disk/disk_queue.h"
#include "tiers/kv_memory.h"
#include "tiers/mover.h"

namespace moraine {

// The Mover of real devices and a disk. Only the step thread calls it. Copies between VRAM and host RAM go on each
// device's main queue, between steps; the pager bounds how many. The disk works while steps run, and reaches VRAM
// through pinned bounce buffers.
class DeviceMover final : public Mover {
 public:
  DeviceMover(const BlockFormat& format, const KvMemory& memory, DiskQueue& disk, Recorder& recorder);
  // Waits for the disk, which may be using the buffers.
  ~DeviceMover() override;

  void start(Copy copy) override;
  std::vector<Completion> poll(bool wait) override;
  void wipe(Place place) override;
  void resize_vram(int slots) override;
  void erase(int disk_slot) override { disk_.store().erase(disk_slot); }
  void touch(int disk_slot) override { disk_.store().touch(disk_slot); }
  void set_ends(int disk_slot, const PromptEnds& ends) override { disk_.store().set_ends(disk_slot, ends); }
  bool take_disk_loss() override { return disk_.is_on() && disk_.store().take_loss(); }
  bool holds(int disk_slot) const override { return disk_.store().holds(disk_slot); }

 private:
  // A copy passes through host memory in two *legs*: the block is first brought to `via`, and then taken from there.
  struct Transfer {
    Copy copy;
    std::byte* via = nullptr;
    bool bounces = false;  // `via` is a bounce buffer, not a slot of the host tier
    bool brought = false;  // the first leg is done, or there is none
  };

  void advance(Transfer transfer);
  void after_leg(Transfer transfer, bool ok);
  void run_device_legs();

  const BlockFormat& format_;
  const KvMemory& memory_;
  DiskQueue& disk_;
  Recorder& recorder_;
  PinnedPages bounce_;
  std::vector<std::byte*> free_bounces_;
  std::deque<Transfer> waiting_;      // for a bounce buffer; reads, which a request waits for, go before writes
  std::vector<Transfer> for_device_;  // legs that poll() will run on the device
  std::vector<Completion> done_;
};

}  // namespace moraine
