#include "app/api/router.h"

#include <algorithm>
#include <array>

#include "app/api/access.h"
#include "app/chat/preparer.h"
#include "core/log.h"
#include "engine/engine.h"

namespace moraine::api {
namespace {

constexpr std::string_view kHealthPath = "/health";

struct Route {
  std::string_view method;
  std::string_view path;
  void (*handle)(const Call&);
  bool is_prefix = false;
};

constexpr std::array kRoutes = {
    Route{"GET", kHealthPath, get_health},
    Route{"GET", "/status", get_status},
    Route{"GET", "/metrics", get_metrics},
    Route{"GET", "/", get_dashboard},
    Route{"POST", "/profile", take_profile},
    Route{"GET", "/v1/models", list_models},
    Route{"GET", "/v1/models/", get_model, true},
    Route{"POST", "/v1/completions", create_completion},
    Route{"POST", "/v1/chat/completions", create_chat_completion},
    Route{"POST", "/v1/responses", create_response},
    Route{"POST", "/v1/embeddings", create_embeddings},
    Route{"POST", "/v1/messages", create_message},
    Route{"POST", "/v1/messages/count_tokens", count_message_tokens},
    Route{"POST", "/api/chat", ollama_chat},
    Route{"POST", "/api/generate", ollama_generate},
    Route{"POST", "/api/embed", ollama_embed},
    Route{"POST", "/api/embeddings", ollama_embed_one},
    Route{"GET", "/api/tags", ollama_tags},
    Route{"POST", "/api/show", ollama_show},
    Route{"GET", "/api/ps", ollama_running},
    Route{"GET", "/api/version", ollama_version},
    Route{"POST", "/tokenize", tokenize},
    Route{"POST", "/detokenize", detokenize},
    Route{"POST", "/apply-template", apply_template},
    Route{"GET", "/props", get_props},
};

const Route& find_route(http::Exchange& exchange, std::string_view path) {
  const auto* route = std::ranges::find_if(
      kRoutes, [&](const Route& each) { return each.is_prefix ? path.starts_with(each.path) : path == each.path; });
  if (route == kRoutes.end()) {
    throw http::Refusal(
        404, fmt::format("there is no route {}; the base URL ends in /v1 for OpenAI clients alone", quote(path)));
  }
  if (route->method != (exchange.method() == "HEAD" ? "GET" : exchange.method())) {
    exchange.set_header("Allow", route->method);
    throw http::Refusal(405, fmt::format("{} takes {}, not {}", quote(path), route->method, quote(exchange.method())));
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

// The protocol goes by the path, since a request may be refused before it has a route.
std::string error_body(const http::Exchange& exchange, const Failure& failure) {
  constexpr std::array kLlamaServerPaths = {"/tokenize", "/detokenize", "/apply-template", "/props"};
  const std::string_view path = route_path(exchange);
  if (path.starts_with("/api/")) return ollama_error(failure);
  if (path.starts_with("/v1/messages") || exchange.header("anthropic-version")) return anthropic_error(failure);
  return std::ranges::count(kLlamaServerPaths, path) > 0 ? llama_server_error(failure) : openai_error(failure);
}

}  // namespace

Router::Router(Config::Server settings) : settings_(std::move(settings)) {}

Router::~Router() = default;

void Router::open(Engine& engine) {
  preparer_ = std::make_unique<chat::Preparer>(engine);
  engine_ = &engine;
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
      note = quote(failure.message);
      if (failure.status == 500) level = log::Level::kError;
      if (failure.status == 429 || failure.status == 503) exchange.set_header("Retry-After", "1");
      // A stream has had the failure as its last event. A whole reply that has begun is cut short.
      if (exchange.status() == 0) exchange.reply(failure.status, kJsonType, error_body(exchange, failure));
    }
  } catch (const http::Disconnected&) {
    note = "cancelled, as the connection closed";
  }
  const bool polled = exchange.status() == 200 && (exchange.path() == "/status" || exchange.path() == "/metrics");
  if (polled || exchange.path() == kHealthPath) return;  // These would drown the rest.
  const std::string request =
      exchange.method().empty() ? "unreadable request" : quote(exchange.method() + " " + exchange.path());
  log::write(level, fmt::format("{} {} in {:.0f} ms{}{}", request,
                                exchange.status() == 0 ? "unanswered" : std::to_string(exchange.status()),
                                1000 * seconds_since(start), note.empty() ? "" : ": ", note));
}

void Router::dispatch(http::Exchange& exchange, std::string& log_note) const {
  exchange.read_head();
  check_origin(exchange, settings_);
  if (exchange.method() == "OPTIONS") return answer_preflight(exchange);

  const std::string_view path = route_path(exchange);
  if (path != kHealthPath) check_api_key(exchange, settings_.api_key);
  const Route& route = find_route(exchange, path);
  Engine* engine = engine_;
  if (!engine) throw http::Refusal(503, "the model is loading");
  const auto heartbeat = std::chrono::round<Clock::duration>(std::chrono::duration<double>(settings_.heartbeat));
  route.handle({exchange, *engine, *preparer_, heartbeat, path.substr(route.path.size()), log_note});
}

}  // namespace moraine::api
