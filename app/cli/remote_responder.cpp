#include "app/cli/remote_responder.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "app/cli/event_stream.h"
#include "app/cli/process.h"
#include "app/cli/reply_printer.h"
#include "core/ascii.h"
#include "core/clock.h"
#include "core/progress.h"
#include "engine/schedule/prompt_progress.h"

namespace moraine::cli {
namespace {

std::string comparable_name(std::string_view name) {
  constexpr std::string_view kDefaultTag = ":latest";
  if (name.ends_with(kDefaultTag)) name.remove_suffix(kDefaultTag.size());
  return ascii::lower(name);
}

// Such as qwen3:30b, org/repo or llama3.2. A slip in one of those should not be sent as the prompt.
bool looks_like_model_name(std::string_view text) {
  if (text.find_first_of(" \t\n") != std::string_view::npos) return false;
  const size_t mark = text.find_first_of(":/", 1);
  const bool has_version =
      !text.empty() && !ascii::is_digit(text.front()) && std::ranges::any_of(text, ascii::is_digit<char>);
  return has_version || text.ends_with(".gguf") || (mark != std::string_view::npos && mark + 1 < text.size());
}

Json messages_of(const chat::Conversation& conversation) {
  Json messages = Json::array();
  for (const chat::Message& message : conversation.messages) {
    const char* role = message.role == chat::Role::kSystem ? "system"
                       : message.role == chat::Role::kUser ? "user"
                                                           : "assistant";
    Json& added = messages.emplace_back(Json{{"role", role}, {"content", message.content}});
    if (!message.reasoning.empty()) added["reasoning_content"] = message.reasoning;
  }
  return messages;
}

// What no flag gave is left to the server.
Json chat_request(const chat::Conversation& conversation, const RunOptions& options) {
  Json body = {
      {"messages", messages_of(conversation)}, {"stream", true}, {"stream_options", {{"include_usage", true}}}};
  const auto add = [&](const char* key, const auto& value) {
    if (value) body[key] = *value;
  };
  const SamplingSettings& sampling = options.sampling;
  add("max_tokens", sampling.max_tokens);
  add("temperature", sampling.temperature);
  add("top_p", sampling.top_p);
  add("min_p", sampling.min_p);
  add("repeat_penalty", sampling.repeat_penalty);
  add("frequency_penalty", sampling.frequency_penalty);
  add("presence_penalty", sampling.presence_penalty);
  add("seed", options.generation.sampling.seed);
  add("enable_thinking", conversation.thinking.on);
  if (sampling.top_k) body["top_k"] = static_cast<int>(*sampling.top_k);
  if (options.asks_for_progress) body["return_progress"] = true;
  if (!options.model.empty()) body["model"] = options.model;
  if (!options.generation.stop.empty()) body["stop"] = options.generation.stop;
  if (!conversation.thinking.effort.empty()) body["reasoning_effort"] = conversation.thinking.effort;
  return body;
}

// Follows the chunks of one streamed reply.
struct ChunkReader {
  ReplyPrinter printer;
  Finish finish{.reason = FinishReason::kCancelled};  // until a chunk gives a reason
  std::optional<ProgressDisplay> display;
  Clock::time_point began = Clock::now();

  void read(const std::string& data) {
    if (data == "[DONE]") return;
    const Json chunk = parse_json_object(data, "the server's reply");
    if (chunk.contains("error")) throw ServerError::from_body(Fault::kInternal, "the reply failed", chunk);
    if (chunk.contains("prompt_progress")) return show_progress(chunk["prompt_progress"]);
    display.reset();
    const std::string reasoning = text_at(chunk, "/choices/0/delta/reasoning_content");
    printer.add_reasoning(reasoning.empty() ? text_at(chunk, "/choices/0/delta/reasoning") : reasoning);
    printer.add_answer(text_at(chunk, "/choices/0/delta/content"));
    if (const std::string reason = text_at(chunk, "/choices/0/finish_reason"); !reason.empty()) {
      finish.reason = reason == "length" ? FinishReason::kLength : FinishReason::kEndOfText;
    }
    read_counts(chunk);
  }

  void show_progress(const Json& report) {
    const auto number = [&](const char* pointer) { return std::min(number_at(report, pointer), 1e9); };
    const double tokens = std::max(number("/total") - number("/cache"), 1.0);
    const PromptProgress prompt{.tokens = static_cast<int>(tokens),
                                .done = std::clamp(number("/processed") - number("/cache"), 0.0, tokens),
                                .seconds = seconds_since(began),
                                .seconds_left = number("/time_left_ms") / 1000,
                                .seconds_done = std::max(number("/time_ms"), 1.0) / 1000};
    prompt.show_on(display);
  }

  // Moraine and llama-server send timings. Other servers send only the usage, and then no speed is shown.
  void read_counts(const Json& chunk) {
    const auto count = [&](const char* pointer) { return static_cast<int>(std::min(number_at(chunk, pointer), 1e9)); };
    if (chunk.contains("timings")) {
      finish.cached_tokens = count("/timings/cache_n");
      finish.prompt_tokens = finish.cached_tokens + count("/timings/prompt_n");
      finish.generated_tokens = count("/timings/predicted_n");
      finish.drafted_tokens = count("/timings/draft_n");
      finish.accepted_tokens = count("/timings/draft_n_accepted");
      finish.prompt_ms = number_at(chunk, "/timings/prompt_ms");
      finish.generated_ms = number_at(chunk, "/timings/predicted_ms");
    } else if (finish.prompt_tokens == 0) {
      finish.prompt_tokens = count("/usage/prompt_tokens");
      finish.generated_tokens = count("/usage/completion_tokens");
    }
  }
};

// Ctrl-C closes the connection, which is how a server learns to stop.
chat::Message ask_server(ServerClient& server, const RunOptions& options, const chat::Conversation& conversation) {
  const SignalCatcher interrupt({SIGINT});
  bool is_interrupted = false;
  EventStream events;
  ChunkReader reader;
  try {
    server.stream(
        "/v1/chat/completions", chat_request(conversation, options),
        [&](std::string_view piece) {
          for (const std::string& data : events.add(piece)) reader.read(data);
        },
        [&] { return is_interrupted = is_interrupted || interrupt.caught().clear(); });
    if (reader.finish.reason == FinishReason::kCancelled && !is_interrupted) {
      throw ServerError(Fault::kInternal, "the server's reply ended before it was whole");
    }
  } catch (const Error&) {
    reader.printer.break_off();
    throw;
  }
  reader.display.reset();
  const bool is_at_limit = reader.finish.generated_tokens == options.sampling.max_tokens;
  return reader.printer.finish(reader.finish, is_at_limit ? "cut at --max-tokens" : "cut at the server's limit");
}

}  // namespace

void settle_remote_model(ServerClient& server, RunOptions& options) {
  std::vector<std::string> served;
  for (const Json& model : list_at(server.get("/v1/models"), "/data")) {
    served.push_back(text_at(model, "/id"));
    options.asks_for_progress = text_at(model, "/owned_by") == "moraine";
  }
  if (!options.model.empty()) {
    const auto found = std::ranges::find(served, comparable_name(options.model), comparable_name);
    if (found != served.end()) {
      options.model = *found;
      return;
    }
    // The server would answer an unknown name with its default model, and say nothing.
    if (options.prompt || looks_like_model_name(options.model)) {
      std::ranges::transform(served, served.begin(), quote);
      bad_input(
          "the server has no model {}; it has {}. A prompt is one argument, after the model's name if that is given",
          quote(options.model), served.empty() ? "none" : fmt::format("{}", fmt::join(served, ", ")));
    }
    options.prompt = options.model;
  }
  options.model = served.size() == 1 ? served.front() : "";
}

Responder remote_responder(ServerClient& server, const RunOptions& options) {
  return std::bind_front(ask_server, std::ref(server), std::cref(options));
}

}  // namespace moraine::cli
