#include "app/cli/keystrokes.h"

#include <algorithm>

#include "core/utf8.h"

namespace moraine::cli {
namespace {

using enum Keystrokes::Kind;

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kPasteStart = "\x1b[200~", kPasteEnd = "\x1b[201~";
static_assert(kPasteStart.size() == kPasteEnd.size());
constexpr char kEscape = '\x1b', kCtrlD = '\x04', kDelete = '\x7f';
// Bytes: of the longest key, and of what a slow connection may gather from a typist.
constexpr size_t kLongestKey = 16, kLongestTyping = 256;

std::string with_line_feeds(std::string_view bytes) {
  std::string text;
  char previous = 0;
  for (const char byte : bytes) {
    if (byte != '\n' || previous != '\r') text += byte == '\r' ? '\n' : byte;
    previous = byte;
  }
  return text;
}

// Whether `text` starts with an escape sequence that sets a colour, as copied logs have them. No key sends one.
bool starts_with_colour(std::string_view text) {
  const size_t last = text.find_first_not_of("0123456789;", 2);
  return text.starts_with("\x1b[") && last != kNowhere && text[last] == 'm';
}

bool has_editing_key(std::string_view text) {
  for (size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte == '\t' || byte == '\n' || byte == '\f' || starts_with_colour(text.substr(at))) continue;
    if (static_cast<unsigned char>(byte) < ' ' || byte == kDelete) return true;
  }
  return false;
}

// `body` is a burst without markers, and without the Enter and Ctrl-D at its end.
bool looks_pasted(std::string_view body) {
  // A program that drives the chat may write all of its turns at once, and then the last is the one that leaves.
  const size_t last_line = body.rfind('\n') + 1;
  if (body.substr(last_line) == "/exit" || body.substr(last_line) == "/bye") return false;
  if (body.size() > kLongestTyping) return true;
  return !has_editing_key(body) && body.find_first_of("\n\f\x1b") != kNowhere;
}

void add(std::vector<Keystrokes>& pieces, Keystrokes::Kind kind, std::string_view bytes) {
  if (!bytes.empty()) pieces.push_back({kind, with_line_feeds(bytes)});
}

std::vector<Keystrokes> split_unmarked(std::string_view burst) {
  const std::string text = with_line_feeds(burst);
  std::string_view body = text;
  while (body.ends_with(kCtrlD)) body.remove_suffix(1);
  if (body.ends_with('\n')) body.remove_suffix(1);
  const size_t pasted = looks_pasted(body) ? body.size() : 0;
  std::vector<Keystrokes> pieces;
  add(pieces, kPasted, text.substr(0, pasted));
  add(pieces, kTyped, text.substr(pasted));
  return pieces;
}

size_t find_marker(std::string_view burst) { return std::min(burst.find(kPasteStart), burst.find(kPasteEnd)); }

bool ends_inside_a_key(std::string_view burst) {
  const size_t escape = burst.rfind(kEscape);
  const bool may_be_marker = escape != kNowhere && kPasteStart.starts_with(burst.substr(escape));
  return may_be_marker || valid_utf8_prefix(burst) < burst.size();
}

}  // namespace

int pause_that_ends(std::string_view burst) {
  // An open paste is sure to go on. A long one without markers comes in packets, which a network may hold up. Nobody
  // types the next line within a tenth of a second of Enter.
  constexpr int kInOpenPaste = 5000, kInLongBurst = 300, kAfterEnter = 100;
  const size_t start = burst.rfind(kPasteStart);
  if (start != kNowhere && burst.find(kPasteEnd, start) == kNowhere) return kInOpenPaste;
  if (burst.ends_with(kPasteEnd)) return 0;
  if (burst.size() > kLongestTyping) return kInLongBurst;
  const bool is_one_key = burst.size() <= kLongestKey && burst.find_first_of("\r\n") == kNowhere;
  return is_one_key && !ends_inside_a_key(burst) ? 0 : kAfterEnter;
}

std::vector<Keystrokes> split_burst(std::string_view burst) {
  if (find_marker(burst) == kNowhere) return split_unmarked(burst);
  std::vector<Keystrokes> pieces;
  for (bool in_paste = false; !burst.empty();) {
    // An end without a start is that of a paste which stalled, and so began in an earlier burst.
    const size_t marker = find_marker(burst);
    const std::string_view rest = burst.substr(std::min(marker, burst.size()));
    add(pieces, in_paste || rest.starts_with(kPasteEnd) ? kPasted : kTyped, burst.substr(0, marker));
    in_paste = rest.starts_with(kPasteStart);
    burst = rest.substr(std::min(kPasteStart.size(), rest.size()));
  }
  return pieces;
}

}  // namespace moraine::cli
