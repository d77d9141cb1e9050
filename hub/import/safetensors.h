#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "io/file/file.h"

namespace moraine {

struct Safetensor {
  std::string name;
  DType type = DType::kF32;    // F32, F16 or BF16
  std::vector<int64_t> shape;  // the row length last
  uint64_t offset = 0;         // from the start of the file
  uint64_t bytes = 0;
  const File* file = nullptr;
};

// The tensors of a file of `file_bytes` bytes that begins with `start`, which holds at least its header. Between them
// they cover the rest of the file exactly, but that BERT's `position_ids` is left out. `source` names the file in
// errors.
std::vector<Safetensor> parse_safetensors(std::string_view start, uint64_t file_bytes, const std::string& source);

// The weights in a folder: model.safetensors, or else the shards that its index names. Only headers are read.
struct SafetensorsFolder {
  static constexpr std::string_view kIndexName = "model.safetensors.index.json";

  explicit SafetensorsFolder(std::filesystem::path folder);

  std::filesystem::path path;
  std::vector<std::unique_ptr<File>> files;
  std::map<std::string, Safetensor> tensors;
};

}  // namespace moraine
