#pragma once

#include <filesystem>

#include "hub/import/encoder_config.h"
#include "hub/import/gguf_header.h"

namespace moraine {

// Adds all that an encoder's small files say, but for config.json: its pooling, and the tokenizer.* keys of a WordPiece
// or a Unigram vocabulary. What GGUF cannot express is an Error.
void describe_encoder_text(GgufHeader& header, const std::filesystem::path& folder, const EncoderConfig& config);

}  // namespace moraine
