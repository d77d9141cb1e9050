#pragma once

#include <string_view>

#include "app/chat/conversation.h"
#include "engine/generation.h"

namespace moraine::cli {

// Shows one reply as it comes, and keeps it. Reasoning and the speed go to standard error, so that standard output
// holds the answer alone.
class ReplyPrinter {
 public:
  void add_reasoning(std::string_view text);
  void add_answer(std::string_view text);

  // Ends the last line, as before an error.
  void break_off();
  // Ends the reply with its speed, and returns it. `limit` is shown if the reply ran out of tokens.
  chat::Message finish(const Finish& finish, std::string_view limit);

 private:
  void close_reasoning();

  chat::Message reply_{.role = chat::Role::kAssistant};
  bool is_reasoning_ = false;
};

}  // namespace moraine::cli
