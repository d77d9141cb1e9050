#include "tiers/kv_memory.h"

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"

namespace moraine {

KvMemory::KvMemory(Backend& backend, const BlockFormat& format, const KvSizes& sizes)
    : block_bytes_(format.bytes()), host_(backend, sizes.host_blocks * block_bytes_, "kv.host") {
  if (const size_t blocks = sizes.device_blocks() + sizes.state_blocks(format))
    device_ = backend.allocate(blocks * block_bytes_);
  if (sizes.host_blocks == 0 || host_.pinned()) return;
  const std::string refused = fmt::format("the device refused to pin the {} of kv.host ({})",
                                          format_bytes(sizes.host_blocks * block_bytes_), host_.refusal());
  if (sizes.device_blocks() == 0) fail(Fault::kDoesNotFit, "{}, which it needs while kv.vram is 0", refused);
  log::warning("{}: falling back to pageable copies, which are several times slower", refused);
}

}  // namespace moraine
