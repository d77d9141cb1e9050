#include "tiers/kv_memory.h"

#include "core/log.h"
#include "core/units.h"
#include "tiers/pin_refused.h"

namespace moraine {

KvMemory::KvMemory(const BlockFormat& format, const KvSizes& sizes, std::vector<DeviceKv::Spec> devices)
    : block_bytes_(format.bytes()),
      state_bytes_(format.state().bytes(sizes.context)),
      device_blocks_(sizes.device_blocks()),
      host_(*devices.back().backend, sizes.host_blocks * block_bytes_, "kv.host") {
  for (DeviceKv::Spec& spec : devices) devices_.emplace_back(std::move(spec), sizes, host_);
  if (sizes.host_blocks == 0 || host_.pinned()) return;
  if (sizes.device_blocks() == 0) throw PinRefused(host_.refusal());
  log::warning(
      "the device refused to pin the {} of kv.host ({}): falling back to pageable copies, which are several "
      "times slower",
      format_bytes(sizes.host_blocks * block_bytes_), host_.refusal());
}

size_t KvMemory::used_bytes(int device_slot) const {
  if (device_slot < device_blocks_) return block_bytes_;
  const size_t piece = (device_slot - device_blocks_) % ceil_div(state_bytes_, block_bytes_);
  return std::min(block_bytes_, state_bytes_ - piece * block_bytes_);
}

}  // namespace moraine
