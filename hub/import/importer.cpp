#include "hub/import/importer.h"

#include <algorithm>

#include "core/error.h"
#include "core/progress.h"
#include "core/units.h"
#include "hub/import/checkpoint_text.h"
#include "hub/import/draft_file.h"
#include "hub/import/encode.h"
#include "hub/import/encoder_text.h"
#include "hub/import/sentence_modules.h"
#include "hub/import/tensor_map.h"
#include "io/file/file.h"

namespace moraine {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfigName = "config.json";

// Converts tensors a few rows at a time, so that its buffers stay in the processor's cache.
class TensorWriter {
 public:
  explicit TensorWriter(DraftFile& out) : out_(out) {}

  void write(const MappedTensor& tensor) {
    constexpr int64_t kWeightsAtOnce = 1 << 17;
    const int64_t width = tensor.shape.back(), step = ceil_div(kWeightsAtOnce, width);
    uint64_t written = 0;
    for (const auto& [source, first, count] : tensor.parts) {
      for (int64_t done = 0; done < count; done += step) {
        read_rows(tensor, *source, first + done, std::min(step, count - done));
        bytes_.resize(bytes_of(tensor.type, std::ssize(weights_)));
        if (!encode(tensor.type, weights_, bytes_.data())) {
          bad_input("{}: tensor {} holds a weight that is not finite, or is too large for {}",
                    quote(source->file->path().native()), quote(source->name), info(tensor.type).name);
        }
        written += append(bytes_);
      }
    }
    pad(written);
  }

  void write(std::span<const float> values) { pad(append(std::as_bytes(values))); }

 private:
  void read_rows(const MappedTensor& tensor, const Safetensor& source, int64_t first, int64_t count) {
    const size_t row_bytes = bytes_of(source.type, tensor.shape.back());
    stored_.resize(count * row_bytes);
    if (const int64_t head = tensor.interleaved_head; head == 0) {
      source.file->read(source.offset + first * row_bytes, stored_);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t place = (first + i) % head;
        const int64_t row = first + i - place + place % 2 * (head / 2) + place / 2;
        source.file->read(source.offset + row * row_bytes, std::span(stored_).subspan(i * row_bytes, row_bytes));
      }
    }
    weights_.resize(count * tensor.shape.back());
    decode(source.type, stored_.data(), std::ssize(weights_), weights_.data());
  }

  uint64_t append(std::span<const std::byte> bytes) {
    out_.append(bytes);
    LoadProgress::advance(bytes.size());
    return bytes.size();
  }

  void pad(uint64_t written) { append(std::vector<std::byte>(round_up(written, GgufHeader::kAlignment) - written)); }

  DraftFile& out_;
  std::vector<std::byte> stored_, bytes_;
  std::vector<float> weights_;
};

// Encoders are small, and their vectors are stored and compared for long, so they are not quantised unasked.
DType default_type_for(const Field& config_json) {
  return EncoderConfig::is_encoder(config_json) ? DType::kF16 : DType::kQ8_0;
}

void describe_file(GgufHeader& header, std::string_view architecture, std::string_view name, DType matrix_type) {
  header.add_text("general.architecture", architecture);
  header.add_text("general.type", "model");
  header.add_text("general.name", name);
  header.add_count("general.file_type", matrix_type == DType::kQ8_0 ? 7 : matrix_type == DType::kF16 ? 1 : 32);
  header.add_count("general.quantization_version", 2);
}

// A checkpoint, read as far as the weights, and the header of its GGUF file.
struct Conversion {
  Conversion(const fs::path& folder, std::string_view name, std::optional<DType> wanted_type) {
    const Field config_json = Field::read(folder / kConfigName);
    const DType matrix_type = wanted_type.value_or(default_type_for(config_json));
    if (EncoderConfig::is_encoder(config_json)) {
      const EncoderConfig config(config_json);
      tensors = map_tensors(config, checkpoint.emplace(folder), matrix_type);
      describe_file(header, config.architecture(), name, matrix_type);
      config.describe(header);
      describe_encoder_text(header, folder, config);
    } else {
      const CheckpointConfig config(config_json);
      tensors = map_tensors(config, checkpoint.emplace(folder), matrix_type);
      describe_file(header, config.family.architecture, name, matrix_type);
      config.describe(header);
      describe_text(header, folder, config_json, config.vocabulary);
      rope_divisors = config.rope.divisors;
    }
    if (!rope_divisors.empty())
      header.add_tensor("rope_freqs.weight", std::array{std::ssize(rope_divisors)}, DType::kF32);
    for (const MappedTensor& tensor : tensors) header.add_tensor(tensor.name, tensor.shape, tensor.type);
  }

  std::optional<SafetensorsFolder> checkpoint;  // opened only once config.json has passed
  std::vector<float> rope_divisors;
  std::vector<MappedTensor> tensors;  // they point into `checkpoint`
  GgufHeader header;
};

}  // namespace

void check_importable(const fs::path& config_json) {
  const Field config = Field::read(config_json);
  if (EncoderConfig::is_encoder(config)) {
    const EncoderConfig encoder(config);
  } else {
    const CheckpointConfig decoder(config);
  }
}

void check_text_importable(const fs::path& folder) {
  const Field config_json = Field::read(folder / kConfigName);
  GgufHeader unused;
  if (EncoderConfig::is_encoder(config_json)) return describe_encoder_text(unused, folder, EncoderConfig(config_json));
  describe_text(unused, folder, config_json, CheckpointConfig(config_json).vocabulary);
}

DType default_import_type(const fs::path& folder) { return default_type_for(Field::read(folder / kConfigName)); }

bool is_needed_for_import(std::string_view repository_file) {
  const std::string_view name = repository_file;
  if (SentenceModules::reads(name)) return true;
  if (name.find('/') != std::string_view::npos) return false;
  // Mistral's repositories hold the weights a second time, for its own code.
  if (name.ends_with(".safetensors")) return !name.starts_with("consolidated") && !name.starts_with("adapter");
  return name == kConfigName || name == SafetensorsFolder::kIndexName ||
         std::ranges::find(kCheckpointTextFiles, name) != kCheckpointTextFiles.end();
}

uint64_t imported_size_bound(uint64_t safetensors_bytes) {
  // 64 bytes of 16-bit weights become 34. One more allows for the norms and routers, and the rest for the vocabulary.
  return (safetensors_bytes / 64 + 1) * 35 + 32 * kMiB;
}

void import_to_gguf(const fs::path& folder, const fs::path& output, std::string_view name,
                    const ImportOptions& options) {
  if (std::error_code error; !is_directory(folder, error)) {
    bad_input("{} is not a folder; expected one that holds {} and safetensors", quote(folder.native()), kConfigName);
  }
  const Conversion conversion(folder, name, options.matrix_type);
  const GgufHeader& header = conversion.header;
  const std::string start = header.bytes();
  DraftFile file(output, start.size() + header.weight_bytes(), options.replaces);
  const LoadProgress progress("importing", header.weight_bytes());
  file.append(std::as_bytes(std::span(start)));
  TensorWriter writer(file);
  writer.write(conversion.rope_divisors);
  for (const MappedTensor& tensor : conversion.tensors) writer.write(tensor);
  file.publish();
}

bool has_current_header(const fs::path& folder, const fs::path& output, std::string_view name) {
  const std::string wanted = Conversion(folder, name, ImportOptions().matrix_type).header.bytes();
  const File file(output);
  std::string found(std::min<uint64_t>(wanted.size(), file.size()), '\0');
  file.read(0, std::as_writable_bytes(std::span(found)));
  return found == wanted;
}

}  // namespace moraine
