#include <ctime>

#include "app/api/client_tools.h"
#include "app/api/delivery.h"
#include "app/api/responses_request.h"
#include "app/api/text_logprobs.h"
#include "app/chat/ids.h"
#include "app/chat/preparer.h"
#include "io/json_field.h"

namespace moraine::api {
namespace {

using chat::Part;
using chat::Replies;
using chat::Reply;
using Change = chat::Update::Change;

// The settings that a response repeats, with their defaults.
Json echo_settings(const Field& body) {
  Json settings = {{"instructions", nullptr},
                   {"max_output_tokens", nullptr},
                   {"metadata", Json::object()},
                   {"parallel_tool_calls", true},
                   {"reasoning", nullptr},
                   {"temperature", 1},
                   {"text", {{"format", {{"type", "text"}}}}},
                   {"tool_choice", "auto"},
                   {"tools", Json::array()},
                   {"top_logprobs", 0},
                   {"top_p", 1},
                   {"truncation", "disabled"}};
  for (auto& [name, value] : settings.get_ref<Json::object_t&>()) {
    if (const Field given = body[name]) value = given.json();
  }
  return settings;
}

Json describe_content(const Part& part, std::string_view text, const LogprobList& logprobs) {
  if (part.kind == Part::Kind::kReasoning) return {{"type", "reasoning_text"}, {"text", text}};
  return {{"type", "output_text"}, {"text", text}, {"annotations", Json::array()}, {"logprobs", logprobs.entries()}};
}

Json new_item(std::string_view type, std::string_view id_prefix, const Json& members) {
  Json item = {{"type", type}, {"id", chat::random_id(id_prefix)}, {"status", "in_progress"}};
  item.update(members);
  return item;
}

Json new_call_item(std::string_view type, std::string_view id_prefix, const Json& members) {
  Json item = new_item(type, id_prefix, {{"call_id", chat::random_id("call_")}});
  item.update(members);
  return item;
}

// The item of a built-in tool's whole call. Null if the call was cut short, which such an item cannot show.
Json built_in_item(const ClientTool& tool, const Part& call) {
  if (call.is_cut) return {};
  const Json arguments = arguments_of(call);
  try {
    return new_call_item(fmt::format("{}_call", tool.type), tool.id_prefix, tool.describe_call(Field(arguments)));
  } catch (const FieldError&) {
    return {};
  }
}

Json describe_usage(const Replies& replies) {
  const Finish& total = replies.total();
  return {{"input_tokens", total.prompt_tokens},
          {"input_tokens_details", {{"cached_tokens", total.cached_tokens}, {"cache_write_tokens", 0}}},
          {"output_tokens", total.generated_tokens},
          {"output_tokens_details", {{"reasoning_tokens", replies[0].reasoning_tokens}}},
          {"total_tokens", total.prompt_tokens + total.generated_tokens}};
}

// Each part of the reply is an output item.
class ResponseWriter final : public ReplyWriter {
 public:
  ResponseWriter(const Engine& engine, const Json& body, const ResponsesRequest& request)
      : origins_(request.origins),
        response_{{"id", chat::random_id("resp_")},
                  {"object", "response"},
                  {"created_at", std::time(nullptr)},
                  {"model", engine.info().model_name},
                  {"status", "in_progress"},
                  {"error", nullptr},
                  {"incomplete_details", nullptr},
                  {"output", Json::array()},
                  {"usage", nullptr},
                  {"store", false}} {
    response_.update(echo_settings(Field(body)));
    if (request.chat.options.generation.top_logprobs) text_logprobs_.emplace(engine.tokenizer());
  }

  std::string begin(const Replies& /*replies*/) override {
    response_event("created");
    return heartbeat();
  }

  std::string write(const Replies& replies, const chat::Update& update) override {
    const Reply& reply = replies[0];
    const std::vector<LogprobList> logprobs = take_logprobs(reply, update);
    for (size_t i = 0; i < update.changes.size(); ++i) {
      const Change& change = update.changes[i];
      const Part& part = reply.parts[change.part];
      if (change.kind == Change::Kind::kOpen && !opens_late(part)) open(part);
      if (change.kind == Change::Kind::kGrow && !opens_late(part)) grow(part, change.text, logprobs[i]);
      if (change.kind == Change::Kind::kClose || change.kind == Change::Kind::kCut) close(reply, change.part);
    }
    return {};
  }

  // Codex's timer ignores comments.
  std::string heartbeat() override { return response_event("in_progress"); }

  std::string end(const Replies& replies) override {
    conclude(replies);
    return response_event(response_["status"].get<std::string>());
  }

  std::string fail(const Failure& failure) override {
    response_["status"] = "failed";
    response_["error"] = {{"code", "server_error"}, {"message", failure.message}};
    return response_event("failed");
  }

  void note(const Replies& replies, const chat::Update& update) override { take_logprobs(replies[0], update); }

  Json whole(const Replies& replies) override {
    const Reply& reply = replies[0];
    for (size_t index = 0; index < reply.parts.size(); ++index) {
      items_.push_back(opening_item(reply.parts[index]));
      fill_item(reply, index);
    }
    conclude(replies);
    return std::move(response_);
  }

  // A part's log-probabilities are kept here, in its item, and in the events that repeat the item.
  WriterMemory memory(bool /*streams*/) const override { return {.logprob_copies = 8}; }

 private:
  // Keeps the log-probabilities of the text that `update` adds, and returns them for each of its changes.
  std::vector<LogprobList> take_logprobs(const Reply& reply, const chat::Update& update) {
    logprobs_.resize(reply.parts.size());
    if (!text_logprobs_) return std::vector<LogprobList>(update.changes.size());
    std::vector<LogprobList> added = text_logprobs_->take(reply, update);
    for (size_t i = 0; i < added.size(); ++i) logprobs_[update.changes[i].part].append(added[i]);
    return added;
  }

  // A built-in tool's item has no form without arguments, so it opens only when its call is whole.
  bool opens_late(const Part& part) const {
    return part.kind == Part::Kind::kCall && origin_of(part, origins_).built_in != nullptr;
  }

  Json opening_item(const Part& part) const {
    const Json none = Json::array();
    if (part.kind == Part::Kind::kReasoning)
      return new_item("reasoning", "rs_", {{"summary", none}, {"content", none}});
    if (part.kind == Part::Kind::kText) return new_item("message", "msg_", {{"role", "assistant"}, {"content", none}});
    const ToolOrigin origin = origin_of(part, origins_);
    if (origin.built_in) {
      if (Json item = built_in_item(*origin.built_in, part); !item.is_null()) return item;
    }
    Json call = {{"name", origin.built_in ? part.name : origin.name}, {origin.custom ? "input" : "arguments", ""}};
    if (!origin.space.empty()) call["namespace"] = origin.space;
    return origin.custom ? new_call_item("custom_tool_call", "ctc_", call)
                         : new_call_item("function_call", "fc_", call);
  }

  void fill_item(const Reply& reply, size_t index) {
    const Part& part = reply.parts[index];
    Json& item = items_[index];
    const bool is_call = part.kind == Part::Kind::kCall;
    const bool last = reply.finish && index + 1 == reply.parts.size();
    const bool cut = is_call ? part.is_cut : last && reply.ending() == Reply::Ending::kLength;
    item["status"] = cut ? "incomplete" : "completed";
    if (!is_call) item["content"].push_back(describe_content(part, part.text, logprobs_[index]));
    if (item["type"] == "custom_tool_call") item["input"] = custom_input(part);
    if (item["type"] == "function_call") item["arguments"] = part.text;
  }

  void open(const Part& part) {
    items_.push_back(opening_item(part));
    item_event("output_item.added", {{"item", items_.back()}});
    if (part.kind == Part::Kind::kCall) return;
    content_event("content_part.added", {{"part", describe_content(part, "", {})}});
  }

  // A custom tool's input is inside its arguments, so it is sent once they are whole.
  void grow(const Part& part, const std::string& text, const LogprobList& logprobs) {
    if (part.kind == Part::Kind::kReasoning) {
      content_event("reasoning_text.delta", {{"delta", text}});
    } else if (part.kind == Part::Kind::kText) {
      content_event("output_text.delta", {{"delta", text}, {"logprobs", logprobs.entries()}});
    } else if (items_.back()["type"] == "function_call") {
      item_event("function_call_arguments.delta", {{"delta", text}});
    }
  }

  void close(const Reply& reply, size_t index) {
    const Part& part = reply.parts[index];
    if (opens_late(part)) {
      open(part);
      grow(part, part.text, {});
    }
    fill_item(reply, index);
    const Json& item = items_[index];
    if (part.kind == Part::Kind::kReasoning) {
      content_event("reasoning_text.done", {{"text", part.text}});
    } else if (part.kind == Part::Kind::kText) {
      content_event("output_text.done", {{"text", part.text}, {"logprobs", logprobs_[index].entries()}});
    } else if (item["type"] == "custom_tool_call" && !part.is_cut) {
      item_event("custom_tool_call_input.delta", {{"delta", item["input"]}});
      item_event("custom_tool_call_input.done", {{"input", item["input"]}});
    } else if (item["type"] == "function_call" && !part.is_cut) {
      item_event("function_call_arguments.done", {{"name", item["name"]}, {"arguments", part.text}});
    }
    if (part.kind != Part::Kind::kCall) content_event("content_part.done", {{"part", item["content"].front()}});
    // Codex runs a call that is done, whatever its status. A function's cut arguments do not parse, but any text is a
    // custom tool's input.
    if (part.is_cut && item["type"] == "custom_tool_call") return;
    item_event("output_item.done", {{"item", item}});
  }

  void conclude(const Replies& replies) {
    const bool cut = replies[0].ending() == Reply::Ending::kLength;
    response_["status"] = cut ? "incomplete" : "completed";
    if (cut) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["output"] = std::move(items_);
    response_["usage"] = describe_usage(replies);
    response_["timings"] = describe_timings(replies.total());
  }

  // Sends the event, which may be long.
  void event(std::string_view type, const Json& members) {
    Json body = {{"type", fmt::format("response.{}", type)}, {"sequence_number", sequence_number_++}};
    body.update(members);
    stream().text(fmt::format("event: response.{}\ndata: ", type));
    stream().json(body);
    stream().text("\n\n");
  }

  // Sends the event, and leaves its caller nothing to return.
  std::string response_event(std::string_view type) {
    event(type, {{"response", response_}});
    return {};
  }

  // The next two events are about the last item.
  void item_event(std::string_view type, Json members) {
    members["output_index"] = items_.size() - 1;
    if (!members.contains("item")) members["item_id"] = items_.back()["id"];
    event(type, members);
  }

  void content_event(std::string_view type, Json members) {
    members["content_index"] = 0;
    item_event(type, std::move(members));
  }

  ToolOrigins origins_;
  std::optional<TextLogprobs> text_logprobs_;  // set if they are asked for
  std::vector<LogprobList> logprobs_;          // one for each part
  Json response_;
  Json::array_t items_;
  int sequence_number_ = 0;
};

}  // namespace

void create_response(const Call& call) {
  serve(call, [&](const Json& body) -> Job {
    ResponsesRequest request = read_responses_request(body, call.model.settings());
    truncate_if_asked(call, request.chat);
    return {std::make_unique<ResponseWriter>(call.model.engine(), body, request), request.chat.options.stream,
            call.model.preparer().chat(std::move(request.chat))};
  });
}

void count_response_tokens(const Call& call) {
  send_input_tokens(call, [&](const Json& body) { return read_responses_request(body, call.model.settings()).chat; });
}

}  // namespace moraine::api
