#include "app/cli/completion.h"

#include <algorithm>

#include "core/ascii.h"
#include "hub/stored/inventory.h"
#include "io/config/config_file.h"

namespace moraine::cli {
namespace {

constexpr const char* kFiles = "files\n";

class Choices {
 public:
  explicit Choices(std::string_view typed, const char* kind = "words") : typed_(typed), text_(kind) { text_ += '\n'; }

  void offer(std::string_view choice, std::string_view help = {}) {
    if (choice.starts_with(typed_)) text_.append(choice).append(help.empty() ? "" : "\t").append(help).append("\n");
  }

  bool is_empty() const { return text_.find('\n') + 1 == text_.size(); }
  const std::string& text() const { return text_; }

 private:
  std::string_view typed_;
  std::string text_;
};

std::string complete_setting(std::string_view typed) {
  const size_t equals = typed.find('=');
  if (equals == std::string_view::npos) {
    Choices keys(typed, "keys");
    for (const KeyOutline& key : key_outlines()) keys.offer(key.name + "=", key.help);
    return keys.text();
  }
  Choices values(typed.substr(equals + 1));
  for (const KeyOutline& key : key_outlines()) {
    if (key.name != typed.substr(0, equals)) continue;
    if (key.is_path) return kFiles;
    for (const std::string& word : key.words) values.offer(word);
  }
  return values.text();
}

// The shell completes files if one starts as `typed` does, or if no stored model's name does.
std::string complete_model(std::string_view typed, bool may_be_file) {
  const std::filesystem::path start(typed);
  const auto is_begun = [&](const std::filesystem::path& file) {
    return file.filename().native().starts_with(start.filename().native());
  };
  if (may_be_file && std::ranges::any_of(hub::children_of("." / start.parent_path()), is_begun)) return kFiles;
  Choices names(typed);
  for (const hub::Holding& holding : hub::take_inventory()) {
    if (holding.is_ready() || !may_be_file) names.offer(holding.model.name);
  }
  return may_be_file && names.is_empty() ? kFiles : names.text();
}

std::string complete_value(const ArgumentOutline& argument, std::string_view typed) {
  const std::string_view value = argument.value.empty() ? argument.name : argument.value;
  if (value == "KEY=VALUE") return complete_setting(typed);
  if (value == "MODEL" || value == "MODELS") return complete_model(typed, /*may_be_file=*/value == "MODEL");
  if (value == "FILE") return kFiles;
  if (value == "DIR" || value == "FOLDER") return "folders\n";
  Choices choices(typed);
  if (const size_t open = value.find('{'); open != std::string_view::npos) {
    for (const std::string_view word : ascii::split(value.substr(open + 1, value.find('}') - open - 1), ',')) {
      choices.offer(word);
    }
  }
  return choices.text();
}

bool is_option(const ArgumentOutline& argument) { return argument.name.starts_with('-'); }

// Where the words typed so far have led.
struct Position {
  const CommandOutline* command;
  const ArgumentOutline* awaits_value = nullptr;
  int positionals = 0;
  bool options_ended = false;

  const ArgumentOutline* option_with_value(std::string_view name) const {
    const auto found = std::ranges::find(command->arguments, name, &ArgumentOutline::name);
    return found == command->arguments.end() || found->value.empty() ? nullptr : &*found;
  }

  void pass(const std::string& word) {
    const auto inner = std::ranges::find(command->commands, word, &CommandOutline::name);
    if (awaits_value != nullptr) {
      awaits_value = nullptr;
    } else if (!options_ended && word.starts_with('-')) {
      options_ended = word == "--";
      awaits_value = option_with_value(word);
    } else if (inner != command->commands.end()) {
      command = &*inner;
    } else {
      ++positionals;
    }
  }
};

}  // namespace

std::string complete(const CommandOutline& program, std::span<const std::string> words) {
  Position at{&program};
  for (size_t i = 0; i + 1 < words.size(); ++i) at.pass(words[i]);
  const std::string_view typed = words.empty() ? std::string_view() : words.back();
  if (at.awaits_value != nullptr) return complete_value(*at.awaits_value, typed);

  Choices choices(typed);
  if (typed.starts_with('-') && !at.options_ended) {
    if (const size_t equals = typed.find('='); equals != std::string_view::npos) {
      const ArgumentOutline* option = at.option_with_value(typed.substr(0, equals));
      return option != nullptr ? complete_value(*option, typed.substr(equals + 1)) : choices.text();
    }
  } else if (!at.command->commands.empty()) {
    for (const CommandOutline& command : at.command->commands) choices.offer(command.name, command.help);
    return choices.text();
  } else {
    for (const ArgumentOutline& argument : at.command->arguments) {
      if (!is_option(argument) && (at.positionals-- == 0 || argument.name == "MODELS"))
        return complete_value(argument, typed);
    }
  }
  for (const ArgumentOutline& argument : at.command->arguments) {
    if (is_option(argument) && !at.options_ended) choices.offer(argument.name, argument.help);
  }
  return choices.text();
}

}  // namespace moraine::cli
