// The table behind foreign_words.h.
#pragma once

#include <span>
#include <string_view>

namespace moraine::cli {

// The first row that fits a flag counts, so the rows for one command or one value come before the general one.
struct ForeignFlag {
  std::string_view names;        // with spaces between
  std::string_view placeholder;  // for the flag's value; empty if it takes none
  std::string_view advice;       // "{}" stands for the user's value, or else for the placeholder
  std::string_view values;       // if not empty, the row is for these alone
  std::string_view command;      // if not empty, the row is for this alone
};
std::span<const ForeignFlag> foreign_flags();

struct ForeignCommand {
  std::string_view names;
  std::string_view advice;
};
std::span<const ForeignCommand> foreign_commands();

}  // namespace moraine::cli
