#include "app/api/route_table.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace moraine::api {
namespace {

constexpr std::array kRoutes = {
    Route{"GET", "/health", get_health},
    Route{"GET", "/v1/health", get_health},
    Route{"GET", "/status", get_status},
    Route{"GET", "/metrics", get_metrics},
    Route{"GET", "/", get_dashboard},
    Route{"GET", "/chat", get_chat_page},
    Route{"POST", "/profile", take_profile},
    Route{"GET", "/v1/models", list_models},
    Route{"GET", "/models", list_models},
    Route{"GET", "/v1/models/", get_model, Purpose::kDescribe, true},
    Route{"POST", "/v1/completions", create_completion},
    Route{"POST", "/v1/chat/completions", create_chat_completion},
    Route{"POST", "/chat/completions", create_chat_completion},
    Route{"POST", "/v1/chat/completions/input_tokens", count_chat_tokens},
    Route{"POST", "/chat/completions/input_tokens", count_chat_tokens},
    Route{"POST", "/v1/responses", create_response},
    Route{"POST", "/responses", create_response},
    Route{"POST", "/v1/responses/input_tokens", count_response_tokens},
    Route{"POST", "/responses/input_tokens", count_response_tokens},
    Route{"POST", "/v1/embeddings", create_embeddings, Purpose::kEmbed},
    Route{"POST", "/v1/rerank", rerank, Purpose::kRerank},
    Route{"POST", "/v2/rerank", rerank, Purpose::kRerank},
    Route{"POST", "/rerank", rerank, Purpose::kRerank},
    Route{"POST", "/v1/reranking", rerank, Purpose::kRerank},
    Route{"POST", "/reranking", rerank, Purpose::kRerank},
    Route{"POST", "/v1/messages", create_message},
    Route{"POST", "/v1/messages/count_tokens", count_message_tokens},
    Route{"POST", "/api/chat", ollama_chat, Purpose::kDescribe},
    Route{"POST", "/api/generate", ollama_generate, Purpose::kDescribe},
    Route{"POST", "/api/embed", ollama_embed, Purpose::kEmbed},
    Route{"POST", "/api/embeddings", ollama_embed_one, Purpose::kEmbed},
    Route{"GET", "/api/tags", ollama_tags},
    Route{"POST", "/api/show", ollama_show, Purpose::kDescribe},
    Route{"GET", "/api/ps", ollama_running},
    Route{"GET", "/api/version", ollama_version},
    Route{"POST", "/api/pull", ollama_pull},
    Route{"POST", "/completion", llama_completion},
    Route{"POST", "/completions", llama_completion},
    Route{"POST", "/infill", llama_infill},
    Route{"POST", "/tokenize", tokenize, Purpose::kDescribe},
    Route{"POST", "/detokenize", detokenize, Purpose::kDescribe},
    Route{"POST", "/apply-template", apply_template},
    Route{"GET", "/props", get_props, Purpose::kDescribe},
};

// A route of another server's, with the paths below it, and why it is absent here.
struct Absent {
  std::string_view path;  // without /v1
  std::string_view reason;
};

constexpr std::string_view kNotManaged = "models are not managed over HTTP: see `moraine pull` and `moraine import`";
constexpr std::string_view kNoStoredObjects =
    "nothing is stored between requests, and the server does not compact them";
constexpr std::string_view kNoOtherMedia = "only text is read and written";

constexpr auto kAbsent = std::to_array<Absent>({
    {"/api/create", kNotManaged},
    {"/api/copy", kNotManaged},
    {"/api/delete", kNotManaged},
    {"/api/push", kNotManaged},
    {"/api/blobs", kNotManaged},
    {"/models/load", "a model is loaded when it is asked for"},
    {"/models/unload", "see `moraine stop`"},
    {"/responses", kNoStoredObjects},
    {"/conversations", kNoStoredObjects},
    {"/files", kNoStoredObjects},
    {"/batches", kNoStoredObjects},
    {"/messages/batches", kNoStoredObjects},
    {"/audio", kNoOtherMedia},
    {"/images", kNoOtherMedia},
    {"/embedding", "embeddings are at /v1/embeddings"},
    {"/slots", "/status shows what is running"},
    {"/lora-adapters", "no adapters are loaded"},
});

constexpr std::string_view kVersion = "/v1";

bool is_at_or_below(std::string_view path, std::string_view top) {
  return path.starts_with(top) && (path.size() == top.size() || path[top.size()] == '/');
}

std::string_view without_version(std::string_view path) {
  return is_at_or_below(path, kVersion) ? path.substr(kVersion.size()) : path;
}

// The route that was meant by a client whose base URL has a part too many, or lacks /v1. Empty if there is none.
std::string intended_path(std::string_view path) {
  if (std::string versioned = fmt::format("{}{}", kVersion, path); find_route(versioned)) return versioned;
  for (const std::string_view extra : {kVersion, std::string_view("/api")}) {
    if (!is_at_or_below(path, extra)) continue;
    const std::string_view rest = path.substr(extra.size());
    if (find_route(rest)) return std::string(rest);
  }
  return {};
}

}  // namespace

const Route* find_route(std::string_view path) {
  const auto* route = std::ranges::find_if(
      kRoutes, [&](const Route& each) { return each.is_prefix ? path.starts_with(each.path) : path == each.path; });
  return route == kRoutes.end() ? nullptr : route;
}

std::string explain_missing_route(std::string_view path) {
  std::string message = "there is no route " + quote(path);
  const auto* absent = std::ranges::find_if(
      kAbsent, [&](const Absent& each) { return is_at_or_below(without_version(path), each.path); });
  if (absent != kAbsent.end()) return fmt::format("{}: {}", message, absent->reason);
  const std::string intended = intended_path(path);
  return intended.empty() ? message : fmt::format("{}, but there is {}: check the base URL", message, quote(intended));
}

bool is_llama_server_route(const Route& route) {
  constexpr std::array kHandlers = {llama_completion, llama_infill, tokenize, detokenize, apply_template, get_props};
  return std::ranges::count(kHandlers, route.handle) > 0;
}

}  // namespace moraine::api
