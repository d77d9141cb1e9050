#include <csignal>

#include "app/api/access.h"
#include "app/api/router.h"
#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "app/http/server.h"
#include "core/log.h"
#include "engine/plan/scratch.h"
#include "engine/runtime.h"
#include "hub/stored_models.h"
#include "io/probe/host_limits.h"

namespace moraine::cli {
namespace {

// Short replies finish in this time. A long one would not in any time that a service manager allows.
constexpr std::chrono::seconds kDrainTime{2};

std::vector<Config::Model> stored_models() {
  std::vector<Config::Model> models;
  for (const hub::StoredModel& stored : hub::stored_models())
    models.push_back({.path = stored.path, .name = stored.name});
  return models;
}

// No plan exists yet, so requests get what the leanest would give them.
void announce_stored(serving::Lineup& lineup, http::Server& server) {
  const size_t count = lineup.all().size();
  if (count == 0)
    log::warning("no model is stored yet: `moraine pull hf:ORG/REPO[:QUANT]` gets one, which is then served");
  if (count > 0)
    log::info("serving the {} that `moraine list` shows, each loaded when it is asked for",
              format_count(count, "model"));
  const ClientRoom room = least_client_room(probe_host_limits().available_memory);
  server.set_limits(room.request_bytes, room.connections);
}

}  // namespace

void serve_command(const ServeOptions& options) {
  exit_on_signal(0);  // A load that is cut short leaves nothing to save.
  http::limit_malloc_arenas();
  Config config = read_any_settings(options);
  config.server.host = options.host.value_or(config.server.host);
  const std::string& host = config.server.host;

  // The port is taken first, so that a clash shows before a load of minutes and /health can report that load. The
  // models are declared first, so that they outlive the handlers.
  const Wakeup failed;
  std::optional<serving::Lineup> lineup;
  std::optional<serving::Residency> residency;
  api::Router router(config.server);
  std::optional<http::Server> server(std::in_place, host, options.port.value_or(config.server.port),
                                     http::Timeouts(config.server.client_timeout),
                                     [&](http::Exchange& exchange) { router.handle(exchange); });
  if (!config.model.path.empty()) locate_for_loading(config);
  locate_further_models(config);
  lineup.emplace(config, std::make_shared<Runtime>(config), stored_models);
  if (!lineup->is_configured()) announce_stored(*lineup, *server);
  residency.emplace(*lineup, serving::Residency::Listeners{
                                 .on_load = [&](uint64_t request_bytes,
                                                int connections) { server->set_limits(request_bytes, connections); },
                                 .on_failure = [&] { failed.set(); }});

  std::optional<SignalCatcher> stop(std::in_place, std::initializer_list<int>{SIGINT, SIGTERM});
  if (!api::is_loopback(host) && config.server.api_keys.empty()) {
    log::warning("anyone who can reach this machine can use the server; set server.api_key to prevent that");
  }
  router.open(*lineup, *residency);
  log::info("listening on http://{}:{}", host.find(':') == std::string::npos ? host : "[" + host + "]", server->port());
  std::array watched{stop->caught().watch(), failed.watch()};
  wait_for_any(watched);
  stop.reset();  // A second signal ends the process at once.

  log::info("stopping");
  server->drain(kDrainTime);
  residency->refuse_loads();
  server.reset();
  const bool is_quiet = residency->close();
  // Only a new process can use a GPU that has failed, so this one makes way for it.
  const std::exception_ptr failure = residency->failure();
  if (!is_quiet) std::_Exit(failure ? static_cast<int>(Fault::kInternal) : 0);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace moraine::cli
