#pragma once

#include "app/api/routes.h"
#include "app/chat/replies.h"
#include "app/chat/request.h"
#include "io/json.h"

// How replies reach a client, whatever its protocol.
namespace moraine::api {

// Spells one request's replies in a protocol: as the parts of a stream, any of which may be empty, or whole.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual std::string_view stream_type() const { return "text/event-stream; charset=utf-8"; }
  virtual std::string begin(const chat::Replies& replies) = 0;
  virtual std::string write(const chat::Replies& replies, const chat::Update& update) = 0;
  virtual std::string heartbeat() = 0;
  virtual std::string end(const chat::Replies& replies) = 0;
  // In place of end().
  virtual std::string fail(const Failure& failure) = 0;

  // For a reply that is not streamed: each update, and then the body.
  virtual void note(const chat::Replies& /*replies*/, const chat::Update& /*update*/) {}
  virtual Json whole(const chat::Replies& replies) = 0;
};

// A request that has been checked and tokenised.
struct Job {
  std::unique_ptr<ReplyWriter> writer;
  bool stream = false;
  std::vector<chat::Task> tasks;  // none if the reply needs no generating
};

// Makes a job of the call's body, which is then freed, runs it, and answers. A stream's headers are sent as soon as the
// engine has queued the job.
void serve(const Call& call, const std::function<Job(const Json& body)>& read);

// Drops old messages if the request asks for it and must, and says so in a header and in the log.
void truncate_if_asked(const Call& call, chat::Request& request);

// Answers as OpenAI's input_tokens routes do.
void send_input_tokens(const Call& call, const std::function<chat::Request(const Json& body)>& read);

// A reply that is one JSON value. If it is long in coming, its headers go ahead, and spaces keep the connection alive.
class WholeReply {
 public:
  explicit WholeReply(const Call& call);

  // Sleeps until `generations` may have something to take.
  void wait(const Generations& generations);
  void send(const Json& body);

 private:
  http::Exchange& exchange_;
  Clock::duration patience_;
  Clock::time_point next_beat_;
};

void send_json(const Call& call, const Json& body);

// A server-sent event that is named by its `type`, as Anthropic's and the Responses API's are.
std::string named_event(const Json& event);

// An update's token, as an entry of OpenAI's `logprobs.content`.
Json describe_logprobs(const Tokenizer& tokenizer, const chat::Update& update);
// llama-server's `timings`.
Json describe_timings(const Finish& total);

// A call's arguments as an object, which is empty if the call is broken.
Json arguments_of(const chat::Part& call);

}  // namespace moraine::api
