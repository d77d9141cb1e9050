#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"

namespace moraine {

// Builds what precedes the weights in a GGUF file, version 3. Numbers have the widths that llama.cpp insists on.
class GgufHeader {
 public:
  static constexpr uint64_t kAlignment = 32;  // each tensor is followed by zeros up to a multiple of this

  void add_flag(std::string_view key, bool value);
  void add_count(std::string_view key, int64_t value);
  void add_integer(std::string_view key, int32_t value);
  void add_real(std::string_view key, double value);
  void add_text(std::string_view key, std::string_view value);
  void add_list(std::string_view key, const std::vector<uint8_t>& values);
  void add_list(std::string_view key, const std::vector<int32_t>& values);
  void add_list(std::string_view key, const std::vector<float>& values);
  void add_list(std::string_view key, const std::vector<std::string>& values);

  // In the order of their weights. `shape` has the row length last.
  void add_tensor(std::string_view name, std::span<const int64_t> shape, DType type);

  std::string bytes() const;
  uint64_t weight_bytes() const { return weight_bytes_; }

 private:
  template <class T>
  void add_key(std::string_view key, const T& value);

  std::string keys_, tensors_;
  uint64_t key_count_ = 0, tensor_count_ = 0, weight_bytes_ = 0;
};

}  // namespace moraine
