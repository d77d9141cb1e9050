// What the lines that are entered in the chat mean: a turn, a /command, or a part of either between """ marks.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace moraine::cli {

struct ChatInput {
  enum class Kind { kTurn, kHelp, kClear, kRetry, kUndo, kSystem, kThink, kExit, kUnknown };
  Kind kind = Kind::kTurn;
  std::string text;  // the turn, a command's argument, or the whole of an unknown command

  bool operator==(const ChatInput&) const = default;
};

class ChatInputReader {
 public:
  // `line` is what was entered at once, and so has line breaks if it was pasted. Nothing while a block is open.
  std::optional<ChatInput> add(std::string_view line);
  bool is_in_block() const { return block_.has_value(); }

 private:
  std::optional<ChatInput> close_block(std::string_view last);

  std::optional<ChatInput> block_;  // with a line break after each of its lines so far
};

}  // namespace moraine::cli
