#include "app/cli/terminal_chat.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "app/cli/chat_input.h"
#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "app/cli/server_client.h"
#include "core/ascii.h"

namespace moraine::cli {
namespace {

constexpr std::string_view kChatHelp =
    R"(  /system TEXT     sets the system message; /system shows it, and /system none drops it
  /set think WORD  switches reasoning on or off, or sets its effort: low, medium, high or max
  /retry           answers the last turn again
  /undo            forgets the last turn and its reply
  /clear           forgets all turns
  /exit, /bye      leaves, as does Ctrl-D
  /help, /?        shows this

  """ starts a turn of several lines, and ends it. A paste needs no marks.
  Up, Down and Ctrl-R recall earlier lines. Ctrl-C stops a reply.
)";

void set_system_message(Dialogue& dialogue, const std::string& text) {
  if (!text.empty()) dialogue.set_system(text == "none" ? "" : text);
  if (dialogue.system().empty()) {
    std::cerr << "There is no system message.\n";
  } else {
    std::cerr << (text.empty() ? dialogue.system() + "\n" : "The system message is set.\n");
  }
}

void set_thinking_word(Dialogue& dialogue, const std::string& word) {
  if (std::ranges::count(kThinkWords, word) == 0) {
    bad_input("/set think takes one of {}, not {}", fmt::join(kThinkWords, ", "), quote(word));
  }
  dialogue.set_thinking(word);
  std::cerr << fmt::format("Reasoning is {}.\n", word);
}

void carry_out(const ChatInput& input, Dialogue& dialogue) {
  constexpr std::string_view kNoTurn = "There has been no turn yet.\n";
  std::error_code ignored;
  switch (input.kind) {
    case ChatInput::Kind::kTurn:
      if (!ascii::trim(input.text).empty()) dialogue.answer(input.text);
      return;
    case ChatInput::Kind::kUnknown:
      if (std::filesystem::exists(input.text, ignored)) return dialogue.answer(input.text);  // such as /etc
      std::cerr << fmt::format(
                       R"({} is not a command here, and /help lists those that are. To send it, put """ around it.)",
                       quote(input.text))
                << '\n';
      return;
    case ChatInput::Kind::kHelp:
      std::cerr << kChatHelp;
      return;
    case ChatInput::Kind::kClear:
      dialogue.clear();
      std::cerr << "The conversation is forgotten.\n";
      return;
    case ChatInput::Kind::kRetry:
      if (!dialogue.answer_again()) std::cerr << kNoTurn;
      return;
    case ChatInput::Kind::kUndo:
      std::cerr << (dialogue.forget_last_turn() ? "The last turn is forgotten.\n" : kNoTurn);
      return;
    case ChatInput::Kind::kSystem:
      return set_system_message(dialogue, input.text);
    case ChatInput::Kind::kThink:
      return set_thinking_word(dialogue, input.text.empty() ? "on" : input.text);
    case ChatInput::Kind::kExit:
      return;
  }
}

// A turn that is refused, or that a server fails, does not cost the conversation.
void carry_out_or_explain(const ChatInput& input, Dialogue& dialogue) {
  constexpr std::string_view kRemedy = " Type /clear to start afresh.";
  try {
    carry_out(input, dialogue);
  } catch (const ContextOverflow& overflow) {
    print_error(fmt::format("{}{}", overflow.what(), kRemedy));
  } catch (const ServerError& error) {
    print_error(fmt::format("{}{}", error.what(), error.code == "context_length_exceeded" ? kRemedy : ""));
  } catch (const Error& error) {
    if (error.fault() != Fault::kBadInput) throw;
    print_error(error.what());
  }
}

}  // namespace

void converse(Dialogue& dialogue, LineEditor& editor) {
  exit_on_signal(0);
  std::cerr << "/help lists the commands. Ctrl-C stops a reply, and /exit or Ctrl-D leaves.\n";
  // The editor prompts on the terminal. A program that reads standard error learns there too that its turn has come.
  const char* before_turn = isatty(STDERR_FILENO) != 0 ? "\n" : "\n> ";
  ChatInputReader reader;
  while (true) {
    if (!reader.is_in_block()) std::cerr << before_turn;
    const std::optional<std::string> line = editor.read_line(reader.is_in_block() ? L"... " : L"> ");
    if (!line) break;
    const std::optional<ChatInput> input = reader.add(*line);
    if (!input) continue;
    if (input->kind == ChatInput::Kind::kExit) return;
    carry_out_or_explain(*input, dialogue);
  }
  std::cerr << '\n';
}

}  // namespace moraine::cli
