// SentencePiece's Unigram model, as in XLM-RoBERTa. Text is normalized and cut before each space, and each word gets
// the pieces whose scores have the highest sum, by Viterbi's algorithm. Ties fall as in Hugging Face's tokenizers.
#include <algorithm>

#include "core/error.h"
#include "core/supervisor.h"
#include "core/utf8.h"
#include "io/gguf/gguf_metadata.h"
#include "text/tokens/charsmap.h"
#include "text/tokens/encoder.h"
#include "text/tokens/piece_trie.h"
#include "text/tokens/space_prefix.h"
#include "text/tokens/white_space.h"

namespace moraine {
namespace {

struct UnigramPieces {
  UnigramPieces(const Metadata& metadata, const Vocabulary& vocabulary)
      : trie(metadata, vocabulary),
        scores(read_scores(metadata, vocabulary)),
        unknown(require_unknown(metadata, vocabulary)) {
    constexpr double kUnknownPenalty = 10;
    double lowest = 0;
    for (TokenId token = 0; token < vocabulary.size(); ++token) {
      if (vocabulary.kind(token) == TokenKind::kNormal) lowest = std::min(lowest, scores[token]);
    }
    unknown_score = lowest - kUnknownPenalty;
  }

  PieceTrie trie;
  std::vector<double> scores;
  TokenId unknown;
  double unknown_score = 0;  // of one character that has no piece
};

// Takes a word a character at a time, and holds at most a window of it. A *seam* is a point that no piece spans. Every
// path passes through it, so the pieces before it are final.
class UnigramLattice {
 public:
  UnigramLattice(const UnigramPieces& pieces, TokenSink& out) : pieces_(pieces), out_(out) {}

  void add(std::string_view character) {
    word_ += character;
    if (word_.size() < kWindow) return;
    Supervisor::poll();
    // A piece that starts near the window's end may go on beyond it.
    const size_t seam = search(word_.size() - PieceTrie::kLongestPiece);
    emit(seam >= kWindow / 2 ? seam : word_.size());
  }

  void end_word() {
    if (!word_.empty()) emit(search(word_.size()));
    score_so_far_ = 0;
    after_unknown_ = false;
  }

 private:
  static constexpr size_t kWindow = 32768;  // bytes

  // The last step of the best path to a point of the word.
  struct Step {
    double score = 0;
    TokenId token = -1;
    uint32_t size = 0;  // 0 until a path arrives
  };

  // Fills best_, and returns the last seam at or before `limit`.
  size_t search(size_t limit) {
    const std::string_view word = word_;
    memory_.raise_to(2 * word.size() * (1 + sizeof(Step) + sizeof(TokenId)));
    best_.assign(word.size() + 1, {});
    best_[0].score = score_so_far_;
    size_t seam = 0, reach = 0;
    for (size_t at = 0; at < word.size();) {
      const auto offer = [&](TokenId token, size_t size, double score) {
        Step& step = best_[at + size];
        const double sum = best_[at].score + score;
        if (step.size == 0 || sum > step.score) step = {sum, token, static_cast<uint32_t>(size)};
        reach = std::max(reach, at + size);
      };
      const size_t character = first_char(word.substr(at)).size;
      bool is_known = false;
      pieces_.trie.each_prefix(word.substr(at), [&](TokenId token, size_t size) {
        offer(token, size, pieces_.scores[token]);
        is_known |= size == character;
      });
      if (!is_known) offer(pieces_.unknown, character, pieces_.unknown_score);
      at += character;
      if (reach == at && at <= limit) seam = at;
    }
    return seam;
  }

  // Gives out the best path to `end`, and forgets the word up to there. Unknown characters in a row are one token.
  void emit(size_t end) {
    path_.clear();
    for (size_t at = end; at > 0; at -= best_[at].size) path_.push_back(best_[at].token);
    for (auto token = path_.rbegin(); token != path_.rend(); ++token) {
      const bool is_unknown = *token == pieces_.unknown;
      if (!is_unknown || !after_unknown_) out_.push(*token);
      after_unknown_ = is_unknown;
    }
    score_so_far_ = best_[end].score;
    word_.erase(0, end);
  }

  const UnigramPieces& pieces_;
  TokenSink& out_;
  Supervisor::Charge memory_;
  std::string word_;
  std::vector<Step> best_;  // by byte of word_
  std::vector<TokenId> path_;
  double score_so_far_ = 0;  // of the word's earlier windows: rounding in the sums decides between equal paths
  bool after_unknown_ = false;
};

// A piece that ends inside a character would leave a path at a point from which none goes on.
void require_whole_characters(const Metadata& metadata, const Vocabulary& vocabulary) {
  for (TokenId token = 0; token < vocabulary.size(); ++token) {
    const std::string_view piece = vocabulary.piece(token);
    if (vocabulary.kind(token) == TokenKind::kNormal && valid_utf8_prefix(piece) != piece.size()) {
      metadata.reject("tokenizer.ggml.tokens", fmt::format("has token {}, which is not UTF-8", token));
    }
  }
}

class Unigram final : public Encoder {
 public:
  Unigram(const Metadata& metadata, const Vocabulary& vocabulary)
      : pieces_(metadata, vocabulary),
        charsmap_(metadata),
        space_prefix_(read_space_prefix(metadata, /*by_default=*/true)),
        collapses_spaces_(metadata.get_or("tokenizer.ggml.remove_extra_whitespaces", true)) {
    require_whole_characters(metadata, vocabulary);
  }

  void encode(std::string_view text, bool at_start, TokenSink& out) const override {
    UnigramLattice lattice(pieces_, out);
    bool owes_space =
        at_start ? space_prefix_.at_start : space_prefix_.after_special;  // to the next word, if one comes
    bool is_leading = at_start;
    charsmap_.normalize(text, [&](std::string_view part) {
      while (!part.empty()) {
        const Utf8Char next = first_char(part);
        const std::string_view character = part.substr(0, next.size);
        part.remove_prefix(next.size);
        if (collapses_spaces_ && is_white_space(next.code)) {
          owes_space |= !is_leading;
          continue;
        }
        const bool is_space = next.code == ' ' || next.code == U'▁';
        if (is_space || owes_space) {
          lattice.end_word();
          lattice.add(" ");
        }
        if (!is_space) lattice.add(character);
        owes_space = is_leading = false;
      }
    });
    lattice.end_word();
  }

  bool adds_bos_by_default() const override { return true; }
  bool adds_space_prefix() const override { return space_prefix_.at_start; }

 private:
  UnigramPieces pieces_;
  Charsmap charsmap_;
  SpacePrefix space_prefix_;
  bool collapses_spaces_;
};

}  // namespace

std::unique_ptr<Encoder> make_unigram(const Metadata& metadata, const Vocabulary& vocabulary) {
  return std::make_unique<Unigram>(metadata, vocabulary);
}

}  // namespace moraine
