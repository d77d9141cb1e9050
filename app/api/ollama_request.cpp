#include "app/api/ollama_request.h"

#include "app/api/reading.h"
#include "app/api/request_fields.h"

namespace moraine::api {
namespace {

// Options that say how to load a model, such as num_ctx, are ignored.
chat::Options read_ollama_options(const Field& body, const Vocabulary& vocabulary) {
  refuse_unsupported(body, kOllamaBody);
  const Sampling defaults{.temperature = 0.8F, .top_k = 40, .top_p = 0.9F};
  chat::Options options = read_options(body["options"], kOllamaOptions, vocabulary, defaults);
  read_logprobs(body, options.generation);
  if (const Field format = body["format"]; format.json().is_object()) {
    options.format = read_schema(format, false);
  } else if (format.is("json")) {
    options.format = any_object(format);
  } else if (format && !format.is("")) {
    format.expected("'json' or a JSON Schema");
  }
  options.stream = body["stream"].boolean_or(true);
  return options;
}

chat::Thinking read_thinking(const Field& field) {
  chat::Thinking thinking;
  if (field.json().is_string()) {
    read_effort(field, thinking);
  } else if (field) {
    thinking.on = field.boolean_or(true);
  }
  return thinking;
}

chat::Message read_message(const Field& field) {
  if (!field["images"].is_blank()) field["images"].expected("null, as only text is read");
  chat::Message message{.role = read_role(field["role"]),
                        .content = field["content"].text_or_empty(),
                        .call_id = field["tool_call_id"].text_or_empty(),
                        .name = (field["tool_name"] | field["name"]).text_or_empty()};
  if (message.role == chat::Role::kAssistant) {
    message.reasoning = field["thinking"].text_or_empty();
    for (const Field& call : field["tool_calls"].items_or_none(kMostItems)) {
      message.calls.push_back(read_function_call(call["id"], call["function"]));
    }
  }
  return message;
}

// With no prompt, a `keep_alive` of no time asks that the model be unloaded, as `ollama stop` does.
void refuse_unload(const Field& keep_alive) {
  const Json& time = keep_alive.json();
  const bool is_zero = time.is_string() ? keep_alive.text().starts_with('0') &&
                                              keep_alive.text().find_first_of("123456789") == std::string::npos
                                        : time == 0;
  if (is_zero) keep_alive.expected("another time, as the model stays loaded until `moraine serve` stops");
}

}  // namespace

chat::Request read_ollama_chat(const Json& json, const Vocabulary& vocabulary) {
  const Field body(json);
  chat::Request request{read_ollama_options(body, vocabulary)};
  request.may_truncate = body["truncate"].boolean_or(false);
  for (const Field& tool : body["tools"].items_or_none(kMostItems)) {
    if (!tool["type"].is_blank() && !tool["type"].is("function")) tool["type"].expected("'function'");
    request.conversation.tools.push_back(read_function(tool["function"]));
  }
  request.conversation.thinking = read_thinking(body["think"]);
  std::vector<chat::Message>& messages = request.conversation.messages;
  for (const Field& message : body["messages"].items_or_none(kMostItems)) messages.push_back(read_message(message));
  if (messages.empty()) {
    refuse_unload(body["keep_alive"]);
  } else {
    const chat::Message& last = messages.back();
    request.conversation.continues = last.role == chat::Role::kAssistant && last.calls.empty() && !last.content.empty();
  }
  return request;
}

GenerateRequest read_ollama_generate(const Json& json, const Vocabulary& vocabulary) {
  const Field body(json);
  // Member by member: GCC 12 destroys a nested aggregate twice if a later initialiser throws.
  GenerateRequest request;
  request.chat.options = read_ollama_options(body, vocabulary);
  request.chat.conversation.thinking = read_thinking(body["think"]);
  request.chat.field = "prompt";
  request.raw = body["raw"].boolean_or(false);
  for (const Field& templated : {body["system"], body["context"]}) {
    if (request.raw && !templated.is_blank()) templated.expected("null, as 'raw' is true");
  }
  if (const Field context = body["context"]) request.context = read_tokens(context, vocabulary.size);
  std::string system = body["system"].text_or_empty();
  std::string prompt = body["prompt"].text_or_empty();
  if (prompt.empty()) {
    refuse_unload(body["keep_alive"]);
    return request;
  }
  std::vector<chat::Message>& messages = request.chat.conversation.messages;
  if (!system.empty()) messages.push_back({chat::Role::kSystem, std::move(system)});
  messages.push_back({chat::Role::kUser, std::move(prompt)});
  return request;
}

}  // namespace moraine::api
