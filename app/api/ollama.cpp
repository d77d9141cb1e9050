#include <cmath>

#include "app/api/delivery.h"
#include "app/api/keep_alive.h"
#include "app/api/ollama_request.h"
#include "app/chat/ids.h"
#include "app/chat/preparer.h"
#include "app/timestamp.h"
#include "io/json_field.h"
#include "text/tokenizer.h"

namespace moraine::api {
namespace {

using chat::Part;
using chat::Replies;
using chat::Reply;
using Change = chat::Update::Change;

int64_t nanoseconds(double milliseconds) { return std::llround(1e6 * milliseconds); }

// A stream is lines of the same shape as a whole reply. The routes differ in where the text goes.
class LinesWriter final : public ReplyWriter {
 public:
  enum class Route { kChat, kGenerate };

  LinesWriter(const Call& call, Route route, const chat::Options& options)
      : route_(route),
        choice_(call.model),
        model_(call.model.engine().info().model_name),
        wants_logprobs_(options.generation.top_logprobs.has_value()) {}

  // The last line then has `context`: these tokens and the reply's.
  void give_context(std::vector<TokenId> prompt) { context_ = std::move(prompt); }

  std::string_view stream_type() const override { return "application/x-ndjson"; }

  std::string begin(const Replies& /*replies*/) override { return {}; }

  std::string write(const Replies& replies, const chat::Update& update) override {
    note(replies, update);
    for (const Change& change : update.changes) {
      const Part& part = replies[0].parts[change.part];
      if (part.kind != Part::Kind::kCall || change.kind == Change::Kind::kClose) add(part, change.text);
    }
    return text_.empty() && thinking_.empty() && calls_.empty() && logprobs_.empty() ? "" : heartbeat();
  }

  // Every line must be JSON, so this is one that adds nothing.
  std::string heartbeat() override { return send(take_line()); }

  std::string end(const Replies& replies) override { return send(take_last_line(replies)); }

  std::string fail(const Failure& failure) override { return ollama_error(failure) + '\n'; }

  void note(const Replies& /*replies*/, const chat::Update& update) override {
    if (wants_logprobs_ && update.token) logprobs_.add(*update.token, update.top);
  }

  Json whole(const Replies& replies) override {
    if (replies.size() > 0) {
      for (const Part& part : replies[0].parts) add(part, part.text);
    }
    return take_last_line(replies);
  }

  WriterMemory memory(bool streams) const override {
    return {.bytes = 4 * context_.size() * sizeof(TokenId), .logprob_copies = streams ? 0 : 2};
  }

 private:
  // Returns the line's end.
  std::string send(const Json& line) const {
    stream().json(line);
    return "\n";
  }

  // Calls are sent whole, with objects for arguments, so a cut one cannot be sent.
  void add(const Part& part, std::string_view text) {
    if (part.kind != Part::Kind::kCall) {
      (part.kind == Part::Kind::kText ? text_ : thinking_) += text;
    } else if (!part.is_cut) {
      const Json function = {{"index", calls_sent_++}, {"name", part.name}, {"arguments", pack_json_text(part.text)}};
      calls_.push_back({{"id", chat::random_id("call_")}, {"function", function}});
    }
  }

  Json take_line() {
    Json line = {{"model", model_}, {"created_at", format_timestamp(std::time(nullptr))}};
    Json& holder = route_ == Route::kChat ? line["message"] = {{"role", "assistant"}} : line;
    holder[route_ == Route::kChat ? "content" : "response"] = std::exchange(text_, {});
    if (!thinking_.empty()) holder["thinking"] = std::exchange(thinking_, {});
    if (!calls_.empty()) holder["tool_calls"] = std::exchange(calls_, {});
    if (!logprobs_.empty()) line["logprobs"] = logprobs_.take_entries();
    line["done"] = false;
    return line;
  }

  Json take_last_line(const Replies& replies) {
    Json line = take_line();
    line["done"] = true;
    if (replies.size() == 0) {
      line["done_reason"] = choice_.stops() ? "unload" : "load";
      return line;
    }
    const Finish& total = replies.total();
    line.update({{"done_reason", replies[0].ending() == Reply::Ending::kLength ? "length" : "stop"},
                 {"total_duration", std::chrono::nanoseconds(Clock::now() - start_).count()},
                 {"load_duration", std::chrono::nanoseconds(choice_.waited()).count()},
                 {"prompt_eval_count", total.prompt_tokens},
                 {"prompt_eval_cached_count", total.cached_tokens},
                 {"prompt_eval_duration", nanoseconds(total.prompt_ms)},
                 {"eval_count", total.generated_tokens},
                 // Clients divide by this duration, and the first token takes no time of its own.
                 {"eval_duration", nanoseconds(total.generated_ms > 0 ? total.generated_ms : total.prompt_ms)}});
    if (!context_.empty()) {
      context_.insert(context_.end(), replies[0].tokens.begin(), replies[0].tokens.end());
      line["context"] = pack(Packing::kTokenIds, context_);
    }
    return line;
  }

  Route route_;
  const ModelChoice& choice_;
  std::string model_;
  bool wants_logprobs_;
  Clock::time_point start_ = Clock::now();
  std::vector<TokenId> context_;
  int calls_sent_ = 0;
  // Not yet sent.
  std::string text_;
  std::string thinking_;
  Json::array_t calls_;
  LogprobList logprobs_;
};

// Puts the earlier turns' tokens before a prompt, which then needs no start token.
void prepend(const std::vector<TokenId>& context, GenerationRequest& generation, const Engine& engine) {
  std::vector<TokenId>& prompt = generation.prompt;
  const ptrdiff_t before = std::ssize(prompt);
  const std::vector<TokenId> start = engine.tokenizer().encode("", {.add_special = true});
  if (!start.empty() && prompt.front() == start.front()) prompt.erase(prompt.begin());
  prompt.insert(prompt.begin(), context.begin(), context.end());
  *generation.stable_tokens += static_cast<int>(std::ssize(prompt) - before);
  check_fits(prompt, engine.info().context);
}

// With no prompt, a request only loads its model, of any kind, or with a `keep_alive` of no time unloads it.
void apply_keep_alive(const Call& call, const Json& body, bool has_prompt) {
  const std::optional<serving::KeepAlive> time = read_keep_alive(Field(body)["keep_alive"]);
  call.model.keep_alive(time);
  if (has_prompt) call.model.require_writer();
  if (!has_prompt && time == serving::KeepAlive::zero()) call.model.stop();
}

}  // namespace

void ollama_chat(const Call& call) {
  serve(call, [&](const Json& body) -> Job {
    chat::Request request = read_ollama_chat(body, call.model.settings());
    apply_keep_alive(call, body, !request.conversation.messages.empty());
    Job job{std::make_unique<LinesWriter>(call, LinesWriter::Route::kChat, request.options), request.options.stream};
    if (request.conversation.messages.empty()) return job;
    truncate_if_asked(call, request);
    job.tasks = call.model.preparer().chat(std::move(request));
    for (chat::Task& task : job.tasks) {
      if (task.parser) task.parser->hold_calls();  // A stream too has each call in one line.
    }
    return job;
  });
}

void ollama_generate(const Call& call) {
  serve(call, [&](const Json& body) -> Job {
    auto [request, raw, context, infill] = read_ollama_generate(body, call.model.settings());
    auto writer = std::make_unique<LinesWriter>(call, LinesWriter::Route::kGenerate, request.options);
    const bool stream = request.options.stream;
    const std::vector<chat::Message>& messages = request.conversation.messages;
    apply_keep_alive(call, body, !infill.empty() || !messages.empty());
    if (!infill.empty())
      return {std::move(writer), stream, call.model.preparer().completions({infill}, request.options)};
    if (messages.empty()) return {std::move(writer), stream};
    // A model with no template is a base model, which continues the text.
    if (raw || (!call.model.preparer().prompter() && messages.size() == 1 && context.empty())) {
      const EncodeOptions encoding{.add_special = true,
                                   .parse_control = raw || call.model.preparer().asks_for_middle(messages[0].content)};
      return {std::move(writer), stream,
              call.model.preparer().completions({call.model.engine().tokenizer().encode(messages[0].content, encoding)},
                                                request.options)};
    }
    std::vector<chat::Task> tasks = call.model.preparer().chat(std::move(request));
    if (!context.empty()) prepend(context, tasks[0].generation, call.model.engine());
    writer->give_context(tasks[0].generation.prompt);
    return {std::move(writer), stream, std::move(tasks)};
  });
}

std::string ollama_error(const Failure& failure) { return to_text({{"error", failure.message}}); }

}  // namespace moraine::api
