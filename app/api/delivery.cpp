#include "app/api/delivery.h"

#include "app/api/reading.h"
#include "app/chat/truncation.h"
#include "app/speeds.h"
#include "core/utf8.h"
#include "engine/text/tokenizer.h"

namespace moraine::api {
namespace {

// Once its status is sent a whole reply can no longer fail cleanly, so it keeps silent for longer than a stream.
constexpr int kHeartbeatsOfPatience = 10;

void stream_replies(const Call& call, chat::Replies& replies, ReplyWriter& writer) {
  http::Exchange& exchange = call.exchange;
  std::string pending = writer.begin(replies);
  for (Clock::time_point next_beat = Clock::now() + call.heartbeat; !replies.done();) {
    // Tokens that the parser holds back are silence too.
    if (pending.empty() && Clock::now() >= next_beat) pending = writer.heartbeat();
    if (!pending.empty()) next_beat = Clock::now() + call.heartbeat;
    exchange.write(std::exchange(pending, {}));
    exchange.wait(replies.generations().wakeup(), std::min(next_beat, replies.generations().retry_time()));
    replies.take([&](const chat::Update& update) { pending += writer.write(replies, update); });
  }
  exchange.write(pending + writer.end(replies));
}

// Tokens that are not whole characters are spelled as bytes, so that no two share a name.
std::string token_name(std::string_view piece) {
  if (valid_utf8_prefix(piece) == piece.size()) return std::string(piece);
  std::string name = "bytes:";
  for (const unsigned char byte : piece) name += fmt::format("\\x{:02x}", byte);
  return name;
}

Json describe_token(const Tokenizer& tokenizer, const TokenLogprob& token) {
  const std::string_view piece = tokenizer.piece(token.id);
  return {{"id", token.id},
          {"token", token_name(piece)},
          {"logprob", token.logprob},
          {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())}};
}

}  // namespace

void serve(const Call& call, const std::function<Job(const Json& body)>& read) {
  Job job = read(Body(call.exchange).json());
  ReplyWriter& writer = *job.writer;
  chat::Replies replies(call.engine, std::move(job.tasks), job.stream);
  if (job.stream) {
    call.exchange.begin_stream(writer.stream_type());
    try {
      stream_replies(call, replies, writer);
    } catch (const std::exception&) {
      call.exchange.write(writer.fail(current_failure()));
      call.exchange.end_stream();
      throw;
    }
    call.exchange.end_stream();
  } else {
    WholeReply whole(call);
    while (!replies.done()) {
      whole.wait(replies.generations());
      replies.take([&](const chat::Update& update) { writer.note(replies, update); });
    }
    whole.send(writer.whole(replies));
  }
  const Finish& total = replies.total();
  call.log_note +=
      fmt::format("{}; {} cached; queued {:.0f} ms, prompt {:.0f} ms, reply {:.0f} ms", describe_speed(total),
                  total.cached_tokens, total.queued_ms, total.prompt_ms, total.generated_ms);
}

void truncate_if_asked(const Call& call, chat::Request& request) {
  const size_t dropped = chat::truncate(request, call.preparer, call.engine.info().context);
  if (dropped == 0) return;
  call.exchange.set_header("Moraine-Dropped-Messages", std::to_string(dropped));
  call.log_note += fmt::format("dropped {} old messages, as asked; ", dropped);
}

void send_input_tokens(const Call& call, const std::function<chat::Request(const Json& body)>& read) {
  const size_t count = read_body(call.exchange, [&](const Field& body) {
    chat::Request request = read(body.json());
    truncate_if_asked(call, request);
    return call.preparer.prompt(std::move(request)).tokens.size();
  });
  call.log_note += fmt::format("counted {} tokens", count);
  send_json(call, {{"object", "response.input_tokens"}, {"input_tokens", count}});
}

WholeReply::WholeReply(const Call& call)
    : exchange_(call.exchange),
      patience_(kHeartbeatsOfPatience * call.heartbeat),
      next_beat_(Clock::now() + patience_) {}

void WholeReply::wait(const Generations& generations) {
  if (Clock::now() >= next_beat_) {
    if (exchange_.status() == 0) exchange_.begin_stream(kJsonType);
    exchange_.write(" ");
    next_beat_ = Clock::now() + patience_;
  }
  exchange_.wait(generations.wakeup(), std::min(next_beat_, generations.retry_time()));
}

void WholeReply::send(const Json& body) {
  if (exchange_.status() == 0) return exchange_.reply(200, kJsonType, to_text(body));
  exchange_.write(to_text(body));
  exchange_.end_stream();
}

void send_json(const Call& call, const Json& body) { call.exchange.reply(200, kJsonType, to_text(body)); }

std::string named_event(const Json& event) {
  return fmt::format("event: {}\ndata: {}\n\n", event["type"].get_ref<const std::string&>(), to_text(event));
}

Json describe_logprobs(const Tokenizer& tokenizer, const chat::Update& update) {
  Json entry = describe_token(tokenizer, update.token.value());
  Json& top = entry["top_logprobs"] = Json::array();
  for (const TokenLogprob& token : update.top) top.push_back(describe_token(tokenizer, token));
  return entry;
}

Json describe_timings(const Finish& total) {
  return {{"cache_n", total.cached_tokens},
          {"prompt_n", total.prompt_tokens - total.cached_tokens},
          {"prompt_ms", total.prompt_ms},
          {"prompt_per_second", prefill_speed(total)},
          {"predicted_n", total.generated_tokens},
          {"predicted_ms", total.generated_ms},
          {"predicted_per_second", decode_speed(total)}};
}

Json arguments_of(const chat::Part& call) {
  try {
    return parse_json_object(call.text, "arguments");
  } catch (const Error&) {
    return Json::object();
  }
}

}  // namespace moraine::api
