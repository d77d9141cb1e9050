#include "tiers/kv_memory.h"

#include "core/log.h"
#include "core/units.h"
#include "tiers/pin_refused.h"

namespace moraine {

KvMemory::KvMemory(Backend& backend, const BlockFormat& format, const KvSizes& sizes)
    : block_bytes_(format.bytes()), host_(backend, sizes.host_blocks * block_bytes_, "kv.host") {
  if (const size_t blocks = sizes.device_blocks() + sizes.state_blocks(format))
    device_ = backend.allocate(blocks * block_bytes_);
  if (sizes.host_blocks == 0 || host_.pinned()) return;
  if (sizes.device_blocks() == 0) throw PinRefused(host_.refusal());
  log::warning(
      "the device refused to pin the {} of kv.host ({}): falling back to pageable copies, which are several "
      "times slower",
      format_bytes(sizes.host_blocks * block_bytes_), host_.refusal());
}

}  // namespace moraine
