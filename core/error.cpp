#include "core/error.h"

#include <system_error>

#include "core/utf8.h"

namespace moraine {
namespace {

// The length of the printable character that starts `text`, or 0 if there is none.
size_t printable_length(std::string_view text) {
  const Utf8Char first = first_char(text);
  const bool is_control = first.code < 0x20 || (first.code >= 0x7F && first.code < 0xA0);
  return first.status == Utf8Char::kValid && !is_control ? first.size : 0;
}

}  // namespace

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 240;
  std::string result = "'";
  while (!text.empty() && result.size() <= kLongest) {
    if (const size_t length = printable_length(text); length > 0) {
      result += text.substr(0, length);
      text.remove_prefix(length);
    } else {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
      text.remove_prefix(1);
    }
  }
  return result + (text.empty() ? "'" : "...'");
}

std::string system_message(int error_number) { return std::generic_category().message(error_number); }

}  // namespace moraine
