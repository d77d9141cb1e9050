#pragma once

#include <cstdint>
#include <string>

namespace moraine {

class ModelFiles;
struct ModelShape;

// What listings of models show.
struct ModelFacts {
  std::string file_name;  // of the first shard
  std::string format;     // the type that holds the most weights, such as "Q4_K"
  std::string digest;     // 32 hexadecimal digits that change when a file does
  int64_t modified = 0;   // seconds since 1970
  uint64_t file_bytes = 0;
  uint64_t parameters = 0;
  int trained_context = 0;
  int width = 0;                  // of an embedding
  bool declares_pooling = false;  // the file says how to pool hidden states, so it was trained to embed
};

ModelFacts facts_of(const ModelFiles& files, const ModelShape& shape);

}  // namespace moraine
