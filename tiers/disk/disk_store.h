#pragma once

#include <climits>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/async/async_io.h"
#include "tiers/disk/block_record.h"
#include "tiers/disk/shared_folder.h"
#include "tiers/format/block_format.h"

namespace moraine {

// The disk tier of the KV cache: numbered slots of one block each, which survive a restart, in files that one process
// locks. It decides nothing: the caller picks slots and victims. Every read is checked against a checksum, so a torn,
// stale or damaged block is never returned as good.
//
// A *slot* is the caller's number for a block. The store maps it to a *cell*, a place in the files. Transfers are
// asynchronous: each carries a *ticket* of the caller's choice, which poll() returns when it has ended.
//
// One thread at a time calls it, which while serving is the step thread. After opening, only poll(true) and the
// destructor wait for the disk; threads of the store's own do the rest.
class DiskStore {
 public:
  struct Options {
    std::filesystem::path folder;
    uint64_t capacity = 0;  // bytes for all of the tier's files, with indexes and other models' blocks
    std::string io = "auto";
    BlockKey root;
    std::string model_name;  // for listings
    // Stands between the store and the queue that moves its blocks, so that tests can inject faults.
    std::function<std::unique_ptr<IoQueue>(std::unique_ptr<IoQueue>)> wrap_io;
    // An automatic capacity deletes nothing at opening, and comes on top of what was stored under an explicit one. So
    // the store may have more slots than `capacity` gives, up to `most_slots`. Opening fails if it holds more blocks
    // than that.
    bool automatic = false;
    int most_slots = INT_MAX;
    // For the stores of several models that one process has open in the same folder.
    std::shared_ptr<disk::SharedFolder> shared;
  };
  struct Stored {
    int slot;
    BlockRecord record;
    uint64_t sequence;  // larger for a block that was written or touched later
  };
  struct Completion {
    uint64_t ticket;
    bool ok;
  };

  // For the planner; they touch no file. `capacity_for` is the least capacity that gives so many slots.
  static int slots_in(uint64_t capacity, const BlockFormat& format);
  static uint64_t capacity_for(int slots, const BlockFormat& format);

  // Throws an Error that names the cause if the folder cannot be used, as when another process holds it.
  DiskStore(const Options& options, const BlockFormat& format);
  // Waits for what is in flight.
  ~DiskStore();

  // At least `slots_in` the capacity.
  int slots() const;
  // "io_uring" or "threads".
  std::string_view io() const;
  // The sound records that were there at opening, for this root. Callable once.
  std::vector<Stored> take_inventory();

  // These start a transfer, which needs no further call, and return at once; any number may be started. Memory is
  // aligned to 4096 bytes and is left alone until `ticket` completes. A slot is not written or erased while another
  // transfer of it is in flight.
  //
  // A slot's old record is void from the start of a write, and the new one stands only once it is whole.
  void write(int slot, const BlockRecord& record, const std::byte* block, uint64_t ticket);
  // Reads the slices of layers [first, first + count), with their padding, and verifies them. Transient failures are
  // retried. A failed read leaves the slot as it is.
  void read(int slot, int first_layer, int layer_count, std::byte* out, uint64_t ticket);

  void erase(int slot);
  // Notes a hit, so that recency outlives a restart. Cheap, and may be lost in a crash.
  void touch(int slot);
  // Replaces the prompt ends in the record of a slot that holds a block.
  void set_ends(int slot, const PromptEnds& ends);

  // Whether the files have been removed or replaced since the last call. The store then starts new ones, and the slots
  // that were written before hold nothing.
  bool take_loss();
  bool holds(int slot) const;

  // Returns what has completed. With `wait`, that is at least one transfer, unless none is in flight.
  std::vector<Completion> poll(bool wait);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace moraine
