#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/host_device.h"
#include "text/byte_range.h"

namespace moraine {

class Metadata;

struct EncodeOptions {
  bool add_special = false;    // add BOS and EOS where the file asks for them, but no BOS if the text opens with one
  bool parse_control = false;  // read text such as <|im_end|> as its control token
  // Parts of the text, in order and disjoint, that never contribute a byte to a control token.
  std::span<const ByteRange> plain = {};
};

// Two texts as one input, as a reranker takes a query and a document.
struct TokenPair {
  std::vector<TokenId> tokens;
  int second = 0;  // the index of the second text's first token, or of the final separator if that text is empty
};

// Text to tokens and back, from a GGUF file's tokenizer.ggml.* keys: BPE over bytes or characters, SentencePiece's BPE
// or Unigram, or WordPiece, whose BOS is [CLS] and whose EOS is [SEP].
//
// encode() first finds the special tokens in the text. The runs between them are put in NFC if the file asks for it,
// and go to an Encoder (tokens/). A *piece* is the bytes that a token stands for. A *control* token, such as
// <|im_end|>, is read from text only where EncodeOptions allows it, which keeps a user's text from forging a turn. An
// *end-of-text* token is any that ends a reply, and a model may have several besides eos().
//
// It does not change once it is made, so const members may be called from any thread.
class Tokenizer {
 public:
  // Throws an Error that names the key when the vocabulary is damaged, or asks for what Moraine cannot do.
  explicit Tokenizer(const Metadata& metadata);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  int size() const;

  // Takes any bytes, valid UTF-8 or not. The thread's Supervisor and TokenLimit may end it by throwing.
  std::vector<TokenId> encode(std::string_view text, const EncodeOptions& options = {}) const;

  // Frames two texts that were encoded without `add_special`: [CLS] a [SEP] b [SEP], or with a Unigram vocabulary
  // <s> a </s></s> b </s>, as XLM-RoBERTa has it. BOS is left out unless adds_bos(), and EOS if there is none.
  TokenPair join_pair(std::span<const TokenId> first, std::span<const TokenId> second) const;

  // The inverse of encode, but for normalization: the pieces joined, control tokens included, without SentencePiece's
  // dummy space at the start. The bytes need not be valid UTF-8 (see to_valid_utf8, and TextStream for replies).
  std::string decode(std::span<const TokenId> tokens) const;

  // The bytes that a token stands for. Empty for an id outside the vocabulary: a model's logits may be wider.
  std::string_view piece(TokenId token) const;

  bool is_control(TokenId token) const;
  bool is_end_of_text(TokenId token) const;
  // The tokens that the file bars from sampling.
  std::span<const TokenId> suppressed() const;

  std::optional<TokenId> bos() const;
  std::optional<TokenId> eos() const;
  // Whether the file asks for BOS at the start of every prompt. If so, there is a bos().
  bool adds_bos() const;
  // Whether `add_special` puts EOS after a text.
  bool adds_eos() const;

  // Whether encode puts a dummy space before the text, as SentencePiece usually does.
  bool adds_space_prefix() const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace moraine
