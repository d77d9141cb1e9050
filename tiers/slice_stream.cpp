#include "tiers/slice_stream.h"

namespace moraine {

SliceStream::SliceStream(Backend& backend, const BlockFormat& format, DiskQueue& disk)
    : format_(format),
      disk_(disk),
      states_(2 * KvSizes::ring_slices(format), State::kReady),
      ring_(backend, states_.size() * format.largest_slice()) {}

void SliceStream::start(std::vector<Source> sources, std::span<const KvRead> reads) {
  sources_ = std::move(sources);
  reads_ = reads;
  started_ = taken_ = 0;
  recycle();
}

void SliceStream::recycle() {
  for (; started_ < std::min(sources_.size() * reads_.size(), taken_ + states_.size()); ++started_) {
    State& state = states_[started_ % states_.size()];
    state = State::kReading;
    disk_.store().read(sources_[started_ % sources_.size()].disk_slot, reads_[started_ / sources_.size()].cache, 1,
                       buffer(started_),
                       disk_.ticket([&state](bool ok) { state = ok ? State::kReady : State::kFailed; }));
  }
  disk_.poll(false);
}

const std::byte* SliceStream::next() {
  const State& state = states_[taken_ % states_.size()];
  while (state == State::kReading) disk_.poll(true);
  if (state == State::kFailed) throw BlockLost(sources_[taken_ % sources_.size()].index);
  return buffer(taken_++);
}

void SliceStream::stop() {
  while (std::ranges::count(states_, State::kReading) > 0) disk_.poll(true);
  sources_.clear();
}

}  // namespace moraine
