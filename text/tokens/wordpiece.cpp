// BERT's tokenizer, as Hugging Face's BertNormalizer, BertPreTokenizer and WordPiece do it together. Text is read a
// character at a time, and only the current word is held. A piece that starts a word begins with a space.
#include <utf8proc.h>

#include <array>
#include <span>

#include "core/check.h"
#include "core/supervisor.h"
#include "core/utf8.h"
#include "io/gguf/gguf_metadata.h"
#include "text/tokens/encoder.h"
#include "text/tokens/piece_trie.h"
#include "text/tokens/white_space.h"

namespace moraine {
namespace {

// A longer word is unknown, whatever its pieces. GGUF has no key for it.
constexpr size_t kMostWordCharacters = 100;

utf8proc_category_t category_of(char32_t code) { return utf8proc_category(static_cast<utf8proc_int32_t>(code)); }

// U+FFFD stands for invalid UTF-8 too.
bool is_dropped(char32_t code) {
  if (code < 0x80) return (code < ' ' && code != '\t' && code != '\n' && code != '\r') || code == 0x7F;
  const utf8proc_category_t category = category_of(code);
  return code == 0xFFFD || category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
         category == UTF8PROC_CATEGORY_CO;
}

// The blocks that Hugging Face's tokenizers counts. It starts extension E 256 code points late.
bool is_ideograph(char32_t code) {
  const auto within = [code](char32_t first, char32_t last) { return code >= first && code <= last; };
  return within(0x4E00, 0x9FFF) || within(0x3400, 0x4DBF) || within(0xF900, 0xFAFF) || within(0x20000, 0x2A6DF) ||
         within(0x2A700, 0x2B81F) || within(0x2B920, 0x2CEAF) || within(0x2F800, 0x2FA1F);
}

// `code` is neither dropped nor white space.
bool is_word_by_itself(char32_t code) {
  if (code < 0x80) {
    const bool is_letter = (code >= 'a' && code <= 'z') || (code >= 'A' && code <= 'Z');
    return !is_letter && (code < '0' || code > '9');
  }
  const utf8proc_category_t category = category_of(code);
  return (category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO) || is_ideograph(code);
}

// Gathers normalized characters into words, and cuts each word into the longest pieces.
class WordPieceWords {
 public:
  WordPieceWords(const PieceTrie& trie, TokenId unknown, TokenSink& out) : trie_(trie), unknown_(unknown), out_(out) {}

  void add(char32_t code) {
    if (is_white_space(code)) return end_word();
    const bool alone = is_word_by_itself(code);
    if (alone) end_word();
    if (++characters_ <= kMostWordCharacters) append_utf8(word_, code);
    if (alone) end_word();
  }

  void end_word() {
    if (characters_ == 0) return;
    if (characters_ > kMostWordCharacters || !cut()) pieces_.assign(1, unknown_);
    for (const TokenId token : pieces_) out_.push(token);
    word_.resize(1);
    characters_ = 0;
  }

 private:
  // Fills pieces_, or returns false if some part of the word has no piece.
  bool cut() {
    pieces_.clear();
    for (std::string_view rest = word_; !rest.empty();) {
      const size_t least = pieces_.empty() ? 2 : 1;  // the space alone is no start of a word
      TokenId longest = -1;
      size_t longest_size = 0;
      trie_.each_prefix(rest, [&](TokenId token, size_t size) {
        longest = token;
        longest_size = size;
      });
      if (longest_size < least) return false;
      pieces_.push_back(longest);
      rest.remove_prefix(longest_size);
    }
    return true;
  }

  const PieceTrie& trie_;
  TokenId unknown_;
  TokenSink& out_;
  std::string word_ = " ";
  size_t characters_ = 0;  // of the whole word, of which word_ may hold only the start
  std::vector<TokenId> pieces_;
};

class WordPiece final : public Encoder {
 public:
  WordPiece(const Metadata& metadata, const Vocabulary& vocabulary)
      : trie_(metadata, vocabulary),
        unknown_(require_unknown(metadata, vocabulary)),
        lowers_case_(metadata.get_or("tokenizer.ggml.normalizer.lowercase", true)),
        strips_accents_(metadata.get_or("tokenizer.ggml.normalizer.strip_accents", lowers_case_)) {}

  void encode(std::string_view text, bool /*at_start*/, TokenSink& out) const override {
    constexpr size_t kCharactersPerPoll = 16384;  // spaces and long words give the sink no token to poll for
    WordPieceWords words(trie_, unknown_, out);
    for (size_t count = 1; !text.empty(); ++count) {
      if (count % kCharactersPerPoll == 0) Supervisor::poll();
      const Utf8Char next = first_char(text);
      text.remove_prefix(next.size);
      if (is_dropped(next.code)) continue;
      if (strips_accents_ && next.code >= 0x80) {
        add_without_accents(next.code, words);
      } else {
        add_in_case(next.code, words);
      }
    }
    words.end_word();
  }

  bool adds_bos_by_default() const override { return true; }
  bool adds_space_prefix() const override { return true; }

 private:
  // NFD would also sort the marks. All that it moves are dropped here, but for two dozen spacing marks.
  void add_without_accents(char32_t code, WordPieceWords& words) const {
    std::array<utf8proc_int32_t, 8> parts{};
    const utf8proc_ssize_t count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(),
                                                           std::ssize(parts), UTF8PROC_DECOMPOSE, nullptr);
    MORAINE_CHECK(count >= 0 && count <= std::ssize(parts), "U+{:04X} has {} parts", static_cast<uint32_t>(code),
                  count);
    for (const utf8proc_int32_t part : std::span(parts).first(count)) {
      if (utf8proc_category(part) != UTF8PROC_CATEGORY_MN) add_in_case(part, words);
    }
  }

  void add_in_case(char32_t code, WordPieceWords& words) const {
    if (!lowers_case_) return words.add(code);
    words.add(utf8proc_tolower(static_cast<utf8proc_int32_t>(code)));
    if (code == U'İ') words.add(U'\u0307');  // the one letter whose lower case is two characters
  }

  PieceTrie trie_;
  TokenId unknown_;
  bool lowers_case_, strips_accents_;
};

}  // namespace

std::unique_ptr<Encoder> make_wordpiece(const Metadata& metadata, const Vocabulary& vocabulary) {
  return std::make_unique<WordPiece>(metadata, vocabulary);
}

}  // namespace moraine
