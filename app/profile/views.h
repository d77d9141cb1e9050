#pragma once

#include "io/json.h"

// What is made of a profile's document. Each throws a JSON exception if it is not one.
namespace moraine::profile {

std::string as_text(const Json& document);
std::string as_page(const Json& document);
// In Chrome's trace format, which Perfetto opens.
std::string as_trace(const Json& document);

}  // namespace moraine::profile
