#pragma once

#include "app/cli/dialogue.h"
#include "app/cli/line_editor.h"

namespace moraine::cli {

// Takes turns and /commands from the terminal until the user leaves.
void converse(Dialogue& dialogue, LineEditor& editor);

}  // namespace moraine::cli
