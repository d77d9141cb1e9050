#include "engine/kv_root.h"

#include <array>

namespace moraine {

BlockKey model_key(const ModelFiles& files) {
  BlockKey key;
  for (const Gguf& shard : files.shards()) {
    std::vector<std::byte> header(shard.header_bytes);
    shard.file->read(0, header);
    key = chain(chain(key, header), std::as_bytes(std::span(shard.file->identity())));
  }
  return key;
}

BlockKey kv_root(const BlockKey& model, int revision, const BlockFormat& format) {
  const std::array<uint64_t, 5> layout = {
      static_cast<uint64_t>(revision), static_cast<uint64_t>(info(format.layout(0).type).gguf_id),
      static_cast<uint64_t>(format.tokens()), format.bytes(), format.state().bytes(1 << 30)};
  return chain(model, std::as_bytes(std::span(layout)));
}

}  // namespace moraine
