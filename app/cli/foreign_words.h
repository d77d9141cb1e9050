// Moraine's equivalents for the flags and commands of llama.cpp and Ollama, for the error that refuses them.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "app/cli/completion.h"

namespace moraine::cli {

// One line with what to write in place of each such word; empty if there is none. `words` follow the program's name.
// A value is repeated only if a shell would read it as it is, and a key or a token never is.
std::string advice_for_foreign_words(const CommandOutline& program, std::span<const std::string> words);

}  // namespace moraine::cli
