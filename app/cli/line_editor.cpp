#include "app/cli/line_editor.h"

#include <fcntl.h>
#include <histedit.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "app/cli/keyboard.h"
#include "app/cli/terminal_mode.h"
#include "core/error.h"
#include "core/log.h"
#include "core/units.h"
#include "core/utf8.h"
#include "io/file/cache_files.h"
#include "io/file/descriptor.h"

namespace moraine::cli {
namespace {

// The key that makes libedit fetch a paste. It is Ctrl-\, which the terminal turns into a signal and never sends.
constexpr wchar_t kPasteKey = L'\x1c';
constexpr int kHistoryTurns = 1000;
constexpr const wchar_t* kEndOfArguments = nullptr;

std::wstring to_wide(std::string_view text) {
  std::wstring wide;
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    wide += static_cast<wchar_t>(next.code);
    text.remove_prefix(next.size);
  }
  return wide;
}

std::string to_utf8(std::wstring_view wide) {
  std::string text;
  for (const wchar_t code : wide) append_utf8(text, static_cast<char32_t>(code));
  return text;
}

// libedit draws characters by the thread's locale, and the chat is in UTF-8 whatever LANG says.
class Utf8Locale {
 public:
  Utf8Locale() : utf8_(newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr)), previous_(uselocale(utf8_)) {}
  Utf8Locale(const Utf8Locale&) = delete;
  Utf8Locale& operator=(const Utf8Locale&) = delete;
  ~Utf8Locale() {
    uselocale(previous_);
    if (utf8_ != nullptr) freelocale(utf8_);
  }

 private:
  locale_t utf8_;
  locale_t previous_;
};

// libedit cannot edit a text that is taller than the screen, or that has a NUL. Such a paste is set aside, and a label
// stands for it in the line and in the history.
class Pastes {
 public:
  // The text to put in the line.
  std::string show(std::string paste) {
    if (is_editable(paste)) return paste;
    std::string label = fmt::format("[paste {}: {}]", by_label_.size() + 1, format_bytes(paste.size()));
    by_label_[label] = std::move(paste);
    return label;
  }

  std::string expand(std::string_view line) const {
    std::string text;
    while (!line.empty()) {
      const auto found = line.starts_with('[') ? by_label_.find(line.substr(0, line.find(']') + 1)) : by_label_.end();
      const bool is_label = found != by_label_.end();
      text += is_label ? found->second : line.substr(0, 1);
      line.remove_prefix(is_label ? found->first.size() : 1);
    }
    return text;
  }

 private:
  static bool is_editable(std::string_view paste) {
    constexpr size_t kMostBytes = 800;
    constexpr int kMostLines = 10;
    return paste.size() <= kMostBytes && std::ranges::count(paste, '\n') < kMostLines &&
           paste.find('\0') == std::string_view::npos && valid_utf8_prefix(paste) == paste.size();
  }

  std::map<std::string, std::string, std::less<>> by_label_;
};

// The terminal that is typed on, for writing. Standard output and standard error may both lead elsewhere.
OpenFile open_screen() {
  std::array<char, 256> name{};
  FILE* screen = nullptr;
  if ((fcntl(STDIN_FILENO, F_GETFL) & O_ACCMODE) == O_RDWR) {
    screen = fdopen(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "w");
  } else if (ttyname_r(STDIN_FILENO, name.data(), name.size()) == 0) {
    screen = fdopen(open(name.data(), O_WRONLY | O_NOCTTY | O_CLOEXEC), "w");
  }
  if (screen == nullptr) fail(Fault::kInternal, "cannot write to the terminal: {}", system_message(errno));
  return {screen, std::fclose};
}

// libedit reads nothing itself, but it does set the terminal's modes: one set for editing, and one for the time between
// lines. Left alone, the second would be the line mode, which cuts a paste at 4,095 bytes.
void keep_terminal_mode(EditLine* editor) {
  for (const wchar_t* mode : {L"-x", L"-d"}) {
    el_wset(editor, EL_SETTY, mode, L"-icanon", L"-echo", L"-iexten", L"-icrnl", L"-inlcr", L"+noflsh",
            kEndOfArguments);
  }
}

using HistoryOwner = std::unique_ptr<HistoryW, decltype(&history_wend)>;

// The lines that `file` holds, in libedit's format. None if its name is empty.
HistoryOwner load_history(const std::filesystem::path& file) {
  HistoryOwner history(history_winit(), history_wend);
  if (!history) throw std::bad_alloc();
  HistEventW event{};
  history_w(history.get(), &event, H_SETSIZE, kHistoryTurns);
  history_w(history.get(), &event, H_SETUNIQUE, 1);
  if (file.empty()) return history;

  constexpr mode_t kPrivate = S_IRUSR | S_IWUSR;
  const Descriptor handle(open(file.c_str(), O_RDWR | O_CREAT | O_NONBLOCK | O_CLOEXEC, kPrivate));
  struct stat status{};
  if (!handle || fstat(handle.get(), &status) != 0)
    bad_input("cannot open {}: {}", quote(file.native()), system_message(errno));
  const Utf8Locale locale;
  if (!S_ISREG(status.st_mode) || (status.st_size > 0 && history_w(history.get(), &event, H_LOAD, file.c_str()) < 0)) {
    bad_input("{} is not a chat's history, and would be replaced: give another --history", quote(file.native()));
  }
  if (fchmod(handle.get(), kPrivate) != 0)
    bad_input("cannot make {} private: {}", quote(file.native()), system_message(errno));
  return history;
}

// The file is read again first, since another chat may have added to it.
void save_line(const std::filesystem::path& file, const std::wstring& line) {
  try {
    const HistoryOwner history = load_history(file);
    HistEventW event{};
    history_w(history.get(), &event, H_ENTER, line.c_str());
    if (history_w(history.get(), &event, H_SAVE, file.c_str()) < 0) cannot_write(file, errno);
  } catch (const Error& error) {
    log::warning("the line is not saved: {}", error.what());
  }
}

}  // namespace

class LineEditor::Session {
 public:
  explicit Session(const std::filesystem::path& history_file)
      : history_file_(history_file), history_(load_history(history_file)) {
    // Under this name libedit would do without the key bindings, and so without pastes.
    if (const char* kind = std::getenv("TERM"); kind != nullptr && std::string_view(kind) == "emacs") {
      setenv("TERM", "dumb", 1);
    }
    std::string waiting = take_waiting_lines();
    mode_.emplace(fileno(screen_.get()));
    start_libedit();
    keyboard_.emplace(std::move(waiting));
  }

  std::optional<std::string> read_line(const wchar_t* prompt) {
    const Utf8Locale locale;
    prompt_ = prompt;
    int count = 0;
    const wchar_t* edited = el_wgets(editor_.get(), &count);
    if (edited == nullptr || count <= 0) return std::nullopt;
    const std::wstring line(edited, count - 1);  // without Enter's line break
    HistEventW event{};
    std::string text = pastes_.expand(to_utf8(line));
    if (line.empty()) return text;
    history_w(history_.get(), &event, H_ENTER, line.c_str());
    const bool has_label = text != to_utf8(line);  // which would mean nothing in another run
    if (!history_file_.empty() && !has_label) save_line(history_file_, line);
    return text;
  }

 private:
  void start_libedit() {
    const Utf8Locale locale;
    editor_.reset(el_init("moraine", stdin, screen_.get(), stderr));
    if (!editor_) throw std::bad_alloc();
    EditLine* editor = editor_.get();
    keep_terminal_mode(editor);

    el_wset(editor, EL_HIST, history_w, history_.get());
    el_wset(editor, EL_EDITOR, L"emacs");
    el_wset(editor, EL_CLIENTDATA, this);
    el_wset(editor, EL_PROMPT, prompt);
    el_wset(editor, EL_GETCFN, next_key);
    el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert the text that was pasted", insert_paste);
    const auto bind = [&](const wchar_t* key, const wchar_t* command) {
      el_wset(editor, EL_BIND, key, command, kEndOfArguments);
    };
    bind(L"\\034", L"insert-paste");
    bind(L"^I", L"ed-insert");
    bind(L"^R", L"em-inc-search-prev");
    bind(L"^W", L"ed-delete-prev-word");
    bind(L"\\e[3~", L"ed-delete-next-char");
    bind(L"\\e[1;5C", L"em-next-word");
    bind(L"\\e[1;5D", L"ed-prev-word");
  }

  static Session& session_of(EditLine* editor) {
    void* session = nullptr;
    el_wget(editor, EL_CLIENTDATA, &session);
    return *static_cast<Session*>(session);
  }

  static const wchar_t* prompt(EditLine* editor) { return session_of(editor).prompt_; }

  // Returns 1 with a key, or 0 at the end of the input. A command that takes a key as its argument may swallow
  // kPasteKey, so that is offered until the paste has been inserted.
  static int next_key(EditLine* editor, wchar_t* key) {
    Session& session = session_of(editor);
    if (session.keys_.empty() && session.paste_.empty() && !session.wait_for_input()) return 0;
    if (session.keys_.empty()) {
      *key = kPasteKey;
    } else {
      *key = session.keys_.front();
      session.keys_.pop_front();
    }
    return 1;
  }

  static unsigned char insert_paste(EditLine* editor, wint_t) {
    const std::wstring paste = std::exchange(session_of(editor).paste_, {});
    return el_winsertstr(editor, paste.c_str()) == 0 ? CC_REFRESH : CC_ERROR;
  }

  bool wait_for_input() {
    std::optional<Keystrokes> input = keyboard_.value().next();
    if (!input) return false;
    if (input->kind == Keystrokes::Kind::kPasted) {
      paste_ = to_wide(pastes_.show(std::move(input->bytes)));
    } else {
      std::ranges::copy(to_wide(input->bytes), std::back_inserter(keys_));
    }
    return true;
  }

  std::filesystem::path history_file_;
  HistoryOwner history_;
  const wchar_t* prompt_ = L"";

  // libedit puts back the modes that it found, so `mode_` comes before it and goes after it.
  OpenFile screen_ = open_screen();
  std::optional<TerminalMode> mode_;
  std::unique_ptr<EditLine, decltype(&el_end)> editor_{nullptr, el_end};
  std::optional<Keyboard> keyboard_;

  // Input that libedit has still to take. At most one of the two has any.
  std::deque<wchar_t> keys_;
  std::wstring paste_;
  Pastes pastes_;
};

LineEditor::LineEditor(const std::filesystem::path& history_file) : session_(std::make_unique<Session>(history_file)) {}
LineEditor::~LineEditor() = default;

std::optional<std::string> LineEditor::read_line(const wchar_t* prompt) { return session_->read_line(prompt); }

}  // namespace moraine::cli
