#pragma once

#include "app/api/body.h"
#include "app/api/reply_memory.h"
#include "app/api/routes.h"
#include "app/api/speller.h"
#include "app/chat/replies.h"
#include "app/chat/request.h"
#include "io/json.h"

// How a request that generates is run and answered, whatever its protocol. A route supplies two things: a function that
// reads the body into a Job, and a ReplyWriter. serve() does the rest:
//
//   read      chooses the model, renders the template and tokenises      on a thread of its own: see with_body()
//   reserve   waits for the replies' share of the MemoryBudget           on the connection's thread, as is the rest
//   await     waits for the model to be loaded                           ModelChoice
//   run       submits the tasks, and turns their tokens into updates     chat::Replies
//   send      each update as it comes (*streamed*), or one body at the end (*whole*)
//
// A *heartbeat* is bytes that mean nothing, sent during a long queue or prefill so that clients and proxies do not time
// out. A client that leaves cancels its tasks.
namespace moraine::api {

// Spells one request's replies in a protocol: as the parts of a stream, any of which may be empty, or whole.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual std::string_view stream_type() const { return "text/event-stream; charset=utf-8"; }
  virtual std::string begin(const chat::Replies& replies) = 0;
  virtual std::string write(const chat::Replies& replies, const chat::Update& update) = 0;
  virtual std::string heartbeat() = 0;
  // For a client that asked to hear how far its prompt has come.
  virtual bool reports_progress() const { return false; }
  virtual void report(const chat::Replies& /*replies*/, const PromptProgress& /*prompt*/) {}
  virtual std::string end(const chat::Replies& replies) = 0;
  // Called in place of end(), if the reply fails after its headers were sent.
  virtual std::string fail(const Failure& failure) = 0;

  // For a reply that is not streamed: each update, and then the body.
  virtual void note(const chat::Replies& /*replies*/, const chat::Update& /*update*/) {}
  // The body may hold packed values (packed_json.h).
  virtual Json whole(const chat::Replies& replies) = 0;

  // A list of log-probabilities has spare capacity, so it counts twice.
  virtual WriterMemory memory(bool streams) const { return {.logprob_copies = streams ? 0 : 2}; }

  void attach(Speller& stream) { stream_ = &stream; }

 protected:
  // For a stream's part that may be long or hold packed values. What is written here goes before what is returned.
  Speller& stream() const { return *stream_; }

 private:
  Speller* stream_ = nullptr;
};

// A request that has been checked and tokenised.
struct Job {
  std::unique_ptr<ReplyWriter> writer;
  bool stream = false;
  std::vector<chat::Task> tasks;  // none if the reply needs no generating
};

// Makes a job of the call's body, which is then freed, runs it, and answers. A stream's headers are sent as soon as the
// engine has queued the job, or after a heartbeat's time if it must wait for memory. `read` runs as with_body() says,
// under a TokenLimit.
void serve(const Call& call, const std::function<Job(const Json& body)>& read);

// As read_body(), once the model that the body names has been chosen.
template <class Read>
auto read_for_model(const Call& call, const Read& read) {
  return read_body(call.exchange, [&](const Field& body) {
    call.model.choose(body["model"].text_or(""));
    return read(body);
  });
}

// Drops old messages if the request asks for it and must, and says so in a header and in the log.
void truncate_if_asked(const Call& call, chat::Request& request);

// Answers as OpenAI's input_tokens routes do.
void send_input_tokens(const Call& call, const std::function<chat::Request(const Json& body)>& read);

// A reply that is one JSON value. If it is long in coming, its headers go ahead, and spaces keep the connection alive.
class WholeReply {
 public:
  explicit WholeReply(const Call& call);

  // Waits until the request holds `bytes` of memory in all.
  void reserve(size_t bytes);
  // Waits until the model is loaded. Memory comes first, so that no request holds a model while it waits for that.
  void await_model();
  // Sleeps until `generations` may have something to take.
  void wait(const Generations& generations);
  void send(const Json& body);

 private:
  void beat_if_due();

  http::Exchange& exchange_;
  ModelChoice& model_;
  Clock::duration patience_;
  Clock::time_point next_beat_;
};

// `body` may hold packed values. A long one is sent in chunks.
void send_json(const Call& call, const Json& body);

// A server-sent event that is named by its `type`, as Anthropic's and the Responses API's are.
std::string named_event(const Json& event);

// llama-server's `timings`.
Json describe_timings(const Finish& total);
// In the form of llama-server's `prompt_progress`, with the time left too.
Json describe_progress(const PromptProgress& prompt);

// A call's arguments as an object, which is empty if the call is broken.
Json arguments_of(const chat::Part& call);

}  // namespace moraine::api
