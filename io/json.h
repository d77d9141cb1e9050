#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace moraine {

// Ordered, because templates write objects into prompts as the client spelled them.
using Json = nlohmann::ordered_json;

inline constexpr size_t kDeepestJson = 100;

// Reads untrusted text, which must be one object, in linear time. An Error names `source` and the field at fault.
// A lone surrogate becomes U+FFFD.
Json parse_json_object(std::string_view text, std::string_view source);

// Never throws for invalid UTF-8, which becomes U+FFFD.
std::string to_text(const Json& value, int indent = -1);
// The same with every '<' as an escape, so that it spells no tag of a page and no marker of a prompt.
std::string to_tagless_text(const Json& value);

}  // namespace moraine
