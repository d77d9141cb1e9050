#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "hub/import/gguf_header.h"
#include "io/json_field.h"

namespace moraine {

// The values of tokenizer.ggml.token_type.
inline constexpr int32_t kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5, kByte = 6;

// The tokens of tokenizer.json and how they merge: byte-level BPE, or SentencePiece's BPE with byte fallback.
class CheckpointVocabulary {
 public:
  // `settings` is tokenizer_config.json, which may add tokens. Unused ones fill the embedding matrix's `rows`.
  CheckpointVocabulary(Field tokenizer, const Field& settings, int64_t rows);

  void describe(GgufHeader& header) const;

  int64_t size() const { return std::ssize(tokens_); }
  std::optional<int32_t> find(const std::string& token) const;

 private:
  struct Merge {
    int32_t left, right, joined;
  };

  void put(int64_t id, const std::string& token, int32_t type);
  void add_token(int64_t id, const Field& added);
  std::vector<Merge> merges() const;
  std::vector<std::string> spelled_merges() const;
  std::vector<float> scores() const;

  Field tokenizer_;
  bool sentencepiece_;
  std::vector<std::string> tokens_;
  std::vector<int32_t> types_;
  std::unordered_map<std::string, int32_t> ids_;
};

}  // namespace moraine
