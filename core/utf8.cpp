#include "core/utf8.h"

namespace moraine {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

// Unless `final`, a character that is cut short stays in `bytes`.
void move_valid_utf8(std::string_view& bytes, std::string& out, bool final) {
  while (true) {
    const size_t valid = valid_utf8_prefix(bytes);
    out += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    if (bytes.empty()) return;
    const Utf8Char bad = first_char(bytes);
    if (bad.status == Utf8Char::kCutShort && !final) return;
    append_utf8(out, kReplacement);
    bytes.remove_prefix(bad.size);
  }
}

}  // namespace

Utf8Char first_char(std::string_view text) {
  const unsigned lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return {kReplacement, 1, Utf8Char::kInvalid};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's bounds rule out overlong forms, surrogates and values past U+10FFFF.
  unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {kReplacement, i, Utf8Char::kCutShort};
    const unsigned byte = static_cast<unsigned char>(text[i]);
    if (byte < low || byte > high) return {kReplacement, i, Utf8Char::kInvalid};
    code = code << 6 | (byte & 0x3F);
    low = 0x80;
    high = 0xBF;
  }
  return {code, size};
}

size_t valid_utf8_prefix(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    const Utf8Char next = first_char(text.substr(length));
    if (next.status != Utf8Char::kValid) break;
    length += next.size;
  }
  return length;
}

std::string to_valid_utf8(std::string_view bytes) {
  std::string out;
  move_valid_utf8(bytes, out, true);
  return out;
}

std::string Utf8Joiner::release(std::string_view bytes, bool final) {
  held_ += bytes;
  std::string out;
  std::string_view rest = held_;
  move_valid_utf8(rest, out, final);
  held_.erase(0, held_.size() - rest.size());
  return out;
}

void append_utf8(std::string& out, char32_t code) {
  if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) code = kReplacement;
  if (code < 0x80) {
    out += static_cast<char>(code);
    return;
  }
  const int trailing = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>(0xFF80U >> trailing | code >> 6 * trailing);
  for (int i = trailing - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

}  // namespace moraine
