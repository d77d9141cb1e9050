#pragma once

#include "app/cli/commands.h"
#include "app/cli/dialogue.h"

namespace moraine::cli {

// Downloads and loads the model, which lives as long as the Responder does.
Responder local_responder(Config config, const RunOptions& options);

}  // namespace moraine::cli
