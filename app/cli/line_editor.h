// The chat's prompt: libedit's editing and history, with each paste taken as text.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace moraine::cli {

// It holds the terminal on standard input while it lives, and keeps all that arrives there for the turns to come. One
// exists at a time, on one thread.
class LineEditor {
 public:
  // With no `history_file`, the history is in memory only.
  explicit LineEditor(const std::filesystem::path& history_file);
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;
  ~LineEditor();

  // Shows the prompt, and returns the text up to Enter, which may have many lines. There is nothing at Ctrl-D, or once
  // the terminal has hung up.
  std::optional<std::string> read_line(const wchar_t* prompt);

 private:
  class Session;
  std::unique_ptr<Session> session_;
};

}  // namespace moraine::cli
