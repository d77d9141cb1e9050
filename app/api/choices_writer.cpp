#include "app/api/choices_writer.h"

#include "app/chat/ids.h"

namespace moraine::api {
namespace {

using chat::Replies;
using chat::Reply;

Json choice(size_t index, const Json& text, Json logprobs, Json reason) {
  Json result = {{"index", index}};
  result.update(text);
  result["logprobs"] = std::move(logprobs);
  result["finish_reason"] = std::move(reason);
  return result;
}

}  // namespace

ChoicesWriter::ChoicesWriter(const Call& call, const Names& names, const Json& body, const chat::Options& options)
    : tokenizer_(call.model.engine().tokenizer()),
      model_(call.model.engine().info().model_name),
      names_(names),
      id_(chat::random_id(names.id_prefix)),
      stream_usage_(Field(body)["stream_options"]["include_usage"].boolean_or(false)),
      reports_progress_(Field(body)["return_progress"].boolean_or(false)),
      wants_logprobs_(options.generation.top_logprobs.has_value()) {}

std::string ChoicesWriter::begin(const Replies& replies) {
  for (size_t index = 0; index < replies.size(); ++index) {
    if (const Json opening = open_choice(index); !opening.is_null()) {
      send(chunk(choice(index, opening, nullptr, nullptr)));
    }
  }
  return {};
}

std::string ChoicesWriter::write(const Replies& replies, const chat::Update& update) {
  const Reply& reply = replies[update.choice];
  note(replies, update);
  Json logprobs = logprobs_[update.choice].empty() ? Json() : take_logprobs(update.choice);
  const Json text = describe_update(reply, update);
  const bool silent = Field(text.front()).is_blank();
  if (silent && logprobs.is_null() && !update.finished) return {};
  Json event =
      chunk(choice(update.choice, text, std::move(logprobs), update.finished ? Json(finish_reason(reply)) : Json()));
  if (update.finished && ++finished_ == replies.size()) event["timings"] = describe_timings(replies.total());
  send(event);
  return {};
}

void ChoicesWriter::report(const Replies& replies, const PromptProgress& prompt) {
  Json event = chunk(choice(0, describe_update(replies[0], {}), nullptr, nullptr));
  event["prompt_progress"] = describe_progress(prompt);
  send(event);
}

std::string ChoicesWriter::end(const Replies& replies) {
  if (stream_usage_) send(summary(names_.chunk, replies));
  return "data: [DONE]\n\n";
}

std::string ChoicesWriter::fail(const Failure& failure) { return fmt::format("data: {}\n\n", openai_error(failure)); }

void ChoicesWriter::note(const Replies& /*replies*/, const chat::Update& update) {
  if (wants_logprobs_ && update.token) logprobs_[update.choice].add(*update.token, update.top);
}

Json ChoicesWriter::whole(const Replies& replies) {
  Json body = summary(names_.whole, replies);
  for (size_t index = 0; index < replies.size(); ++index) {
    body["choices"].push_back(choice(index, describe_reply(replies[index], index),
                                     wants_logprobs_ ? take_logprobs(index) : Json(), finish_reason(replies[index])));
  }
  return body;
}

std::string_view ChoicesWriter::finish_reason(const Reply& reply) const {
  if (reply.ending() == Reply::Ending::kCalls) return names_.calls_reason;
  return reply.ending() == Reply::Ending::kLength ? "length" : "stop";
}

void ChoicesWriter::send(const Json& event) const {
  stream().text("data: ");
  stream().json(event);
  stream().text("\n\n");
}

Json ChoicesWriter::take_logprobs(size_t index) { return arrange_logprobs(index, std::exchange(logprobs_[index], {})); }

Json ChoicesWriter::envelope(std::string_view object) const {
  return {{"id", id_}, {"object", object}, {"created", created_}, {"model", model_}, {"choices", Json::array()}};
}

Json ChoicesWriter::chunk(Json one_choice) const {
  Json event = envelope(names_.chunk);
  event["choices"].push_back(std::move(one_choice));
  if (stream_usage_) event["usage"] = nullptr;
  return event;
}

Json ChoicesWriter::summary(std::string_view object, const Replies& replies) const {
  const Finish& total = replies.total();
  int reasoning_tokens = 0;
  for (size_t index = 0; index < replies.size(); ++index) reasoning_tokens += replies[index].reasoning_tokens;
  Json body = envelope(object);
  body["usage"] = {{"prompt_tokens", total.prompt_tokens},
                   {"completion_tokens", total.generated_tokens},
                   {"total_tokens", total.prompt_tokens + total.generated_tokens},
                   {"prompt_tokens_details", {{"cached_tokens", total.cached_tokens}}},
                   {"completion_tokens_details", {{"reasoning_tokens", reasoning_tokens}}}};
  body["timings"] = describe_timings(total);
  return body;
}

}  // namespace moraine::api
