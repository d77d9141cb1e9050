#include "app/api/choices_writer.h"
#include "app/api/openai_request.h"
#include "app/chat/ids.h"
#include "app/chat/preparer.h"

// OpenAI's /v1/chat/completions.
namespace moraine::api {
namespace {

using chat::Part;
using chat::Reply;
using Change = chat::Update::Change;

class ChatWriter final : public ChoicesWriter {
 public:
  ChatWriter(const Call& call, const Json& body, const ChatRequest& request)
      : ChoicesWriter(call,
                      {"chatcmpl-", "chat.completion", "chat.completion.chunk",
                       request.uses_functions ? "function_call" : "tool_calls"},
                      body, request.chat.options),
        origins_(request.origins),
        uses_functions_(request.uses_functions) {}

 private:
  static Json describe_function(const Part& call, std::string_view arguments) {
    return {{"name", call.name}, {"arguments", arguments}};
  }

  Json describe_call(const Part& call, std::string_view arguments) const {
    const std::string id = chat::random_id("call_");
    if (origin_of(call, origins_).custom) {
      return {{"id", id}, {"type", "custom"}, {"custom", {{"name", call.name}, {"input", custom_input(call)}}}};
    }
    return {{"id", id}, {"type", "function"}, {"function", describe_function(call, arguments)}};
  }

  static void extend(Json& text, std::string_view more) {
    if (text.is_null()) text = "";
    text.get_ref<std::string&>() += more;
  }

  Json open_choice(size_t /*index*/) override { return {{"delta", {{"role", "assistant"}, {"content", ""}}}}; }

  // A custom tool's input is inside its arguments, so such a call is sent once it is whole.
  void add_call_change(const Part& call, const Change& change, int& opened, Json& delta) const {
    const bool custom = origin_of(call, origins_).custom;
    if (change.kind == (custom ? Change::Kind::kClose : Change::Kind::kOpen)) {
      if (uses_functions_) {
        delta["function_call"] = describe_function(call, "");
      } else {
        delta["tool_calls"].emplace_back(describe_call(call, ""))["index"] = opened++;
      }
    }
    if (custom || change.kind != Change::Kind::kGrow) return;
    if (uses_functions_) return extend(delta["function_call"]["arguments"], change.text);
    Json& calls = delta["tool_calls"];
    if (calls.is_null()) calls.push_back({{"index", opened - 1}});
    extend(calls.back()["function"]["arguments"], change.text);
  }

  Json describe_update(const Reply& reply, const chat::Update& update) override {
    Json delta = Json::object();
    for (const Change& change : update.changes) {
      const Part& part = reply.parts[change.part];
      if (part.kind == Part::Kind::kCall) {
        add_call_change(part, change, calls_[update.choice], delta);
      } else if (change.kind == Change::Kind::kGrow) {
        extend(delta[part.kind == Part::Kind::kText ? "content" : "reasoning_content"], change.text);
      }
    }
    return {{"delta", std::move(delta)}};
  }

  Json describe_reply(const Reply& reply, size_t /*index*/) override {
    const std::string text = reply.text(Part::Kind::kText);
    Json message = {{"role", "assistant"}, {"content", text}};
    if (const std::string reasoning = reply.text(Part::Kind::kReasoning); !reasoning.empty()) {
      message["reasoning_content"] = reasoning;
    }
    for (const Part& part : reply.parts) {
      if (part.kind != Part::Kind::kCall) continue;
      message["content"] = or_null(text);
      if (uses_functions_) {
        message["function_call"] = describe_function(part, part.text);
      } else {
        message["tool_calls"].push_back(describe_call(part, part.text));
      }
    }
    return {{"message", std::move(message)}};
  }

  Json arrange_logprobs(size_t /*index*/, LogprobList list) override { return {{"content", list.take_entries()}}; }

  ToolOrigins origins_;
  bool uses_functions_;
  std::array<int, kMostChoices> calls_{};  // that have been opened
};

}  // namespace

void create_chat_completion(const Call& call) {
  serve(call, [&](const Json& body) -> Job {
    ChatRequest request = read_chat_request(body, call.model.settings());
    return {std::make_unique<ChatWriter>(call, body, request), request.chat.options.stream,
            call.model.preparer().chat(std::move(request.chat))};
  });
}

void count_chat_tokens(const Call& call) {
  send_input_tokens(call, [&](const Json& body) { return read_chat_request(body, call.model.settings()).chat; });
}

}  // namespace moraine::api
