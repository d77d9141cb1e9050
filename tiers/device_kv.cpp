#include "tiers/device_kv.h"

#include "core/check.h"

namespace moraine {

DeviceKv::DeviceKv(Spec spec, const KvSizes& sizes, const PinnedPages& host)
    : spec_(std::move(spec)),
      sizes_(sizes),
      host_(host),
      own_blocks_(sizes.device_blocks() - static_cast<int>(spec_.loans.size())),
      state_bytes_(spec_.portion.state_bytes(spec_.format, sizes.context)) {
  MORAINE_CHECK(own_blocks_ >= sizes.own_device_blocks(), "a device borrows {} KV blocks, and the plan allows {}",
                spec_.loans.size(), sizes.borrowed_blocks);
  if (const size_t bytes = own_blocks_ * spec_.portion.block_bytes() + sizes.slots * state_bytes_) {
    memory_ = backend().allocate(bytes);
  }
}

std::byte* DeviceKv::memory_of(int slot) const {
  return slot < own_blocks_ ? memory_.get() + slot * spec_.portion.block_bytes() : spec_.loans[slot - own_blocks_];
}

std::byte* DeviceKv::state_of(int slot) const {
  return memory_.get() + own_blocks_ * spec_.portion.block_bytes() + slot * state_bytes_;
}

std::byte* DeviceKv::address(Place place) const {
  if (place.tier == kHostTier) return host_.data() + place.slot * format().bytes();
  return spec_.portion.block_bytes() == 0 ? nullptr : memory_of(place.slot) + spec_.portion.block_origin();
}

std::byte* DeviceKv::window_address(int slot, int index) const {
  return state_bytes_ == 0 ? nullptr : state_of(slot) + spec_.portion.window_origin(format(), index);
}

State DeviceKv::state(size_t offset) const {
  if (state_bytes_ == 0) return {};
  const ptrdiff_t bytes = spec_.portion.float_origin() + static_cast<ptrdiff_t>(sizeof(float) * offset);
  return {reinterpret_cast<float*>(state_of(0) + bytes), state_bytes_ / sizeof(float)};
}

void DeviceKv::each_run(int slot, const std::function<void(size_t, std::byte*, size_t)>& visit) const {
  if (slot < sizes_.device_blocks()) {
    const KvPortion::Run run = spec_.portion.block_run();
    if (run.bytes > 0) visit(run.in_whole, memory_of(slot), run.bytes);
    return;
  }
  const int pieces = format().state_blocks(sizes_.context);
  const int sequence = (slot - sizes_.device_blocks()) / pieces;
  const int piece = (slot - sizes_.device_blocks()) % pieces;
  for (const KvPortion::Run& run : spec_.portion.state_runs(format(), sizes_.context, piece)) {
    visit(run.in_whole, state_of(sequence) + run.in_portion, run.bytes);
  }
}

void DeviceKv::resize(int slots) const {
  if (!spec_.loans.empty()) spec_.borrow(std::max(slots - own_blocks_, 0));
}

}  // namespace moraine
