#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/supervisor.h"
#include "core/utf8.h"
#include "io/gguf/gguf_metadata.h"
#include "text/tokens/encoder.h"
#include "text/tokens/merge_table.h"
#include "text/tokens/pair_merger.h"
#include "text/tokens/space_prefix.h"

namespace moraine {
namespace {

// SentencePiece's BPE model: neighbours join when together they are a piece, the best score first. Gemma 4 has
// the same characters and byte fallback, but lists its merges: given `merges`, only those join, the first rank first.
class SentencePiece final : public Encoder {
 public:
  SentencePiece(const Metadata& metadata, const Vocabulary& vocabulary, std::optional<MergeTable> merges)
      : vocabulary_(vocabulary),
        merges_(std::move(merges)),
        scores_(merges_ ? std::vector<double>() : read_scores(metadata, vocabulary)),
        space_prefix_(read_space_prefix(metadata, /*by_default=*/!merges_)) {
    for (TokenId token = 0; token < vocabulary.size(); ++token) {
      const std::string_view piece = vocabulary.piece(token);
      if (vocabulary.kind(token) == TokenKind::kByte) byte_tokens_[static_cast<unsigned char>(piece[0])] = token;
      if (vocabulary.kind(token) == TokenKind::kControl) continue;
      for (size_t i = 1; i < piece.size(); ++i) {
        if (piece[i] == ' ') joins_space_[static_cast<unsigned char>(piece[i - 1])] = true;
      }
    }
  }

  void encode(std::string_view text, bool at_start, TokenSink& out) const override {
    const bool wants_space = at_start ? space_prefix_.at_start : space_prefix_.after_special;
    const bool has_space = text.starts_with(' ') && !(at_start && space_prefix_.doubles_at_start);
    const Supervisor::Charge copy(text.size());
    std::string bytes = wants_space && !has_space ? " " : "";
    bytes.reserve(text.size() + 1);
    append_unspelled(bytes, text, Spelling::kSentencePiece);
    const std::string_view all = bytes;

    const auto join = [&](const auto& left, const auto& right) -> std::optional<PairMerger::Join> {
      if (merges_) return merges_->find(left.token, right.token);
      const auto token = vocabulary_.find_text(all.substr(left.begin, left.size + right.size));
      if (!token) return std::nullopt;
      return PairMerger::Join{-scores_[*token], *token};
    };
    const auto emit = [&](const auto& symbol) {
      if (symbol.token >= 0) {
        out.push(symbol.token);
      } else {
        fall_back(all.substr(symbol.begin, symbol.size), out);
      }
    };
    PairMerger merger;
    for (size_t at = 0; at < all.size();) {
      // No piece spans this point, so what came before is final. Short words keep the merger's heap in cache.
      if (at > 0 && all[at] == ' ' && !joins_space_[static_cast<unsigned char>(all[at - 1])]) merger.merge(join, emit);
      const size_t size = first_char(all.substr(at)).size;
      merger.add({vocabulary_.find_text(all.substr(at, size)).value_or(-1), at, size}, join, emit);
      at += size;
    }
    merger.merge(join, emit);
  }

  bool adds_bos_by_default() const override { return true; }
  bool adds_space_prefix() const override { return space_prefix_.at_start; }

 private:
  void fall_back(std::string_view character, TokenSink& out) const {
    const auto token_of = [&](char byte) { return byte_tokens_[static_cast<unsigned char>(byte)]; };
    if (std::ranges::all_of(character, [&](char byte) { return token_of(byte).has_value(); })) {
      for (const char byte : character) out.push(*token_of(byte));
    } else if (const auto unknown = vocabulary_.unknown()) {
      out.push(*unknown);
    }
  }

  const Vocabulary& vocabulary_;
  std::optional<MergeTable> merges_;
  std::vector<double> scores_;  // empty if there are merges_
  SpacePrefix space_prefix_;
  std::array<std::optional<TokenId>, 256> byte_tokens_;
  std::array<bool, 256> joins_space_{};  // by byte: whether a space follows it inside some piece
};

}  // namespace

std::unique_ptr<Encoder> make_sentencepiece(const Metadata& metadata, const Vocabulary& vocabulary) {
  return std::make_unique<SentencePiece>(metadata, vocabulary, std::nullopt);
}

std::unique_ptr<Encoder> make_character_bpe(const Metadata& metadata, const Vocabulary& vocabulary) {
  return std::make_unique<SentencePiece>(metadata, vocabulary,
                                         MergeTable(metadata, vocabulary, Spelling::kSentencePiece));
}

}  // namespace moraine
