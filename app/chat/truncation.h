#pragma once

#include "app/chat/preparer.h"

namespace moraine::chat {

// If the request allows it and its prompt does not fit in `context` tokens, drops the fewest of its oldest messages
// that leave room for a reply, and returns how many. System messages and the last turn stay, a call goes with its
// results, and what is left opens with a user's message. The prompt may still be too long.
size_t truncate(Request& request, const Preparer& preparer, int context);

}  // namespace moraine::chat
