#include "app/api/delivery.h"
#include "app/api/llama_settings.h"
#include "app/api/openai_request.h"
#include "app/chat/preparer.h"
#include "engine/sampling_defaults.h"
#include "text/tokenizer.h"

namespace moraine::api {
namespace {

Json pack_tokens(Packing packing, const std::vector<TokenId>& tokens) {
  Supervisor::keep(tokens.size() * sizeof(TokenId));
  return pack(packing, tokens);
}

}  // namespace

void tokenize(const Call& call) {
  Json tokens = read_for_model(call, [&](const Field& body) {
    const EncodeOptions options{.add_special = body["add_special"].boolean_or(false),
                                .parse_control = body["parse_special"].boolean_or(true)};
    const Packing packing = body["with_pieces"].boolean_or(false) ? Packing::kTokenPieces : Packing::kTokenIds;
    return pack_tokens(packing, call.model.engine().tokenizer().encode(body["content"].text_or(""), options));
  });
  send_json(call, {{"tokens", std::move(tokens)}});
}

void detokenize(const Call& call) {
  Json text = read_for_model(call, [&](const Field& body) {
    return pack_tokens(Packing::kTokenText, read_tokens(body["tokens"], call.model.engine().info().vocabulary));
  });
  send_json(call, {{"content", std::move(text)}});
}

void apply_template(const Call& call) {
  std::string prompt = read_for_model(call, [&](const Field& body) {
    return call.model.preparer().prompt(read_chat_request(body.json(), call.model.settings()).chat).text;
  });
  send_json(call, {{"prompt", std::move(prompt)}});
}

void get_props(const Call& call) {
  call.model.choose(call.exchange.query("model"));
  const EngineInfo info = call.model.engine().info();
  const Tokenizer& tokenizer = call.model.engine().tokenizer();
  const chat::Prompter* prompter = call.model.preparer().prompter(true);
  GenerationRequest defaults;
  apply_sampling(info.sampling, defaults);
  const Json params = describe_generation_settings(defaults);
  send_json(call, {{"default_generation_settings", {{"n_ctx", info.context}, {"params", params}}},
                   {"total_slots", info.parallel},
                   {"model_alias", info.model_name},
                   {"model_path", info.facts.file_name},
                   {"modalities", {{"vision", false}, {"audio", false}}},
                   {"chat_template", prompter ? call.model.engine().chat_template().source() : ""},
                   {"reply_syntax", prompter ? Json(syntax_name(prompter->syntax())) : Json()},
                   {"bos_token", tokenizer.piece(tokenizer.bos().value_or(-1))},
                   {"eos_token", tokenizer.piece(tokenizer.eos().value_or(-1))}});
}

std::string llama_server_error(const Failure& failure) {
  const int status = failure.status;
  const char* type = status == 401   ? "authentication_error"
                     : status == 403 ? "permission_error"
                     : status == 503 ? "unavailable_error"
                     : status >= 500 ? "server_error"
                                     : "invalid_request_error";
  Json error = {{"code", status}, {"message", failure.message}, {"type", type}};
  if (failure.overflow) {
    error.update({{"type", "exceed_context_size_error"},
                  {"n_prompt_tokens", failure.overflow->tokens},
                  {"n_ctx", failure.overflow->context}});
  }
  return to_text({{"error", std::move(error)}});
}

}  // namespace moraine::api
