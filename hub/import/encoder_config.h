#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "hub/import/gguf_header.h"
#include "io/json_field.h"

namespace moraine {

// The config.json of a BERT, an XLM-RoBERTa or a Nomic BERT. Whatever in it would change the model, and has no place in
// a GGUF file, is refused by name.
struct EncoderConfig {
  enum class Family { kBert, kXlmRoberta, kNomic };

  // The values of model_type that it reads, for a message.
  static std::string model_types();
  static bool is_encoder(const Field& config);

  // Needs is_encoder(config).
  explicit EncoderConfig(const Field& config);

  std::string_view architecture() const { return family == Family::kNomic ? "nomic-bert" : "bert"; }
  bool is_reranker() const { return label.has_value(); }
  void describe(GgufHeader& header) const;

  Family family;
  int64_t layers, width, heads, hidden, vocabulary, token_types;
  int64_t context = 0;
  int64_t first_position = 0;  // the row of the checkpoint's position table that the first token gets
  double epsilon;
  double rope_base = 0;              // Nomic's
  std::optional<std::string> label;  // of a reranker's one score
};

}  // namespace moraine
