#include "app/cli/reply_printer.h"

#include <fmt/format.h>
#include <unistd.h>

#include <iostream>

#include "app/cli/process.h"
#include "app/speeds.h"

namespace moraine::cli {
namespace {

void show_dimmed(std::string_view text) {
  static const bool dims = isatty(STDERR_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr;
  std::cerr << (dims ? fmt::format("\x1b[2m{}\x1b[0m", text) : std::string(text));
}

}  // namespace

void ReplyPrinter::add_reasoning(std::string_view text) {
  if (text.empty()) return;
  if (!std::exchange(is_reasoning_, true)) show_dimmed("[thinking] ");
  show_dimmed(text);
  reply_.reasoning += text;
}

void ReplyPrinter::add_answer(std::string_view text) {
  if (text.empty()) return;
  close_reasoning();
  print(text);
  reply_.content += text;
}

void ReplyPrinter::close_reasoning() {
  if (std::exchange(is_reasoning_, false)) show_dimmed("\n\n");
}

void ReplyPrinter::break_off() {
  close_reasoning();
  if (!reply_.content.empty() && !reply_.content.ends_with('\n')) print("\n");
}

chat::Message ReplyPrinter::finish(const Finish& finish, std::string_view limit) {
  close_reasoning();
  if (!reply_.content.ends_with('\n')) print("\n");
  std::vector<std::string> notes;
  if (finish.prompt_tokens > 0) notes.push_back(describe_speed(finish));
  if (finish.reason == FinishReason::kCancelled) notes.emplace_back("interrupted");
  if (finish.reason == FinishReason::kLength) notes.emplace_back(limit);
  if (!notes.empty()) std::cerr << fmt::format("[{}]\n", fmt::join(notes, "; "));
  return std::move(reply_);
}

}  // namespace moraine::cli
