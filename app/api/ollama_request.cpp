#include "app/api/ollama_request.h"

#include "app/api/history_text.h"
#include "app/api/infill_request.h"
#include "app/api/reading.h"
#include "app/api/request_fields.h"
#include "core/ascii.h"

namespace moraine::api {
namespace {

// Options that say how to load a model, such as num_ctx, are ignored.
chat::Options read_ollama_options(const Field& body, const ReadSettings& settings) {
  refuse_unsupported(body, kOllamaBody);
  const Sampling defaults{.temperature = 0.8F, .top_k = 40, .top_p = 0.9F};
  chat::Options options = read_options(body["options"], kOllamaOptions, settings, defaults);
  read_logprobs(body, options.generation);
  // Privacy must not depend on whether a client puts the cache's fields among the options or beside them.
  if (!body["cache_salt"].is_blank()) options.generation.cache_scope = read_cache_scope(body, settings);
  if (!body["cache_prompt"].boolean_or(true)) options.generation.uses_cache = false;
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

chat::Message read_ollama_message(const Field& field, const std::vector<chat::Message>& earlier) {
  chat::Message message{.role = read_role(field["role"]),
                        .content = field["content"].text_or(""),
                        .call_id = field["tool_call_id"].text_or(""),
                        .name = (field["tool_name"] | field["name"]).text_or("")};
  if (const Field images = field["images"]; !images.is_blank()) {
    if (is_users_choice(message.role, earlier)) images.expected("null, as only text is read");
    chat::append_paragraph(message.content, omission_note("image"));
  }
  if (message.role == chat::Role::kAssistant) {
    message.reasoning = field["thinking"].text_or("");
    for (const Field& call : field["tool_calls"].items_or_none(kMostItems)) {
      message.calls.push_back(read_function_call(call["id"], call["function"]));
    }
  }
  return message;
}

// Editors that write the model's markers themselves may ask for a raw prompt by the template that adds nothing.
bool has_raw_template(const Field& body) {
  const Field field = body["template"];
  if (field.is_blank()) return false;
  const std::string_view source = ascii::trim(field.text());
  if (source == "{{ .Prompt }}" || source == "{{.Prompt}}") return true;
  field.expected("null or '{{ .Prompt }}', as the model's own chat template is used");
}

}  // namespace

chat::Request read_ollama_chat(const Json& json, const ReadSettings& settings) {
  const Field body(json);
  chat::Request request{read_ollama_options(body, settings)};
  for (const Field& field : {body["template"], body["suffix"]}) {
    if (!field.is_blank()) field.expected("null, as only /api/generate takes it");
  }
  request.may_truncate = body["truncate"].boolean_or(false);
  for (const Field& tool : body["tools"].items_or_none(kMostItems)) {
    if (!tool["type"].is_blank() && !tool["type"].is("function")) tool["type"].expected("'function'");
    request.conversation.tools.push_back(read_function(tool["function"]));
  }
  request.conversation.thinking = read_thinking(body["think"]);
  std::vector<chat::Message>& messages = request.conversation.messages;
  for (const Field& message : body["messages"].items_or_none(kMostItems))
    messages.push_back(read_ollama_message(message, messages));
  if (!messages.empty()) {
    const chat::Message& last = messages.back();
    request.conversation.continues = last.role == chat::Role::kAssistant && last.calls.empty() && !last.content.empty();
  }
  return request;
}

GenerateRequest read_ollama_generate(const Json& json, const ReadSettings& settings) {
  const Field body(json);
  // Member by member: GCC 12 destroys a nested aggregate twice if a later initialiser throws.
  GenerateRequest request;
  request.chat.options = read_ollama_options(body, settings);
  request.chat.conversation.thinking = read_thinking(body["think"]);
  request.chat.field = "prompt";
  request.raw = has_raw_template(body) || body["raw"].boolean_or(false);
  for (const Field& templated : {body["system"], body["context"]}) {
    if (request.raw && !templated.is_blank()) templated.expected("null, as the prompt is raw");
  }
  if (const Field context = body["context"]) request.context = read_tokens(context, settings.vocabulary.size);
  if (const Field suffix = body["suffix"]; !suffix.is_blank()) {
    if (!request.context.empty()) body["context"].expected("null, as there is a 'suffix'");
    request.infill = read_suffix_prompt(body["prompt"], suffix, settings.vocabulary);
    return request;
  }
  std::string system = body["system"].text_or("");
  std::string prompt = body["prompt"].text_or("");
  if (prompt.empty()) return request;
  std::vector<chat::Message>& messages = request.chat.conversation.messages;
  if (!system.empty()) messages.push_back({chat::Role::kSystem, std::move(system)});
  messages.push_back({chat::Role::kUser, std::move(prompt)});
  return request;
}

}  // namespace moraine::api
