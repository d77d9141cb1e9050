// Turns a Hugging Face checkpoint (config.json, a tokenizer and safetensors) into one GGUF file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "core/dtype.h"

namespace moraine {

// Throws unless config.json describes a model that can be imported. It needs no other file, so that a model can be
// refused before its weights are downloaded.
void check_importable(const std::filesystem::path& config_json);

// Throws unless the tokenizer in `folder`, and an encoder's pooling, can be imported. It needs every file but the
// weights.
void check_text_importable(const std::filesystem::path& folder);

// Q8_0 for a decoder and F16 for an encoder. It needs only config.json.
DType default_import_type(const std::filesystem::path& folder);

// Whether the import reads this file, named by its path within the repository.
bool is_needed_for_import(std::string_view repository_file);

// At least the size of the Q8_0 file made from this many bytes of safetensors, if its rows are whole blocks, and
// of the F16 file made from F32. The import itself checks the exact size.
uint64_t imported_size_bound(uint64_t safetensors_bytes);

struct ImportOptions {
  std::optional<DType> matrix_type = std::nullopt;  // Q8_0, F16 or BF16; none means default_import_type()
  bool replaces = true;                             // a file that has the output's name
};

// Writes the checkpoint in `folder` to `output`, which appears only once it is complete. `name` becomes
// general.name. Memory use does not grow with the weights.
void import_to_gguf(const std::filesystem::path& folder, const std::filesystem::path& output, std::string_view name,
                    const ImportOptions& options = {});

// The revision rises whenever the same checkpoint may get another header than before. Version 0.1.0 had revision 1.
inline constexpr int kImporterRevision = 2;

// Whether `output` has the header that import_to_gguf would give it now, with the default options.
bool has_current_header(const std::filesystem::path& folder, const std::filesystem::path& output,
                        std::string_view name);

}  // namespace moraine
