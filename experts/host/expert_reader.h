#pragma once

#include <array>
#include <deque>
#include <vector>

#include "experts/host/host_cache_layout.h"
#include "io/async/async_io.h"

namespace moraine {

// Equal slots for experts, in one piece of memory. Indices wrap, so it also serves as a ring.
struct SlotArray {
  // One matrix: its bytes in a file, and its place in a slot, which is as far into a sector as it is in the file.
  struct Part {
    const File* file;
    uint64_t offset;
    uint64_t bytes;
    std::byte* memory;
  };
  using Parts = std::array<Part, 3>;

  std::byte* operator[](size_t index) const { return memory + index % slots.count * slots.each; }
  Parts parts(size_t index, const ExpertLayer& layer, int expert) const;

  std::byte* memory = nullptr;
  HostCacheLayout::Slots slots;
};

// Starts a read for each matrix that has bytes.
void start_reads(IoQueue& queue, const SlotArray::Parts& parts, std::deque<PendingRead>& reads);
// Waits for the reads of one expert, which are at the front of `reads`, and removes them. Throws if one failed.
void finish_reads(const SlotArray::Parts& parts, std::deque<PendingRead>& reads);

// Reads a list of experts from the model's files, in order, as far ahead of their use as a ring of slots allows. The
// disk thus stays busy from one layer into the next. One thread at a time calls it.
class ExpertReader {
 public:
  ExpertReader(std::span<const ExpertLayer> layers, IoQueue& queue, SlotArray ring)
      : layers_(layers), queue_(queue), ring_(ring) {}

  void start(std::vector<ExpertId> experts);
  // Waits for the reads that are under way, and starts no more.
  void stop() { start({}); }

  // The experts that have not been taken.
  std::span<const ExpertId> left() const { return std::span(experts_).subspan(taken_); }
  // How many may be held at a time, so that most of the ring stays in flight.
  size_t batch() const { return std::max<size_t>(ring_.slots.count / 4, 1); }
  // Waits for the next expert, which stays valid until release(). If it throws, the reader has stopped.
  SlotArray::Parts take();
  // Frees the slots of all that were taken, and reads on into them.
  void release();

 private:
  SlotArray::Parts parts_of(size_t index) const;

  std::span<const ExpertLayer> layers_;
  IoQueue& queue_;
  SlotArray ring_;
  std::vector<ExpertId> experts_;
  size_t started_ = 0;
  size_t taken_ = 0;
  std::deque<PendingRead> reads_;  // of the experts from `taken_` to `started_`
};

}  // namespace moraine
