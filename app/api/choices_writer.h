#pragma once

#include <array>
#include <ctime>

#include "app/api/delivery.h"
#include "app/api/request_fields.h"

namespace moraine::api {

// What the replies of OpenAI's completion and chat routes have in common: the envelope, the log-probabilities and the
// usage.
class ChoicesWriter : public ReplyWriter {
 public:
  struct Names {
    std::string_view id_prefix;
    std::string_view whole;
    std::string_view chunk;
    std::string_view calls_reason;  // the finish_reason of a reply that calls tools
  };

  ChoicesWriter(const Call& call, const Names& names, const Json& body, const chat::Options& options);

  std::string begin(const chat::Replies& replies) final;
  std::string write(const chat::Replies& replies, const chat::Update& update) final;
  std::string heartbeat() final { return ": working\n\n"; }
  bool reports_progress() const final { return reports_progress_; }
  void report(const chat::Replies& replies, const PromptProgress& prompt) final;
  std::string end(const chat::Replies& replies) final;
  std::string fail(const Failure& failure) final;
  void note(const chat::Replies& replies, const chat::Update& update) final;
  Json whole(const chat::Replies& replies) final;

 protected:
  const Tokenizer& tokenizer() const { return tokenizer_; }
  LogprobList& unsent_logprobs(size_t index) { return logprobs_[index]; }

 private:
  // open_choice(), describe_update() and describe_reply() give an object whose one member holds a choice's text. A
  // stream may open a choice with none.
  virtual Json open_choice(size_t index) = 0;
  virtual Json describe_update(const chat::Reply& reply, const chat::Update& update) = 0;
  virtual Json describe_reply(const chat::Reply& reply, size_t index) = 0;
  virtual Json arrange_logprobs(size_t index, LogprobList list) = 0;

  std::string_view finish_reason(const chat::Reply& reply) const;
  void send(const Json& event) const;
  Json take_logprobs(size_t index);
  Json envelope(std::string_view object) const;
  Json chunk(Json one_choice) const;
  Json summary(std::string_view object, const chat::Replies& replies) const;

  const Tokenizer& tokenizer_;
  std::string model_;
  Names names_;
  std::string id_;
  int64_t created_ = std::time(nullptr);
  bool stream_usage_;
  bool reports_progress_;
  bool wants_logprobs_;
  std::array<LogprobList, kMostChoices> logprobs_;  // not yet sent
  size_t finished_ = 0;
};

inline Json or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

}  // namespace moraine::api
