#include "app/chat/truncation.h"

#include <algorithm>

namespace moraine::chat {
namespace {

// A reply is left at most this fraction of the context, since agents ask for far more tokens than they use.
constexpr int kReplyShare = 4;

// The messages from `start` on, after the earlier ones that must stay.
std::vector<Message> keep_from(const std::vector<Message>& messages, size_t start) {
  size_t question = start;  // the user's message that `start` is, or answers
  while (question > 0 && messages[question].role != Role::kUser) --question;
  std::vector<Message> kept;
  for (size_t i = 0; i < messages.size(); ++i) {
    const Role role = messages[i].role;
    if (i >= start || role == Role::kSystem || (i == question && role == Role::kUser)) kept.push_back(messages[i]);
  }
  return kept;
}

}  // namespace

size_t truncate(Request& request, const Preparer& preparer, int context) {
  if (!request.may_truncate || std::ssize(preparer.prompt(request).tokens) < context) return 0;

  const std::vector<Message> messages = request.conversation.messages;
  std::vector<size_t> starts;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].role == Role::kUser || messages[i].role == Role::kAssistant) starts.push_back(i);
  }
  if (starts.empty()) return 0;

  const int room =
      std::max(1, std::min(request.options.generation.max_tokens.value_or(context), context / kReplyShare));
  const auto is_too_long = [&](size_t start) {
    request.conversation.messages = keep_from(messages, start);
    return std::ssize(preparer.prompt(request).tokens) + room > context;
  };
  const size_t start = *std::partition_point(starts.begin(), starts.end() - 1, is_too_long);
  request.conversation.messages = keep_from(messages, start);
  return messages.size() - request.conversation.messages.size();
}

}  // namespace moraine::chat
