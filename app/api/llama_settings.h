#pragma once

#include "engine/generation.h"
#include "io/json.h"

namespace moraine::api {

// In llama-server's terms, as /props and a result of /completion report them.
Json describe_generation_settings(const GenerationRequest& generation);

}  // namespace moraine::api
