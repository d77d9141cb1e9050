#include "app/cli/foreign_words.h"

#include <fmt/format.h>

#include <algorithm>

#include "app/cli/foreign_flags.h"
#include "core/ascii.h"

namespace moraine::cli {
namespace {

bool is_among(std::string_view word, std::string_view words) {
  return std::ranges::count(ascii::split(words, ' '), word) > 0;
}

// A negative number is a value.
bool looks_like_flag(std::string_view word) {
  return word.size() > 1 && word.front() == '-' && !ascii::is_digit(word[1]);
}

bool is_plain_word(std::string_view word) {
  constexpr size_t kLongest = 200;
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyz0123456789._-/:@,+";
  return !word.empty() && word.size() <= kLongest && ascii::lower(word).find_first_not_of(kPlain) == std::string::npos;
}

const ArgumentOutline* own_option(const CommandOutline& command, std::string_view name) {
  const auto found = std::ranges::find(command.arguments, name, &ArgumentOutline::name);
  return found == command.arguments.end() ? nullptr : &*found;
}

const ForeignFlag* row_for(std::string_view command, std::string_view name, std::string_view value) {
  for (const ForeignFlag& row : foreign_flags()) {
    const bool fits_value = row.values.empty() || is_among(value, row.values);
    if (is_among(name, row.names) && fits_value && (row.command.empty() || row.command == command)) return &row;
  }
  return nullptr;
}

// The words are walked here, and not by CLI11, which takes -hf for -h and a foreign flag's value for MODEL.
std::vector<std::string> advice_for_flags(const CommandOutline& command, std::span<const std::string> words) {
  std::vector<std::string> clauses;
  for (size_t at = 0; at < words.size() && words[at] != "--"; ++at) {
    const std::string_view word = words[at];
    if (!looks_like_flag(word)) continue;
    const size_t equals = word.find('=');
    const bool has_own_value = equals != std::string_view::npos;
    std::string name(word.substr(0, equals));
    if (const ArgumentOutline* option = own_option(command, name)) {
      if (!option->value.empty() && !has_own_value) ++at;
      continue;
    }
    std::ranges::replace(name, '_', '-');  // llama.cpp takes either.
    const bool value_follows = !has_own_value && at + 1 < words.size() && !looks_like_flag(words[at + 1]);
    const std::string_view value = has_own_value   ? word.substr(equals + 1)
                                   : value_follows ? words[at + 1]
                                                   : std::string_view();
    const ForeignFlag* row = row_for(command.name, name, value);
    if (row == nullptr) continue;
    if (value_follows && !row->placeholder.empty()) ++at;
    const std::string advice = fmt::format(fmt::runtime(row->advice), is_plain_word(value) ? value : row->placeholder);
    clauses.push_back(fmt::format("for {}, {}", name, advice));
  }
  return clauses;
}

}  // namespace

std::string advice_for_foreign_words(const CommandOutline& program, std::span<const std::string> words) {
  if (words.empty()) return {};
  const std::string& first = words.front();
  for (const ForeignCommand& row : foreign_commands()) {
    if (is_among(first, row.names)) return fmt::format("unknown command '{}'; {}", first, row.advice);
  }
  const auto command = std::ranges::find(program.commands, first, &CommandOutline::name);
  const bool has_command = command != program.commands.end();
  const bool takes_model = has_command ? own_option(*command, "MODEL") != nullptr : looks_like_flag(first);
  if (!takes_model) return {};
  const std::vector<std::string> clauses = advice_for_flags(has_command ? *command : program, words);
  if (clauses.empty()) return {};
  return fmt::format("unknown option{} of llama.cpp or Ollama: {}{}", clauses.size() > 1 ? "s" : "",
                     has_command ? "" : "start with `moraine serve` or `moraine run`; ", fmt::join(clauses, "; "));
}

}  // namespace moraine::cli
