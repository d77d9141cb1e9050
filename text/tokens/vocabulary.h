#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/host_device.h"

namespace moraine {

class Metadata;

// How a file writes the bytes of its ordinary tokens.
enum class Spelling {
  kByteLevel,      // GPT-2's: one printable character for each byte
  kSentencePiece,  // U+2581 for a space, and <0xNN> for a lone byte
  kWordPiece,      // U+2581 before a piece that starts a word, which is read as a space
};

enum class TokenKind : uint8_t { kNormal, kByte, kUserDefined, kControl, kUnused };

// Appends the bytes that `spelled` stands for.
void append_unspelled(std::string& out, std::string_view spelled, Spelling spelling);

// Whether `spelled` is all in GPT-2's alphabet. Byte-level BPE can produce no other token.
bool is_byte_level(std::string_view spelled);

// A file's tokens as raw bytes, with their kinds and roles.
class Vocabulary {
 public:
  Vocabulary(const Metadata& metadata, Spelling spelling);

  int size() const { return static_cast<int>(entries_.size()); }
  bool contains(TokenId token) const { return token >= 0 && token < size(); }

  // piece(), kind() and ends_text() need contains(token).
  std::string_view piece(TokenId token) const {
    return std::string_view(bytes_).substr(entries_[token].offset, entries_[token].size);
  }
  TokenKind kind(TokenId token) const { return entries_[token].kind; }
  bool ends_text(TokenId token) const { return entries_[token].ends_text; }

  // The token with these bytes: an ordinary one if there is one. Never one of kind kByte, nor one that only a model can
  // produce.
  std::optional<TokenId> find(std::string_view bytes) const;
  // As find(), but never a control token.
  std::optional<TokenId> find_text(std::string_view bytes) const;

  std::optional<TokenId> bos() const { return bos_; }
  std::optional<TokenId> eos() const { return eos_; }
  std::optional<TokenId> unknown() const { return unknown_; }

 private:
  struct Entry {
    size_t offset = 0;  // in bytes_
    uint32_t size = 0;
    TokenKind kind = TokenKind::kNormal;
    bool ends_text = false;
    bool output_only = false;  // no text is encoded to it, as with Command R's emoji that are not spelled in bytes
  };

  void read_kinds(const Metadata& metadata);
  void read_roles(const Metadata& metadata, const std::vector<std::string>& spelled, Spelling spelling);
  void read_pieces(const std::vector<std::string>& spelled, Spelling spelling);
  void build_index();
  size_t slot_of(std::string_view bytes) const;

  std::vector<Entry> entries_;
  std::string bytes_;
  std::vector<TokenId> index_;  // open addressing by the hash of a piece; -1 is free
  std::optional<TokenId> bos_, eos_, unknown_;
};

// tokenizer.ggml.scores, with one for each token.
std::vector<double> read_scores(const Metadata& metadata, const Vocabulary& vocabulary);

// The unknown token, for a tokenizer that cannot do without one. An Error if there is none.
TokenId require_unknown(const Metadata& metadata, const Vocabulary& vocabulary);

}  // namespace moraine
