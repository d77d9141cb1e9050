#include <algorithm>

#include "app/api/delivery.h"
#include "app/api/reading.h"
#include "app/chat/preparer.h"
#include "app/timestamp.h"
#include "core/ascii.h"
#include "io/config/sampling_keys.h"

// How each protocol lists and describes the models. None of it loads one.
namespace moraine::api {
namespace {

// Clients compare this version with the Ollama release that brought a feature, so it names the API that is spoken, not
// Moraine.
constexpr std::string_view kOllamaVersion = "0.14.0";

void send_plain(const Call& call, const Json& body) { call.exchange.reply(200, kJsonType, to_text(body)); }

// As Ollama names them, for a model that has opened.
Json capabilities_of(const EngineInfo& info) {
  Json capabilities = Json::array();
  if (info.kind == ModelKind::kChat && !info.architecture.empty()) capabilities.push_back("completion");
  if (info.kind == ModelKind::kRerank) capabilities.push_back("rerank");
  if (info.facts.declares_pooling) capabilities.push_back("embedding");
  return capabilities;
}

// OpenAI's fields, and those of Anthropic and llama-server, whose clients ask at the same path.
Json describe_model(const Call& call, const serving::ServedModel& model, std::string_view id) {
  const EngineInfo info = model.info();
  return {{"id", id},
          {"object", "model"},
          {"created", info.facts.modified},
          {"owned_by", "moraine"},
          {"max_model_len", info.context},
          {"type", "model"},
          {"display_name", info.model_name},
          {"created_at", format_timestamp(info.facts.modified)},
          {"capabilities", capabilities_of(info)},
          {"loaded", call.model.residency().watch(model) != nullptr},
          {"lifecycle", "active"},
          {"max_input_tokens", info.context},
          {"meta",
           {{"n_ctx", info.context},
            {"n_vocab", info.vocabulary},
            {"n_embd", info.facts.width},
            {"n_params", info.facts.parameters},
            {"size", info.facts.file_bytes}}}};
}

std::string format_parameters(uint64_t count) {
  const auto number = static_cast<double>(count);
  if (number >= 1e9) return fmt::format("{:.1f}B", number / 1e9);
  return number >= 1e6 ? fmt::format("{:.1f}M", number / 1e6) : fmt::format("{:.0f}K", number / 1e3);
}

Json ollama_details(const EngineInfo& info) {
  return {{"parent_model", ""},
          {"format", "gguf"},
          {"family", info.architecture},
          {"families", Json::array({info.architecture})},
          {"parameter_size", format_parameters(info.facts.parameters)},
          {"quantization_level", info.facts.format}};
}

Json ollama_entry(const EngineInfo& info) {
  return {{"name", info.model_name},
          {"model", info.model_name},
          {"modified_at", format_timestamp(info.facts.modified)},
          {"size", info.facts.file_bytes},
          {"digest", info.facts.digest},
          {"details", ollama_details(info)}};
}

// A line for each value that the settings or the model file give, under the name that `options` has for it.
std::string ollama_parameters(const EngineInfo& info) {
  std::string lines = fmt::format("num_ctx {}", info.context);
  for (const SamplingKey& key : kSamplingKeys) {
    const std::optional<double>& value = info.sampling.*key.member;
    if (value) lines += fmt::format("\n{} {}", key.name.substr(key.name.find('.') + 1), *value);
  }
  if (info.sampling.max_tokens) lines += fmt::format("\nnum_predict {}", *info.sampling.max_tokens);
  return lines;
}

// What `moraine pull` takes for one of Ollama's names. Only names on Hugging Face carry over, and only those that a
// shell reads as one word.
std::string pull_argument(std::string_view name) {
  constexpr size_t kLongest = 256;
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyz0123456789._-/:";
  constexpr std::string_view kDefaultTag = ":latest";
  if (name.ends_with(kDefaultTag)) name.remove_suffix(kDefaultTag.size());
  const bool is_plain = name.size() <= kLongest && ascii::lower(name).find_first_not_of(kPlain) == std::string::npos;
  for (const std::string_view hub : {"hf.co/", "huggingface.co/", "hf:"}) {
    if (is_plain && name.starts_with(hub)) return fmt::format("hf:{}", name.substr(hub.size()));
  }
  return "hf:ORG/REPO[:QUANT]";
}

}  // namespace

void list_models(const Call& call) {
  call.model.lineup().refresh();
  Json data = Json::array(), entries = Json::array();
  for (const serving::ServedModel* model : call.model.lineup().all()) {
    data.push_back(describe_model(call, *model, model->name()));
    entries.push_back(ollama_entry(model->info()));
  }
  send_plain(call, {{"object", "list"},
                    {"data", data},
                    {"models", entries},  // llama-server lists them in both forms
                    {"has_more", false},
                    {"first_id", data.empty() ? Json() : data.front()["id"]},
                    {"last_id", data.empty() ? Json() : data.back()["id"]}});
}

void get_model(const Call& call) {
  send_plain(call, describe_model(call, call.model.find(call.path_tail), call.path_tail));
}

void ollama_tags(const Call& call) {
  call.model.lineup().refresh();
  Json entries = Json::array();
  for (const serving::ServedModel* model : call.model.lineup().all()) entries.push_back(ollama_entry(model->info()));
  send_plain(call, {{"models", entries}});
}

void ollama_show(const Call& call) {
  read_body(call.exchange, [&](const Field& body) { call.model.choose((body["model"] | body["name"]).text_or("")); });
  const EngineInfo info = call.model.engine().info();
  const chat::Prompter* prompter = call.model.preparer().prompter();
  Json capabilities = capabilities_of(info);
  if (prompter) capabilities.push_back("tools");
  if (call.model.settings().vocabulary.encode_infill) capabilities.push_back("insert");
  if (prompter && prompter->traits().knows_reasoning) capabilities.push_back("thinking");
  send_json(call, {{"modelfile", ""},
                   {"parameters", ollama_parameters(info)},
                   {"template", prompter ? call.model.engine().chat_template().source() : ""},
                   {"details", ollama_details(info)},
                   {"model_info",
                    {{"general.architecture", info.architecture},
                     {"general.basename", info.model_name},
                     {"general.parameter_count", info.facts.parameters},
                     {info.architecture + ".context_length", info.context},
                     {info.architecture + ".embedding_length", info.facts.width}}},
                   {"capabilities", std::move(capabilities)},
                   {"modified_at", format_timestamp(info.facts.modified)}});
}

void ollama_running(const Call& call) {
  constexpr std::chrono::seconds kCentury{int64_t{100} * 365 * 24 * 3600};
  Json entries = Json::array();
  for (const auto& [model, time_left] : call.model.residency().loaded()) {
    const EngineInfo info = model->info();
    const auto left = std::min(std::chrono::floor<std::chrono::seconds>(time_left), kCentury);
    Json entry = ollama_entry(info);
    entry["size"] = info.ram_bytes + info.vram_bytes;  // Clients show size_vram as a share of it.
    entry["size_vram"] = info.vram_bytes;
    entry["expires_at"] = format_timestamp(std::time(nullptr) + left.count());
    entry["context_length"] = info.context;
    entries.push_back(std::move(entry));
  }
  send_plain(call, {{"models", entries}});
}

void ollama_version(const Call& call) { send_plain(call, {{"version", kOllamaVersion}}); }

void ollama_pull(const Call& call) {
  const std::string name =
      read_body(call.exchange, [](const Field& body) { return (body["model"] | body["name"]).text_or(""); });
  bad_input("the server does not download models such as {}: on its machine, run `moraine pull {}`{}", quote(name),
            pull_argument(name), call.model.lineup().is_configured() ? ", and serve that model" : "");
}

}  // namespace moraine::api
