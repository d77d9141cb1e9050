#include "app/api/router.h"

#include "app/api/access.h"
#include "app/api/route_table.h"
#include "core/log.h"

namespace moraine::api {
namespace {

const Route& require_route(http::Exchange& exchange, std::string_view path) {
  const Route* route = find_route(path);
  if (!route) throw http::HttpError(404, explain_missing_route(path));
  if (route->method != (exchange.method() == "HEAD" ? "GET" : exchange.method())) {
    exchange.set_header("Allow", route->method);
    throw http::HttpError(405,
                          fmt::format("{} takes {}, not {}", quote(path), route->method, quote(exchange.method())));
  }
  return *route;
}

// Base URLs get joined to paths with a slash too many.
std::string_view route_path(const http::Exchange& exchange) {
  std::string_view path = exchange.path();
  if (path.starts_with("//")) path.remove_prefix(1);
  if (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  return path;
}

bool is_health_check(const http::Exchange& exchange) {
  const Route* route = find_route(route_path(exchange));
  return route && route->handle == get_health;
}

// The protocol goes by the path, since a request may be refused before it has a route.
std::string error_body(const http::Exchange& exchange, const Failure& failure) {
  const std::string_view path = route_path(exchange);
  if (path.starts_with("/api/")) return ollama_error(failure);
  if (path.starts_with("/v1/messages") || exchange.header("anthropic-version")) return anthropic_error(failure);
  const Route* route = find_route(path);
  return route && is_llama_server_route(*route) ? llama_server_error(failure) : openai_error(failure);
}

}  // namespace

Router::Router(Config::Server settings)
    : settings_(std::move(settings)), checks_host_(settings_.api_keys.empty() && is_loopback(settings_.host)) {}

void Router::open(serving::Lineup& lineup, serving::Residency& residency) {
  lineup_ = &lineup;
  residency_ = &residency;
}

void Router::handle(http::Exchange& exchange) const {
  const Clock::time_point start = Clock::now();
  std::string note;
  log::Level level = log::Level::kInfo;
  try {
    try {
      dispatch(exchange, note);
    } catch (const std::exception&) {
      const Failure failure = current_failure();
      note = failure.log_text;
      if (failure.status == 500) level = log::Level::kError;
      if (failure.status == 429 || failure.status == 503) exchange.set_header("Retry-After", "1");
      // A stream has had the failure as its last event. A whole reply that has begun is cut short.
      if (exchange.status() == 0) exchange.reply(failure.status, kJsonType, error_body(exchange, failure));
    }
  } catch (const http::Disconnected&) {
    note = "cancelled, as the connection closed";
  }
  const bool is_routine = exchange.status() == 200 || (exchange.status() == 503 && residency_ == nullptr);
  const bool polled = is_routine && (exchange.path() == "/status" || exchange.path() == "/metrics");
  if (polled || is_health_check(exchange)) return;  // These would drown the rest.
  const std::string request =
      exchange.method().empty() ? "unreadable request" : quote(exchange.method() + " " + exchange.path());
  log::write(level, fmt::format("{} {} in {:.0f} ms{}{}", request,
                                exchange.status() == 0 ? "unanswered" : std::to_string(exchange.status()),
                                1000 * seconds_since(start), note.empty() ? "" : ": ", note));
}

void Router::dispatch(http::Exchange& exchange, std::string& log_note) const {
  exchange.read_head();
  if (checks_host_ && !is_health_check(exchange)) check_host(exchange, settings_);
  check_origin(exchange, settings_);
  if (exchange.method() == "OPTIONS") return answer_preflight(exchange);

  const std::string_view path = route_path(exchange);
  const std::string_view key = is_health_check(exchange) ? "" : check_api_key(exchange, settings_.api_keys);
  const Route& route = require_route(exchange, path);
  serving::Residency* residency = residency_;
  if (residency == nullptr) {
    constexpr const char* kLoading = "the model is loading";
    if (answer_while_loading(exchange, route.handle, error_body(exchange, {.status = 503, .message = kLoading})))
      return;
    throw http::HttpError(503, kLoading);
  }
  const auto heartbeat = std::chrono::round<Clock::duration>(std::chrono::duration<double>(settings_.heartbeat));
  // A lone key has no one to be kept apart from, so it can be changed without the loss of what is stored.
  ModelChoice model(*lineup_, *residency, route.purpose, settings_.api_keys.size() > 1 ? key : "");
  route.handle({exchange, model, heartbeat, path.substr(route.path.size()), log_note});
}

}  // namespace moraine::api
