#pragma once

#include <map>
#include <random>
#include <span>

#include "io/gguf/gguf_metadata.h"
#include "text/tokenizer.h"

namespace moraine::test {

// GGUF's token types.
enum TokenType : int64_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// A small vocabulary that a test can change before it loads it. With BPE, the tokens 0 to 255 are the bytes.
struct TestVocabulary {
  // Byte-level BPE with ChatML's markers, a BOS <s> that is added, and the user-defined <think>.
  static TestVocabulary byte_level(const std::string& pre_tokenizer = "qwen2");
  // byte_level(), where <think> is an ordinary token: every marker of a reply is known by its letters.
  static TestVocabulary without_markers();
  static TestVocabulary sentencepiece();
  // As in an old file, no key names the special tokens of these two.
  static TestVocabulary wordpiece();
  static TestVocabulary unigram();

  TokenId add(const std::string& spelled, TokenType type = kNormal, double score = 0);
  // Adds an ordinary token with these bytes to a byte-level vocabulary. No text is encoded to it.
  TokenId add_ordinary(std::string_view bytes);
  // Adds the merge, and the token that it makes.
  void merge(const std::string& left, const std::string& right);
  TokenId id(std::string_view spelled) const;

  Metadata metadata() const;
  Tokenizer load() const { return Tokenizer(metadata()); }

  std::vector<std::string> tokens, merges;
  std::vector<int64_t> types;
  std::vector<double> scores;
  std::map<std::string, Metadata::Value> keys;  // without "tokenizer.ggml."
};

// The value of tokenizer.ggml.precompiled_charsmap that replaces each of these texts.
std::vector<int64_t> charsmap_of(const std::map<std::string, std::string>& rules);

std::vector<std::string> pieces(const Tokenizer& tokenizer, std::span<const TokenId> tokens);

// Up to `most` of the parts, at random.
std::string random_text(std::span<const std::string> parts, size_t most, std::mt19937& random);

std::string repeated(std::string_view part, size_t count);

}  // namespace moraine::test
