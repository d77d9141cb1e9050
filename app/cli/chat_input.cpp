#include "app/cli/chat_input.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/ascii.h"

namespace moraine::cli {
namespace {

constexpr std::string_view kBlockMark = R"(""")";

struct ChatCommand {
  std::string_view words;
  ChatInput::Kind kind;
  bool takes_text = false;  // otherwise a line that goes on after the words is a turn, such as "/clear the table"
};

constexpr auto kChatCommands = std::to_array<ChatCommand>({
    {"/help", ChatInput::Kind::kHelp},
    {"/?", ChatInput::Kind::kHelp, true},
    {"/clear", ChatInput::Kind::kClear},
    {"/retry", ChatInput::Kind::kRetry},
    {"/undo", ChatInput::Kind::kUndo},
    {"/exit", ChatInput::Kind::kExit},
    {"/bye", ChatInput::Kind::kExit},
    {"/system", ChatInput::Kind::kSystem, true},
    {"/set system", ChatInput::Kind::kSystem, true},
    {"/show system", ChatInput::Kind::kSystem},
    {"/set think", ChatInput::Kind::kThink, true},
    // Ollama's other commands.
    {"/set", ChatInput::Kind::kUnknown, true},
    {"/show", ChatInput::Kind::kUnknown, true},
    {"/load", ChatInput::Kind::kUnknown, true},
    {"/save", ChatInput::Kind::kUnknown, true},
});

// A slash and letters. Anything more, as in /etc/hosts, /no_think or "/tmp is full", makes it text.
bool looks_like_command(std::string_view text) {
  return text.starts_with('/') &&
         ascii::lower(text).find_first_not_of("abcdefghijklmnopqrstuvwxyz", 1) == std::string::npos;
}

ChatInput meaning_of(std::string_view line) {
  const std::string_view trimmed = ascii::trim(line);
  if (trimmed == "/set nothink") return {ChatInput::Kind::kThink, "off"};
  for (const ChatCommand& command : kChatCommands) {
    if (!trimmed.starts_with(command.words)) continue;
    const std::string_view rest = trimmed.substr(command.words.size());
    const bool has_argument = command.takes_text && (rest.starts_with(' ') || rest.starts_with('\n'));
    if (!rest.empty() && !has_argument) continue;
    return {command.kind, std::string(command.kind == ChatInput::Kind::kUnknown ? trimmed : ascii::trim(rest))};
  }
  if (looks_like_command(trimmed)) return {ChatInput::Kind::kUnknown, std::string(trimmed)};
  return {ChatInput::Kind::kTurn, std::string(line.substr(0, line.find_last_not_of('\n') + 1))};
}

std::string_view without_trailing_space(std::string_view text) {
  return text.substr(0, text.find_last_not_of(" \t\n") + 1);
}

}  // namespace

std::optional<ChatInput> ChatInputReader::add(std::string_view line) {
  if (block_) return close_block(line);
  ChatInput input = meaning_of(line);
  const bool may_be_block = input.kind == ChatInput::Kind::kTurn || input.kind == ChatInput::Kind::kSystem;
  if (!may_be_block || !input.text.starts_with(kBlockMark)) return input;
  // Text that goes on after a second mark is no block: it may be pasted code that starts with a docstring.
  const std::string_view body = std::string_view(input.text).substr(kBlockMark.size());
  const size_t second = body.find(kBlockMark);
  if (second != std::string_view::npos && second + kBlockMark.size() != without_trailing_space(body).size())
    return input;
  block_ = ChatInput{.kind = input.kind};
  return close_block(body);
}

std::optional<ChatInput> ChatInputReader::close_block(std::string_view last) {
  std::string& text = block_->text;
  const std::string_view trimmed = without_trailing_space(last);
  if (!trimmed.ends_with(kBlockMark)) {
    text.append(last).push_back('\n');
    return std::nullopt;
  }
  text += trimmed.substr(0, trimmed.size() - kBlockMark.size());
  text.erase(text.find_last_not_of('\n') + 1);
  text.erase(0, text.find_first_not_of('\n'));
  return std::exchange(block_, std::nullopt);
}

}  // namespace moraine::cli
