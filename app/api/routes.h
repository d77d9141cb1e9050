#pragma once

#include <string>
#include <string_view>

#include "app/api/failure.h"
#include "app/api/model_choice.h"

// The handlers, a file for each group. A handler replies, or throws and leaves the reply to the Router.
namespace moraine::api {

inline constexpr std::string_view kJsonType = "application/json";

// A request that has been let in.
struct Call {
  http::Exchange& exchange;
  ModelChoice& model;  // chosen by reading the body: see delivery.h
  Clock::duration heartbeat;
  std::string_view path_tail;  // what follows the route's prefix, if it has one
  std::string& log_note;       // ends the request's line in the log
};

// own.cpp
void get_health(const Call& call);
void get_status(const Call& call);
void get_dashboard(const Call& call);
// Returns whether the route is one that tells how far loading has come. `error_body` is what any other would send.
using Handler = void (*)(const Call&);
bool answer_while_loading(http::Exchange& exchange, Handler handler, const std::string& error_body);
void take_profile(const Call& call);
// The loaded model that the query's `model` names, or else the main one, or else the one that was used last. Null if
// none is loaded, and a 404 if the named one is not.
std::unique_ptr<serving::Residency::Lease> watch_model(const Call& call);

// chat_page.cpp
void get_chat_page(const Call& call);
void send_chat_page(http::Exchange& exchange);

// metrics.cpp
void get_metrics(const Call& call);

// openai_completions.cpp
void create_completion(const Call& call);

// openai_chat.cpp
void create_chat_completion(const Call& call);
void count_chat_tokens(const Call& call);

// openai_error.cpp
std::string openai_error(const Failure& failure);

// responses.cpp
void create_response(const Call& call);
void count_response_tokens(const Call& call);

// anthropic.cpp
void create_message(const Call& call);
void count_message_tokens(const Call& call);
std::string anthropic_error(const Failure& failure);

// ollama.cpp
void ollama_chat(const Call& call);
void ollama_generate(const Call& call);
std::string ollama_error(const Failure& failure);

// embeddings.cpp
void create_embeddings(const Call& call);
void ollama_embed(const Call& call);
void ollama_embed_one(const Call& call);

// rerank.cpp
void rerank(const Call& call);

// models.cpp
void list_models(const Call& call);
void get_model(const Call& call);
void ollama_tags(const Call& call);
void ollama_show(const Call& call);
void ollama_running(const Call& call);
void ollama_version(const Call& call);
void ollama_pull(const Call& call);

// llama_completion.cpp
void llama_completion(const Call& call);
void llama_infill(const Call& call);

// llama_server.cpp
void tokenize(const Call& call);
void detokenize(const Call& call);
void apply_template(const Call& call);
void get_props(const Call& call);
std::string llama_server_error(const Failure& failure);

}  // namespace moraine::api
