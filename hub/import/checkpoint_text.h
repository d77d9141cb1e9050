#pragma once

#include <array>
#include <filesystem>
#include <string_view>

#include "hub/import/gguf_header.h"
#include "io/json_field.h"

namespace moraine {

// The files that describe_text reads. Only the first must be there.
inline constexpr auto kCheckpointTextFiles =
    std::to_array<std::string_view>({"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                                     "generation_config.json", "chat_template.jinja", "chat_template.json"});

// An Error if the folder has none.
Field read_tokenizer_json(const std::filesystem::path& folder);

// Adds the tokenizer.* keys: the vocabulary, the tokens that begin and end a text, and the chat template. Adds
// the general.sampling.* keys too.
void describe_text(GgufHeader& header, const std::filesystem::path& folder, const Field& config, int64_t rows);

}  // namespace moraine
