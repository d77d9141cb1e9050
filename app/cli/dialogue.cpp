#include "app/cli/dialogue.h"

#include "core/log.h"
#include "core/utf8.h"

namespace moraine::cli {
namespace {

std::string as_message(std::string_view text) {
  if (const size_t valid = valid_utf8_prefix(text); valid < text.size()) {
    log::warning("the text is not UTF-8 at byte {}: the model sees U+FFFD for each such sequence", valid);
  }
  return to_valid_utf8(text);
}

}  // namespace

void Dialogue::answer(std::string_view text) {
  std::vector<chat::Message> turns = turns_;
  turns.push_back({.role = chat::Role::kUser, .content = as_message(text)});
  answer_after(std::move(turns));
}

bool Dialogue::answer_again() {
  if (turns_.empty()) return false;
  answer_after({turns_.begin(), turns_.end() - 1});
  return true;
}

bool Dialogue::forget_last_turn() {
  if (turns_.empty()) return false;
  turns_.resize(turns_.size() - 2);
  return true;
}

void Dialogue::set_system(std::string_view text) { system_ = as_message(text); }

void Dialogue::set_thinking(std::string_view word) {
  const bool is_switch = word == "on" || word == "off";
  thinking_ = is_switch ? chat::Thinking{.on = word == "on"} : chat::Thinking{.effort = std::string(word)};
}

void Dialogue::answer_after(std::vector<chat::Message> turns) {
  chat::Conversation conversation{.thinking = thinking_};
  if (!system_.empty()) conversation.messages.push_back({.role = chat::Role::kSystem, .content = system_});
  conversation.messages.insert(conversation.messages.end(), turns.begin(), turns.end());
  turns.push_back(responder_(conversation));
  turns_ = std::move(turns);
}

}  // namespace moraine::cli
