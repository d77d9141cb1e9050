#pragma once

#include "app/serving/residency.h"
#include "io/json_field.h"

namespace moraine::api {

// A duration as Go writes it, such as "1h30m" or "250ms", in seconds. A bare number is seconds too.
std::optional<double> parse_duration(std::string_view text);

// Ollama's `keep_alive`: seconds or such a duration, where less than 0 is for ever. None if the field is absent.
std::optional<serving::KeepAlive> read_keep_alive(const Field& field);

}  // namespace moraine::api
