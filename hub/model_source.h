#pragma once

#include <filesystem>

#include "hub/huggingface/pull.h"

// From what the user gave as MODEL to a GGUF file.
namespace moraine {

// `model` may also be the name of a stored model, if no file has that name. Downloads and imports as needed.
// `header_only` is for a caller that reads only headers, and `check` for one that may
// refuse a model by them: see hub::pull.
std::filesystem::path locate_model(const std::filesystem::path& model, hub::Refresh refresh = hub::Refresh::kNever,
                                   hub::HeaderOnlyFiles* header_only = nullptr, const hub::HeaderCheck& check = {});

}  // namespace moraine
