#pragma once

#include <memory>
#include <string_view>

#include "text/tokens/token_sink.h"

namespace moraine {

// Tokenizes the ordinary text between special tokens. It never produces a control token from text that it knows.
class Encoder {
 public:
  virtual ~Encoder() = default;

  // Appends to `out`. `at_start` is false when a special token comes before the text.
  virtual void encode(std::string_view text, bool at_start, TokenSink& out) const = 0;

  // What holds when the file has no tokenizer.ggml.add_bos_token.
  virtual bool adds_bos_by_default() const = 0;
  virtual bool adds_space_prefix() const = 0;
};

// The vocabulary must outlive the encoder.
std::unique_ptr<Encoder> make_byte_level_bpe(const Metadata& metadata, const Vocabulary& vocabulary);
std::unique_ptr<Encoder> make_sentencepiece(const Metadata& metadata, const Vocabulary& vocabulary);
std::unique_ptr<Encoder> make_character_bpe(const Metadata& metadata, const Vocabulary& vocabulary);
std::unique_ptr<Encoder> make_wordpiece(const Metadata& metadata, const Vocabulary& vocabulary);
std::unique_ptr<Encoder> make_unigram(const Metadata& metadata, const Vocabulary& vocabulary);

}  // namespace moraine
