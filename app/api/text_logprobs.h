#pragma once

#include <deque>

#include "app/chat/replies.h"
#include "io/json.h"

namespace moraine::api {

// Finds the tokens that spell a reply's answer, for a protocol that reports log-probabilities beside the text. The
// parser holds text back and drops markup, so the text that an update adds need not be its own token's.
class TextLogprobs {
 public:
  explicit TextLogprobs(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  // Give it every update of `reply`. Returns an array for each of the update's changes, of the entries of
  // describe_logprobs() for the text that the change adds to the answer. A token goes with its first byte there.
  std::vector<Json> take(const chat::Reply& reply, const chat::Update& update);

 private:
  struct Token {
    size_t start;  // in the bytes of the whole reply
    size_t end;
    Json entry;
  };

  Json take_text(std::string_view text, bool opens_part);
  void drop_until(size_t position);

  const Tokenizer& tokenizer_;
  std::deque<Token> tokens_;  // that no text has taken yet
  std::string bytes_;         // of the reply, from dropped_ on
  size_t dropped_ = 0;
};

}  // namespace moraine::api
