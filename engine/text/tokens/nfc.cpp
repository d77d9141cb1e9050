#include "engine/text/tokens/nfc.h"

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>

#include "core/error.h"
#include "core/utf8.h"

namespace moraine {
namespace {

// ICU sorts a run of combining marks in quadratic time, so a longer run is cut. Unicode's stream-safe format allows 30.
constexpr size_t kMostMarks = 256;
// ICU counts bytes in 32 bits.
constexpr size_t kChunkBytes = size_t{1} << 20;

void check(UErrorCode status) {
  if (U_FAILURE(status)) fail(Fault::kInternal, "NFC normalization failed: {}", u_errorName(status));
}

// The size of a start of `text` that can be normalized by itself.
size_t next_chunk(const icu::Normalizer2& nfc, std::string_view text) {
  size_t size = 0, marks = 0;
  while (size < text.size()) {
    const Utf8Char next = first_char(text.substr(size));
    const bool is_boundary = nfc.hasBoundaryBefore(static_cast<UChar32>(next.code));
    marks = is_boundary ? 0 : marks + 1;
    if (marks > kMostMarks || (is_boundary && size >= kChunkBytes)) break;
    size += next.size;
  }
  return size;
}

}  // namespace

std::string to_nfc(std::string_view text) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::Normalizer2* nfc = icu::Normalizer2::getNFCInstance(status);
  check(status);
  std::string normalized;
  icu::StringByteSink<std::string> sink(&normalized);
  while (!text.empty()) {
    const size_t size = next_chunk(*nfc, text);
    nfc->normalizeUTF8(0, {text.data(), static_cast<int32_t>(size)}, sink, nullptr, status);
    check(status);
    text.remove_prefix(size);
  }
  return normalized;
}

}  // namespace moraine
