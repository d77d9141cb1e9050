#include "experts/host/expert_reader.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace moraine {

SlotArray::Parts SlotArray::parts(size_t index, const ExpertLayer& layer, int expert) const {
  std::byte* next = (*this)[index];
  Parts result{};
  std::ranges::transform(layer.extents(expert), result.begin(), [&](const ExpertLayer::Extent& extent) {
    const uint64_t offset = extent.tensor->offset + extent.offset;
    std::byte* sectors = std::exchange(next, next + HostCacheLayout::matrix_room(extent.bytes));
    return Part{extent.tensor->file, offset, extent.bytes, sectors + PendingRead::lead(offset)};
  });
  return result;
}

void start_reads(IoQueue& queue, const SlotArray::Parts& parts, std::deque<PendingRead>& reads) {
  for (const auto& [file, offset, bytes, memory] : parts) {
    if (bytes > 0) reads.emplace_back(queue, *file, offset, bytes, memory - PendingRead::lead(offset));
  }
}

void finish_reads(const SlotArray::Parts& parts, std::deque<PendingRead>& reads) {
  for (const SlotArray::Part& part : parts) {
    if (part.bytes == 0) continue;
    reads.front().get();
    reads.pop_front();
  }
}

SlotArray::Parts ExpertReader::parts_of(size_t index) const {
  return ring_.parts(index, layers_[experts_[index].layer], experts_[index].expert);
}

void ExpertReader::start(std::vector<ExpertId> experts) {
  reads_.clear();
  experts_ = std::move(experts);
  started_ = taken_ = 0;
  release();
}

SlotArray::Parts ExpertReader::take() {
  MORAINE_CHECK(taken_ < started_, "expert {} of {} is taken before its read began", taken_, experts_.size());
  const SlotArray::Parts parts = parts_of(taken_++);
  try {
    finish_reads(parts, reads_);
  } catch (...) {
    stop();
    throw;
  }
  return parts;
}

void ExpertReader::release() {
  for (; started_ < std::min(experts_.size(), taken_ + ring_.slots.count); ++started_) {
    start_reads(queue_, parts_of(started_), reads_);
  }
}

}  // namespace moraine
