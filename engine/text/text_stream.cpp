#include "engine/text/text_stream.h"

#include <utility>

#include "engine/text/tokenizer.h"

namespace moraine {

TextStream::TextStream(const Tokenizer& tokenizer, std::vector<std::string> stop)
    : tokenizer_(&tokenizer), stop_(std::move(stop)) {}

std::string TextStream::push(TokenId token) {
  if (stopped() || tokenizer_->is_control(token) || tokenizer_->is_end_of_text(token)) return {};
  return stop_.push(joiner_.push(tokenizer_->piece(token)));
}

std::string TextStream::finish() {
  const std::string text = stop_.push(joiner_.finish());
  return text + stop_.flush();
}

}  // namespace moraine
