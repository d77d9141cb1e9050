// The turns of `moraine run`, whether the model is in this process or on a server.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "app/chat/conversation.h"

namespace moraine::cli {

// Prints the reply to a conversation as it comes, and returns it. Ctrl-C ends the reply where it is.
using Responder = std::function<chat::Message(const chat::Conversation&)>;

// A failure leaves it as it was.
class Dialogue {
 public:
  explicit Dialogue(Responder responder) : responder_(std::move(responder)) {}

  void answer(std::string_view text);
  // Each is false if there has been no turn.
  bool answer_again();
  bool forget_last_turn();
  // Forgets the turns, and keeps the system message.
  void clear() { turns_.clear(); }

  const std::string& system() const { return system_; }
  void set_system(std::string_view text);
  // "on", "off", an effort, or empty for the default.
  void set_thinking(std::string_view word);

 private:
  void answer_after(std::vector<chat::Message> turns);

  Responder responder_;
  std::string system_;
  chat::Thinking thinking_;
  std::vector<chat::Message> turns_;  // the user's and the reply to it, in pairs
};

}  // namespace moraine::cli
