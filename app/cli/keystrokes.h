// Tells what was pasted into a terminal from what was typed there.
//
// A burst is the bytes that arrived without a pause. Most terminals put markers around a paste (bracketed paste). Where
// there are none, a burst that no hand could have typed is a paste.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moraine::cli {

struct Keystrokes {
  enum class Kind {
    kTyped,   // keys for the line editor, among which a line break is Enter
    kPasted,  // text, whatever its bytes are
  };
  Kind kind = Kind::kTyped;
  std::string bytes;  // not empty; every line break is "\n"

  bool operator==(const Keystrokes&) const = default;
};

// How long a pause must be, in milliseconds, to end a burst that began with these bytes. It is 0 for ordinary typing.
int pause_that_ends(std::string_view burst);

// The pieces hold every byte of `burst`, in order, but for the markers and the spelling of line breaks.
std::vector<Keystrokes> split_burst(std::string_view burst);

}  // namespace moraine::cli
