#include "engine/model_facts.h"

#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "core/error.h"
#include "engine/kv_root.h"
#include "engine/models/model.h"

namespace moraine {

ModelFacts facts_of(const ModelFiles& files, const ModelShape& shape) {
  const BlockKey key = model_key(files);
  ModelFacts facts{.file_name = files.path().filename(),
                   .digest = key.hex(),
                   .trained_context = shape.trained_context,
                   .width = shape.width};
  const auto* pooling = std::get_if<int64_t>(
      files.metadata().find_any(files.metadata().get<std::string>("general.architecture") + ".pooling_type"));
  facts.declares_pooling = pooling != nullptr && *pooling > 0;  // 0 is GGUF's "none"
  std::map<uint32_t, uint64_t> weights_by_type;
  for (const Gguf& shard : files.shards()) {
    facts.file_bytes += shard.file->size();
    if (struct stat status{}; fstat(shard.file->descriptor(), &status) == 0) {
      facts.modified = std::max<int64_t>(facts.modified, status.st_mtime);
    }
    for (const GgufTensor& tensor : shard.tensors) {
      const uint64_t weights =
          std::accumulate(tensor.shape.begin(), tensor.shape.end(), uint64_t{1}, std::multiplies());
      facts.parameters += weights;
      weights_by_type[tensor.type_id] += weights;
    }
  }
  const auto weights = [](const auto& entry) { return entry.second; };
  facts.format = gguf_type_name(std::ranges::max_element(weights_by_type, {}, weights)->first);
  return facts;
}

}  // namespace moraine
