#include "hub/import/safetensors.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/units.h"
#include "io/json_field.h"

namespace moraine {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kLongestHeader = 32 * kMiB;  // room for 200,000 tensors
constexpr size_t kTellingBytes = 32;

// Where the weights begin, judging by the file's first kTellingBytes.
uint64_t data_start(std::string_view start, uint64_t file_bytes, const std::string& source) {
  if (start.starts_with("version https://git-lfs")) {
    bad_input("{} is a Git LFS pointer, not the weights: run 'git lfs pull' or download the file itself", source);
  }
  if (start.size() <= kLengthBytes || start[kLengthBytes] != '{') bad_input("{} is not a safetensors file", source);
  const auto length = load<uint64_t, 1>(start.data());
  if (length > kLongestHeader) {
    bad_input("{} has a header of {} bytes, above the limit of {}", source, length, format_bytes(kLongestHeader));
  }
  if (kLengthBytes + length > file_bytes) bad_input("{} ends within its header: it is truncated or damaged", source);
  return kLengthBytes + length;
}

DType read_type(const Field& node) {
  const auto* type = std::ranges::find(kDTypes, node.text(), &DTypeInfo::name);
  // FP8 weights mean nothing without their scales, which an import does not read.
  const bool is_plain = type != kDTypes.end() && !is_quantised(type->type) && type->type != DType::kF8_E4M3;
  if (!is_plain) node.refuse("only F32, F16 and BF16 weights can be imported");
  return type->type;
}

// Old checkpoints of BERT hold the numbers 0, 1, 2 and so on as a tensor of I64, which is no weight.
bool is_position_ids(std::string_view name) { return name.ends_with("embeddings.position_ids"); }

Safetensor read_entry(const std::string& name, const Field& entry, uint64_t first_byte) {
  Safetensor tensor{.name = name, .bytes = sizeof(int64_t)};
  if (!is_position_ids(name) || !entry["dtype"].is("I64")) {
    tensor.type = read_type(entry["dtype"]);
    tensor.bytes = info(tensor.type).block_bytes;
  }
  const Field shape = entry["shape"], offsets = entry["data_offsets"];
  if (!shape) shape.refuse("expected a list");
  for (const Field& size : shape.items_or_none()) {
    tensor.shape.push_back(size.integer64(0, INT64_MAX));
    if (__builtin_mul_overflow(tensor.bytes, tensor.shape.back(), &tensor.bytes)) shape.refuse("no file is so large");
  }
  const std::vector<Field> ends = offsets.items_or_none();
  if (ends.size() != 2) offsets.refuse("expected a start and an end");
  const int64_t begin = ends[0].integer64(0, INT64_MAX);
  if (static_cast<uint64_t>(ends[1].integer64(begin, INT64_MAX) - begin) != tensor.bytes) {
    offsets.refuse(fmt::format("the shape and type need {} bytes", tensor.bytes));
  }
  tensor.offset = first_byte + begin;
  return tensor;
}

std::vector<Safetensor> read_header(const File& file) {
  const std::string source = quote(file.path().native());
  const auto first = [&](uint64_t bytes) {
    std::string start(bytes, '\0');
    file.read(0, std::as_writable_bytes(std::span(start)));
    return start;
  };
  const uint64_t bytes = data_start(first(std::min<uint64_t>(kTellingBytes, file.size())), file.size(), source);
  return parse_safetensors(first(bytes), file.size(), source);
}

std::set<std::string> shard_names(const fs::path& folder) {
  constexpr const char* kOnlyName = "model.safetensors";
  if (std::error_code error; exists(symlink_status(folder / kOnlyName, error))) return {kOnlyName};
  const Field index = Field::read_if_present(folder / SafetensorsFolder::kIndexName);
  if (!index) bad_input("{} holds neither {} nor {}", quote(folder.native()), kOnlyName, SafetensorsFolder::kIndexName);
  std::set<std::string> names;
  index["weight_map"].each_member([&](const std::string&, const Field& shard) {
    const std::string& name = *names.insert(shard.text()).first;
    if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      shard.refuse("expected the name of a file in the same folder");
    }
  });
  if (names.empty()) index["weight_map"].refuse("expected the file of each tensor");
  return names;
}

}  // namespace

std::vector<Safetensor> parse_safetensors(std::string_view start, uint64_t file_bytes, const std::string& source) {
  uint64_t end = data_start(start, std::min<uint64_t>(file_bytes, start.size()), source);
  std::vector<Safetensor> tensors;
  Field::parse(start.substr(kLengthBytes, end - kLengthBytes), source)
      .each_member([&](const std::string& name, const Field& entry) {
        if (name != "__metadata__") tensors.push_back(read_entry(name, entry, end));
      });
  std::ranges::sort(tensors, {}, [](const Safetensor& tensor) { return std::pair(tensor.offset, tensor.bytes); });
  for (const Safetensor& tensor : tensors) {
    if (tensor.offset != end) {
      bad_input("{}: tensor {} {}: the file is damaged", source, quote(tensor.name),
                tensor.offset < end ? "overlaps another" : "follows bytes that belong to none");
    }
    if (tensor.bytes > file_bytes - end) {
      bad_input("{}: tensor {} runs past the end of the file ({} bytes): it is truncated or damaged", source,
                quote(tensor.name), file_bytes);
    }
    end += tensor.bytes;
  }
  if (end != file_bytes) bad_input("{} has {} bytes after its last tensor: it is damaged", source, file_bytes - end);
  std::erase_if(tensors, [](const Safetensor& tensor) { return is_position_ids(tensor.name); });
  return tensors;
}

SafetensorsFolder::SafetensorsFolder(fs::path folder) : path(std::move(folder)) {
  for (const std::string& name : shard_names(path)) {
    const File& file = *files.emplace_back(std::make_unique<File>(path / name, false));
    for (Safetensor& tensor : read_header(file)) {
      tensor.file = &file;
      if (const auto [other, added] = tensors.emplace(tensor.name, tensor); !added) {
        bad_input("tensor {} is in both {} and {}", quote(tensor.name), quote(other->second.file->path().native()),
                  quote(file.path().native()));
      }
    }
  }
}

}  // namespace moraine
