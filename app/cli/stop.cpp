#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "app/cli/server_client.h"
#include "io/config/config_file.h"

namespace moraine::cli {

void stop_command(const StopOptions& options) {
  constexpr long kPatienceSeconds = 3600;  // The model may have replies to finish, and KV to write.
  ServerClient server(options.url, load_config(options.config_file, options.settings).server, kPatienceSeconds);
  const Json reply = server.post("/api/generate", {{"model", options.name}, {"keep_alive", 0}, {"stream", false}});
  if (text_at(reply, "/done_reason") != "unload") {
    fail(Fault::kInternal, "the server at {} keeps {} loaded", server.origin(), quote(options.name));
  }
  print(fmt::format("stopped {}\n", options.name));
}

}  // namespace moraine::cli
