#include "app/api/delivery.h"

#include "app/api/body.h"
#include "app/api/text_estimate.h"
#include "app/chat/truncation.h"
#include "app/speeds.h"
#include "text/token_limit.h"
#include "text/tokenizer.h"

namespace moraine::api {
namespace {

// Once its status is sent a whole reply can no longer fail cleanly, so it keeps silent for longer than a stream.
constexpr int kHeartbeatsOfPatience = 10;

using Use = http::MemoryBudget::Use;

http::HttpError outgrown() { return {503, "the reply has outgrown the memory that the server has for requests"}; }

// A job, and the count of its memory.
struct CountedJob {
  Job job;
  ReplyMemory memory;
};

CountedJob read_job(const Call& call, const std::function<Job(const Json& body)>& read) {
  std::optional<CountedJob> result;
  with_body(call.exchange, [&](const Json& body) {
    call.model.choose(Field(body)["model"].text_or(""));
    const EngineInfo info = call.model.engine().info();
    bool has_begun = false;
    try {
      const TokenLimit limit(info.context);
      const Supervisor::Charge copies(copied_bytes(body));
      has_begun = true;
      Job job = read(body);
      const ReplyMemory memory(body, job.tasks, job.writer->memory(job.stream), info);
      result.emplace(CountedJob{std::move(job), memory});
    } catch (const http::NoRoom& refusal) {
      if (!has_begun && refusal.status() == 429) throw;  // A second try may yet truncate it.
      // The budget has room for any prompt that fits, so the usual cause is one that agents know how to mend.
      const size_t tokens = estimate_prompt_tokens(body, call.model.engine().tokenizer());
      if (std::cmp_greater(tokens, info.context)) throw TooManyTokens(tokens, info.context);
      throw;
    }
  });
  CountedJob& counted = result.value();
  call.exchange.reserve(std::min(counted.memory.waiting_bytes(), call.exchange.reserved()), Use::kGrowth);
  return std::move(counted);
}

// Sends a job's replies as they come. Once its headers are sent, a failure is its last event.
class Stream {
 public:
  Stream(const Call& call, ReplyWriter& writer, ReplyMemory& memory)
      : call_(call),
        writer_(writer),
        memory_(memory),
        speller_(call.model.engine().tokenizer(), [this](std::string_view text) { send(text); }) {
    writer.attach(speller_);
  }

  // Returns the totals.
  Finish run(std::vector<chat::Task> tasks) {
    try {
      wait_for_turn();
      replies_.emplace(call_.model.engine(), std::move(tasks), true);
      open();
      relay(*replies_);
    } catch (const std::exception&) {
      if (call_.exchange.status() == 0) throw;
      replies_.reset();
      speller_.text(writer_.fail(current_failure()));
      close();
      throw;
    }
    close();
    return replies_->total();
  }

 private:
  void open() {
    if (call_.exchange.status() == 0) call_.exchange.begin_stream(writer_.stream_type());
  }

  void close() {
    send(speller_.take());
    call_.exchange.end_stream();
  }

  // See WholeReply::await_model() for the order.
  void wait_for_turn() {
    const size_t bytes = memory_.starting_bytes(call_.exchange.budget());
    while (!call_.exchange.reserve_by(Clock::now() + call_.heartbeat, bytes, Use::kStart)) beat_before_start();
    while (!call_.model.await(call_.exchange, Clock::now() + call_.heartbeat)) beat_before_start();
  }

  // No event may come before a protocol's first, but a comment may.
  void beat_before_start() {
    open();
    speller_.text(writer_.stream_type().starts_with("text/event-stream") ? ": waiting\n\n" : writer_.heartbeat());
    send(speller_.take());
  }

  void relay(chat::Replies& replies) {
    const Generations& generations = replies.generations();
    speller_.text(writer_.begin(replies));
    while (!replies.done()) {
      if (Clock::now() >= next_report_) report_progress(replies);
      send(speller_.take());
      // Tokens that the parser holds back are silence too.
      if (Clock::now() >= next_beat_) {
        speller_.text(writer_.heartbeat());
        send(speller_.take());
      }
      call_.exchange.wait(generations.wakeup(), std::min({next_beat_, next_report_, generations.retry_time()}));
      keep_up();
      if (outgrown_) throw outgrown();
      events_in_hand_ = generations.waiting_events();
      replies.take([&](const chat::Update& update) {
        if (outgrown_) throw outgrown();
        memory_.count(update);
        speller_.text(writer_.write(replies, update));
      });
      events_in_hand_ = 0;
    }
    call_.model.release();
    if (outgrown_) throw outgrown();
    speller_.text(writer_.end(replies));
  }

  void report_progress(const chat::Replies& replies) {
    constexpr std::chrono::milliseconds kBetweenReports{250};
    if (const std::optional<PromptProgress> prompt = replies.generations().progress()) writer_.report(replies, *prompt);
    next_report_ = Clock::now() + kBetweenReports;
  }

  // The engine goes on while a client is behind, and its events pile up. This may run in the middle of an event, so it
  // only stops the engine, and relay() reports why.
  void keep_up() {
    if (!replies_ || replies_->done() || outgrown_) return;
    if (memory_.keep_up(call_.exchange, events_in_hand_ + replies_->generations().waiting_events())) return;
    outgrown_ = true;
    replies_->cancel();
  }

  void send(std::string_view text) {
    if (text.empty()) return;
    call_.exchange.write(text, [this] { keep_up(); });
    keep_up();
    next_beat_ = Clock::now() + call_.heartbeat;
  }

  const Call& call_;
  ReplyWriter& writer_;
  ReplyMemory& memory_;
  Speller speller_;
  std::optional<chat::Replies> replies_;
  Clock::time_point next_beat_ = Clock::now() + call_.heartbeat;
  Clock::time_point next_report_ = writer_.reports_progress() ? Clock::now() : Clock::time_point::max();
  size_t events_in_hand_ = 0;  // taken from the engine, and being written
  bool outgrown_ = false;
};

// Returns the totals.
Finish send_whole(const Call& call, Job job, ReplyMemory& memory) {
  WholeReply whole(call);
  whole.reserve(memory.starting_bytes(call.exchange.budget()));
  whole.await_model();
  chat::Replies replies(call.model.engine(), std::move(job.tasks), false);
  while (!replies.done()) {
    whole.wait(replies.generations());
    const size_t events = replies.generations().waiting_events();
    replies.take([&](const chat::Update& update) {
      memory.count(update);
      job.writer->note(replies, update);
    });
    if (!memory.keep_up(call.exchange, events)) throw outgrown();
  }
  whole.send(job.writer->whole(replies));
  return replies.total();
}

// A short body goes with its length, unless the headers have gone ahead.
void send_spelled(http::Exchange& exchange, const Tokenizer& tokenizer, const Json& body) {
  if (exchange.method() == "HEAD") return exchange.reply(200, kJsonType, spell(body, tokenizer));
  Speller speller(tokenizer, [&](std::string_view text) {
    if (exchange.status() == 0) exchange.begin_stream(kJsonType);
    exchange.write(text);
  });
  speller.json(body);
  if (exchange.status() == 0) return exchange.reply(200, kJsonType, speller.take());
  exchange.write(speller.take());
  exchange.end_stream();
}

}  // namespace

void serve(const Call& call, const std::function<Job(const Json& body)>& read) {
  auto [job, memory] = read_job(call, read);
  const Finish total = job.stream ? Stream(call, *job.writer, memory).run(std::move(job.tasks))
                                  : send_whole(call, std::move(job), memory);
  if (call.model.lineup().first() != &call.model.served()) call.log_note += quote(call.model.served().name()) + "; ";
  call.log_note +=
      fmt::format("{}; {} cached; queued {:.0f} ms, prompt {:.0f} ms, reply {:.0f} ms", describe_speed(total),
                  total.cached_tokens, total.queued_ms, total.prompt_ms, total.generated_ms);
}

void truncate_if_asked(const Call& call, chat::Request& request) {
  const size_t dropped = chat::truncate(request, call.model.preparer(), call.model.engine().info().context);
  if (dropped == 0) return;
  call.exchange.set_header("Moraine-Dropped-Messages", std::to_string(dropped));
  call.log_note += fmt::format("dropped {} old messages, as asked; ", dropped);
}

void send_input_tokens(const Call& call, const std::function<chat::Request(const Json& body)>& read) {
  const size_t count = read_for_model(call, [&](const Field& body) {
    chat::Request request = read(body.json());
    truncate_if_asked(call, request);
    return call.model.preparer().prompt(std::move(request)).tokens.size();
  });
  call.log_note += fmt::format("counted {} tokens", count);
  send_json(call, {{"object", "response.input_tokens"}, {"input_tokens", count}});
}

WholeReply::WholeReply(const Call& call)
    : exchange_(call.exchange),
      model_(call.model),
      patience_(kHeartbeatsOfPatience * call.heartbeat),
      next_beat_(Clock::now() + patience_) {}

void WholeReply::beat_if_due() {
  if (Clock::now() < next_beat_) return;
  if (exchange_.status() == 0) exchange_.begin_stream(kJsonType);
  exchange_.write(" ");
  next_beat_ = Clock::now() + patience_;
}

void WholeReply::reserve(size_t bytes) {
  while (!exchange_.reserve_by(next_beat_, bytes, Use::kStart)) beat_if_due();
}

void WholeReply::await_model() {
  while (!model_.await(exchange_, next_beat_)) beat_if_due();
}

void WholeReply::wait(const Generations& generations) {
  beat_if_due();
  exchange_.wait(generations.wakeup(), std::min(next_beat_, generations.retry_time()));
}

void WholeReply::send(const Json& body) {
  model_.release();
  send_spelled(exchange_, model_.engine().tokenizer(), body);
}

void send_json(const Call& call, const Json& body) {
  send_spelled(call.exchange, call.model.engine().tokenizer(), body);
}

std::string named_event(const Json& event) {
  return fmt::format("event: {}\ndata: {}\n\n", event["type"].get_ref<const std::string&>(), to_text(event));
}

Json describe_timings(const Finish& total) {
  return {{"cache_n", total.cached_tokens},
          {"prompt_n", total.prompt_tokens - total.cached_tokens},
          {"prompt_ms", total.prompt_ms},
          {"prompt_per_second", prefill_speed(total)},
          {"predicted_n", total.generated_tokens},
          {"predicted_ms", total.generated_ms},
          {"predicted_per_second", decode_speed(total)},
          {"draft_n", total.drafted_tokens},
          {"draft_n_accepted", total.accepted_tokens}};
}

Json describe_progress(const PromptProgress& prompt) {
  return {{"total", prompt.cached + prompt.tokens},
          {"cache", prompt.cached},
          {"processed", prompt.cached + static_cast<int>(prompt.done)},
          {"time_ms", static_cast<int64_t>(1000 * prompt.seconds_done)},
          {"time_left_ms", static_cast<int64_t>(1000 * prompt.seconds_left)}};
}

Json arguments_of(const chat::Part& call) {
  try {
    return parse_json_object(call.text, "arguments");
  } catch (const Error&) {
    return Json::object();
  }
}

}  // namespace moraine::api
