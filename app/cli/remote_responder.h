// `moraine run --url`: a chat through a server's /v1/chat/completions.
#pragma once

#include "app/cli/commands.h"
#include "app/cli/dialogue.h"
#include "app/cli/server_client.h"

namespace moraine::cli {

// Asks the server for its models, and so settles what the arguments are: `options.model` becomes the name that the
// server has for it, or empty for the server's default, and a lone argument that is no model's name becomes the prompt.
// It also sets `options.asks_for_progress`.
void settle_remote_model(ServerClient& server, RunOptions& options);

// `server` and `options` outlive it.
Responder remote_responder(ServerClient& server, const RunOptions& options);

}  // namespace moraine::cli
