#pragma once

#include <string>

#include "engine/generation.h"

namespace moraine {

// Tokens a second; 0 when too little happened to tell.
double prefill_speed(const Finish& finish);
double decode_speed(const Finish& finish);

// Such as "prompt 12 tokens at 310.2 tok/s, reply 40 tokens at 31.5 tok/s".
std::string describe_speed(const Finish& finish);

}  // namespace moraine
