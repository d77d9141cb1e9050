#pragma once

#include <span>
#include <string_view>

#include "text/tokens/vocabulary.h"

namespace moraine {

// Sees that no `tokenizer.ggml.*` key passes in silence. A key that asks for other tokens than Moraine would make is an
// Error that names it. A key of unknown meaning gets a warning. `own_keys` are those that only this kind of
// tokenizer takes, without the prefix.
void check_tokenizer_keys(const Metadata& metadata, Spelling spelling, std::span<const std::string_view> own_keys);

}  // namespace moraine
