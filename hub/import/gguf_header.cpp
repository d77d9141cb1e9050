#include "hub/import/gguf_header.h"

#include <functional>
#include <numeric>

#include "io/gguf/gguf_types.h"

namespace moraine {
namespace {

constexpr gguf::ValueType type_of(bool) { return gguf::kBool; }
constexpr gguf::ValueType type_of(uint8_t) { return gguf::kU8; }
constexpr gguf::ValueType type_of(uint32_t) { return gguf::kU32; }
constexpr gguf::ValueType type_of(int32_t) { return gguf::kI32; }
constexpr gguf::ValueType type_of(float) { return gguf::kF32; }
constexpr gguf::ValueType type_of(std::string_view) { return gguf::kString; }
template <class T>
constexpr gguf::ValueType type_of(const std::vector<T>&) {
  return gguf::kArray;
}

template <class T>
  requires std::is_scalar_v<T>
void put(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void put(std::string& out, std::string_view text) {
  put<uint64_t>(out, text.size());
  out += text;
}

template <class T>
void put(std::string& out, const std::vector<T>& values) {
  put(out, type_of(T{}));
  put<uint64_t>(out, values.size());
  for (const T& value : values) put(out, value);
}

}  // namespace

template <class T>
void GgufHeader::add_key(std::string_view key, const T& value) {
  ++key_count_;
  put(keys_, key);
  put(keys_, type_of(value));
  put(keys_, value);
}

void GgufHeader::add_flag(std::string_view key, bool value) { add_key(key, value); }
void GgufHeader::add_count(std::string_view key, int64_t value) { add_key(key, static_cast<uint32_t>(value)); }
void GgufHeader::add_integer(std::string_view key, int32_t value) { add_key(key, value); }
void GgufHeader::add_real(std::string_view key, double value) { add_key(key, static_cast<float>(value)); }
void GgufHeader::add_text(std::string_view key, std::string_view value) { add_key(key, value); }
void GgufHeader::add_list(std::string_view key, const std::vector<uint8_t>& values) { add_key(key, values); }
void GgufHeader::add_list(std::string_view key, const std::vector<int32_t>& values) { add_key(key, values); }
void GgufHeader::add_list(std::string_view key, const std::vector<float>& values) { add_key(key, values); }
void GgufHeader::add_list(std::string_view key, const std::vector<std::string>& values) { add_key(key, values); }

void GgufHeader::add_tensor(std::string_view name, std::span<const int64_t> shape, DType type) {
  ++tensor_count_;
  put(tensors_, name);
  put<uint32_t>(tensors_, shape.size());
  for (auto size = shape.rbegin(); size != shape.rend(); ++size) put(tensors_, *size);
  put<uint32_t>(tensors_, info(type).gguf_id);
  put(tensors_, weight_bytes_);
  const int64_t weights = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  weight_bytes_ += round_up<uint64_t>(bytes_of(type, weights), kAlignment);
}

std::string GgufHeader::bytes() const {
  std::string out = "GGUF";
  put<uint32_t>(out, 3);
  put(out, tensor_count_);
  put(out, key_count_);
  out.append(keys_).append(tensors_);
  out.resize(round_up<uint64_t>(out.size(), kAlignment));
  return out;
}

}  // namespace moraine
