#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moraine {

class Metadata;

// SentencePiece's normalization rules, from tokenizer.ggml.precompiled_charsmap. XLM-RoBERTa's are NFKC, with controls
// dropped and every kind of space made U+0020.
//
// The key holds the trie's size in four bytes, a double-array trie of the texts to replace, and then the replacements,
// each ended by a zero byte. The rules are applied as by Hugging Face's tokenizers, a grapheme cluster at a time, and
// not by longest match as in SentencePiece itself.
class Charsmap {
 public:
  // With no key there are no rules. A damaged one is an Error.
  explicit Charsmap(const Metadata& metadata);

  // Gives `emit` the normalized text in short parts, each valid UTF-8. Invalid bytes are read as U+FFFD. It polls the
  // thread's Supervisor.
  void normalize(std::string_view text, const std::function<void(std::string_view)>& emit) const;

 private:
  void check(const Metadata& metadata) const;
  // The replacement of the shortest rule that starts `text`.
  std::optional<std::string_view> find(std::string_view text) const;
  void append_cluster(std::string& out, std::string_view cluster) const;
  void append_characters(std::string& out, std::string_view text) const;

  std::vector<uint32_t> units_;  // of the trie; the first is its root
  std::string replacements_;
};

}  // namespace moraine
