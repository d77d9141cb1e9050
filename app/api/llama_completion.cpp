#include <algorithm>

#include "app/api/delivery.h"
#include "app/api/infill_request.h"
#include "app/api/llama_settings.h"
#include "app/api/reading.h"
#include "app/api/request_fields.h"
#include "app/chat/preparer.h"
#include "core/ascii.h"
#include "text/tokenizer.h"

// llama-server's own /completion and /infill, whose fields and reply differ from those of OpenAI's /v1/completions.
namespace moraine::api {
namespace {

using chat::Replies;
using chat::Reply;

constexpr size_t kMostResponseFields = 256;

std::vector<TokenId> read_prompt(const Field& field, const Engine& engine) {
  // This route's callers write the whole prompt, markers included.
  const auto encode = [&](const Field& text, bool is_first) {
    return engine.tokenizer().encode(text.text(), {.add_special = is_first, .parse_control = true});
  };
  const int vocabulary = engine.info().vocabulary;
  if (field.json().is_string()) return encode(field, true);
  if (field.json().is_object()) {
    if (const Field media = field["multimodal_data"]; !media.is_blank()) media.expected("null, as only text is read");
    return encode(field["prompt_string"], true);
  }
  if (!field.json().is_array()) field.expected("a string, or an array of token ids and strings");
  if (std::ranges::none_of(field.json(), &Json::is_string)) return read_tokens(field, vocabulary);
  std::vector<TokenId> tokens;
  std::optional<TokenId> eos;  // that the file asks for, and that belongs after the last part
  for (const Field& part : field.items(kMostItems)) {
    if (!part.json().is_string()) {
      tokens.push_back(part.integer(0, vocabulary - 1));
      continue;
    }
    const bool is_first = tokens.empty() && !eos;
    const std::vector<TokenId> more = encode(part, is_first);
    tokens.insert(tokens.end(), more.begin(), more.end());
    if (is_first && engine.tokenizer().adds_eos()) {
      eos = tokens.back();
      tokens.pop_back();
    }
  }
  if (eos) tokens.push_back(*eos);
  return tokens;
}

// An array with a token id in it is one prompt, and any other is a list of prompts.
std::vector<std::vector<TokenId>> read_prompts(const Field& field, const Engine& engine, size_t most) {
  const Json& json = field.json();
  const bool is_list = json.is_array() && !json.empty() && std::ranges::none_of(json, &Json::is_number);
  std::vector<std::vector<TokenId>> prompts;
  for (const Field& each : is_list ? field.items(most) : std::vector{field}) {
    prompts.push_back(read_prompt(each, engine));
    if (prompts.back().empty()) each.expected("a prompt with at least one token");
    check_fits(prompts.back(), engine.info().context);
  }
  return prompts;
}

std::string_view stop_type(const Reply& reply) {
  // A line limit ends a reply as a stop string with no text does.
  if (reply.ending() == Reply::Ending::kStopString) return reply.finish.value().detail.empty() ? "limit" : "word";
  return reply.ending() == Reply::Ending::kLength ? "limit" : "eos";
}

// The members of `result` that `paths` such as "timings/prompt_n" name, each under its whole path.
Json select(const Json& result, const std::vector<std::string>& paths) {
  Json selected = Json::object();
  for (const std::string& path : paths) {
    const Json* value = &result;
    for (const std::string_view name : ascii::split(path, '/')) {
      const std::string key(name);
      value = value && value->contains(key) ? &value->at(key) : nullptr;
    }
    if (value) selected[path] = *value;
  }
  return selected;
}

// Each choice of each prompt has a result of its own.
class ResultsWriter final : public ReplyWriter {
 public:
  ResultsWriter(const Engine& engine, const Field& body, const chat::Options& options,
                std::vector<std::vector<TokenId>> prompts)
      : engine_(engine),
        prompts_(std::move(prompts)),
        choices_(options.choices),
        settings_(describe_generation_settings(options.generation)),
        reports_progress_(body["return_progress"].boolean_or(false)),
        returns_tokens_(body["return_tokens"].boolean_or(false)),
        wants_logprobs_(options.generation.top_logprobs.has_value()),
        logprobs_(prompts_.size() * choices_) {
    settings_["stream"] = options.stream;
    for (const Field& path : body["response_fields"].items_or_none(kMostResponseFields)) paths_.push_back(path.text());
  }

  std::string begin(const Replies& /*replies*/) override { return {}; }

  std::string write(const Replies& replies, const chat::Update& update) override {
    const Reply& reply = replies[update.choice];
    std::string text;
    for (const chat::Update::Change& change : update.changes) text += change.text;
    Json partial = progress(reply, update.choice, text, false);
    if (update.token) partial["tokens"].push_back(update.token->id);
    if (update.token && wants_logprobs_) {
      note(replies, update);
      partial["completion_probabilities"] = logprobs_[update.choice].take_entries();
    }
    if (update.token || !text.empty()) send(partial);
    if (update.finished) send(result(reply, update.choice, true));
    return {};
  }

  std::string heartbeat() override { return ": working\n\n"; }

  bool reports_progress() const override { return reports_progress_; }
  void report(const Replies& replies, const PromptProgress& prompt) override {
    Json partial = progress(replies[0], 0, "", false);
    partial["prompt_progress"] = describe_progress(prompt);
    send(partial);
  }

  std::string end(const Replies& /*replies*/) override { return {}; }

  std::string fail(const Failure& failure) override { return fmt::format("data: {}\n\n", llama_server_error(failure)); }

  void note(const Replies& /*replies*/, const chat::Update& update) override {
    if (wants_logprobs_ && update.token) logprobs_[update.choice].add(*update.token, update.top);
  }

  Json whole(const Replies& replies) override {
    if (replies.size() == 1) return result(replies[0], 0, false);
    Json results = Json::array();
    for (size_t index = 0; index < replies.size(); ++index) results.push_back(result(replies[index], index, false));
    return results;
  }

  // Each result repeats the settings and its prompt, and selecting its members copies them.
  WriterMemory memory(bool streams) const override {
    size_t bytes = 0;
    for (const std::vector<TokenId>& prompt : prompts_) {
      bytes += (3 + (streams ? 0 : choices_)) * (prompt.size() * sizeof(TokenId) + json_bytes(settings_));
    }
    return {.bytes = bytes, .logprob_copies = streams ? 0 : 3};
  }

 private:
  void send(const Json& result) const {
    stream().text("data: ");
    stream().json(result);
    stream().text("\n\n");
  }

  const std::vector<TokenId>& prompt_of(size_t index) const { return prompts_[index / choices_]; }

  Json progress(const Reply& reply, size_t index, std::string_view text, bool stopped) const {
    return {{"index", index},
            {"content", text},
            {"tokens", Json::array()},
            {"stop", stopped},
            {"id_slot", -1},
            {"tokens_predicted", reply.tokens.size()},
            {"tokens_evaluated", prompt_of(index).size()}};
  }

  // A stream has already had the text and its tokens.
  Json result(const Reply& reply, size_t index, bool streamed) {
    const Finish& finish = reply.finish.value();
    const std::string text = reply.text(chat::Part::Kind::kText);
    const bool is_full = finish.prompt_tokens + finish.generated_tokens >= engine_.info().context;
    Json body = progress(reply, index, streamed ? std::string_view() : text, true);
    if (returns_tokens_ && !streamed) body["tokens"] = reply.tokens;
    body.update({{"model", engine_.info().model_name},
                 {"generation_settings", settings_},
                 {"prompt", pack(Packing::kTokenText, prompt_of(index))},
                 {"has_new_line", text.find('\n') != std::string::npos},
                 {"truncated", is_full && reply.ending() == Reply::Ending::kLength},
                 {"stop_type", stop_type(reply)},
                 {"stopping_word", reply.ending() == Reply::Ending::kStopString ? finish.detail : ""},
                 {"tokens_cached", finish.cached_tokens},
                 {"timings", describe_timings(finish)}});
    if (!logprobs_[index].empty()) body["completion_probabilities"] = logprobs_[index].take_entries();
    return paths_.empty() ? body : select(body, paths_);
  }

  const Engine& engine_;
  std::vector<std::vector<TokenId>> prompts_;
  size_t choices_;  // for each prompt
  Json settings_;
  bool reports_progress_;
  bool returns_tokens_;
  bool wants_logprobs_;
  std::vector<LogprobList> logprobs_;  // of each result that is not streamed
  std::vector<std::string> paths_;     // the members of a result that are wanted; empty for all
};

chat::Options read_llama_options(const Call& call, const Field& body, Scope scope) {
  const Sampling defaults{.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F};
  return read_options(body, scope, call.model.settings(), defaults);
}

Job make_job(const Call& call, const Field& body, const chat::Options& options,
             std::vector<std::vector<TokenId>> prompts) {
  std::vector<chat::Task> tasks = call.model.preparer().completions(prompts, options);
  return {std::make_unique<ResultsWriter>(call.model.engine(), body, options, std::move(prompts)), options.stream,
          std::move(tasks)};
}

}  // namespace

void llama_completion(const Call& call) {
  serve(call, [&](const Json& json) {
    const Field body(json);
    const chat::Options options = read_llama_options(call, body, kLlamaCompletion);
    return make_job(call, body, options,
                    read_prompts(body["prompt"], call.model.engine(), kMostChoices / options.choices));
  });
}

void llama_infill(const Call& call) {
  serve(call, [&](const Json& json) {
    const Field body(json);
    const chat::Options options = read_llama_options(call, body, kInfill);
    return make_job(call, body, options, {read_infill_prompt(body, call.model.settings().vocabulary)});
  });
}

}  // namespace moraine::api
