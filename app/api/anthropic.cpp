#include <array>

#include "app/api/anthropic_request.h"
#include "app/api/delivery.h"
#include "app/api/reading.h"
#include "app/chat/ids.h"
#include "app/chat/preparer.h"

namespace moraine::api {
namespace {

using chat::Part;
using chat::Replies;
using chat::Reply;
using Change = chat::Update::Change;

// Nothing checks a thinking block's signature, but some clients replay only the blocks that have one.
constexpr std::string_view kSignature = "unsigned";

// A stream opens each block empty.
Json describe_block(const Part& part, bool empty) {
  const std::string_view text = empty ? std::string_view() : part.text;
  if (part.kind == Part::Kind::kText) return {{"type", "text"}, {"text", text}};
  if (part.kind == Part::Kind::kReasoning) {
    return {{"type", "thinking"}, {"thinking", text}, {"signature", empty ? "" : kSignature}};
  }
  return {{"type", "tool_use"},
          {"id", chat::random_id("toolu_")},
          {"name", part.name},
          {"input", empty ? Json::object() : pack_json_text(part.text)}};
}

std::string delta_event(size_t index, std::string_view type, const char* member, std::string_view text) {
  return named_event({{"type", "content_block_delta"}, {"index", index}, {"delta", {{"type", type}, {member, text}}}});
}

// Clients run a call when its block stops, and read a part of its input as if it were all. So a cut call gets no more
// events, and none at all unless it has begun to stream.
std::string change_event(const Part& part, const Change& change) {
  if (part.is_cut) return {};
  const size_t index = change.part;
  const bool thinks = part.kind == Part::Kind::kReasoning;
  if (change.kind == Change::Kind::kOpen) {
    return named_event(
        {{"type", "content_block_start"}, {"index", index}, {"content_block", describe_block(part, true)}});
  }
  if (change.kind == Change::Kind::kClose) {
    return (thinks ? delta_event(index, "signature_delta", "signature", kSignature) : "") +
           named_event({{"type", "content_block_stop"}, {"index", index}});
  }
  if (part.kind == Part::Kind::kCall) return delta_event(index, "input_json_delta", "partial_json", change.text);
  return thinks ? delta_event(index, "thinking_delta", "thinking", change.text)
                : delta_event(index, "text_delta", "text", change.text);
}

Json describe_ending(const Reply& reply) {
  constexpr std::array kByEnding = {"end_turn", "tool_use", "stop_sequence", "max_tokens"};
  const Reply::Ending ending = reply.ending();
  return {{"stop_reason", kByEnding[static_cast<size_t>(ending)]},
          {"stop_sequence", ending == Reply::Ending::kStopString ? Json(reply.finish->detail) : Json()}};
}

// The three counts of input add up to the prompt.
Json describe_usage(const Finish& total) {
  return {{"input_tokens", total.prompt_tokens - total.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", total.cached_tokens},
          {"output_tokens", total.generated_tokens}};
}

class MessageWriter final : public ReplyWriter {
 public:
  explicit MessageWriter(const std::string& model) : model_(model) {}

  // What comes from the cache is not known yet, so the last event corrects the usage.
  std::string begin(const Replies& replies) override {
    return named_event({{"type", "message_start"}, {"message", empty_message(replies)}}) + heartbeat();
  }

  std::string write(const Replies& replies, const chat::Update& update) override {
    std::string events;
    for (const Change& change : update.changes) events += change_event(replies[0].parts[change.part], change);
    return events;
  }

  std::string heartbeat() override { return named_event({{"type", "ping"}}); }

  std::string end(const Replies& replies) override {
    return named_event({{"type", "message_delta"},
                        {"delta", describe_ending(replies[0])},
                        {"usage", describe_usage(replies.total())}}) +
           named_event({{"type", "message_stop"}});
  }

  std::string fail(const Failure& failure) override {
    return fmt::format("event: error\ndata: {}\n\n", anthropic_error(failure));
  }

  Json whole(const Replies& replies) override {
    Json message = empty_message(replies);
    for (const Part& part : replies[0].parts) {
      if (!part.is_cut) message["content"].push_back(describe_block(part, false));
    }
    message.update(describe_ending(replies[0]));
    return message;
  }

 private:
  Json empty_message(const Replies& replies) const {
    return {{"id", chat::random_id("msg_")}, {"type", "message"},
            {"role", "assistant"},           {"model", model_},
            {"content", Json::array()},      {"stop_reason", nullptr},
            {"stop_sequence", nullptr},      {"usage", describe_usage(replies.total())}};
  }

  std::string model_;
};

std::string_view error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status >= 500 ? "api_error" : "invalid_request_error";
  }
}

}  // namespace

void create_message(const Call& call) {
  serve(call, [&](const Json& body) -> Job {
    const EngineInfo info = call.model.engine().info();
    chat::Request request = read_anthropic_request(body, call.model.settings());
    return {std::make_unique<MessageWriter>(info.model_name), request.options.stream,
            call.model.preparer().chat(std::move(request))};
  });
}

void count_message_tokens(const Call& call) {
  const size_t count = read_for_model(call, [&](const Field& body) {
    return call.model.preparer().prompt(read_anthropic_request(body.json(), call.model.settings(), true)).tokens.size();
  });
  send_json(call, {{"input_tokens", count}});
}

std::string anthropic_error(const Failure& failure) {
  std::string message = failure.message;
  if (failure.overflow) {
    // Claude Code compacts on these words. A prompt that fills the context exactly is one token too long.
    const auto [tokens, context] = *failure.overflow;
    message = fmt::format("prompt is too long: {} tokens > {} maximum", tokens, std::min(context, tokens - 1));
  }
  return to_text({{"type", "error"}, {"error", {{"type", error_type(failure.status)}, {"message", message}}}});
}

}  // namespace moraine::api
