#include "text/tokens/vocabulary.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/ascii.h"
#include "core/error.h"
#include "core/utf8.h"
#include "io/gguf/gguf_metadata.h"
#include "text/infill_tokens.h"

namespace moraine {
namespace {

using namespace std::string_view_literals;

constexpr size_t kMostTokens = size_t{1} << 24;

// Files often name one end token, while their template ends turns with another.
constexpr std::array kEndMarkers = {
    "<|im_end|>"sv,
    "<|endoftext|>"sv,
    "<|end_of_text|>"sv,
    "<|eot_id|>"sv,
    "<|eom_id|>"sv,
    "<|eot|>"sv,
    "<|eom|>"sv,
    "<end_of_turn>"sv,
    "<|end_of_turn|>"sv,
    "<|return|>"sv,
    "<|call|>"sv,
    "<|end|>"sv,
    "<｜end▁of▁sentence｜>"sv,
    "<turn|>"sv,
    "<|tool_response>"sv,
    "<|end_of_msg|>"sv,
    "<|content_model_end_sampling|>"sv,
};

// By code point, the byte that GPT-2 writes that way, or -1. Printable bytes stand for themselves, and the others
// take the code points from 256 up.
constexpr auto kByteOfCode = [] {
  std::array<int16_t, 256 + 68> table{};
  table.fill(-1);
  int shifted = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[printable ? byte : shifted++] = byte;
  }
  return table;
}();

std::optional<char> lone_byte(std::string_view spelled) {
  if (spelled.size() != 6 || !spelled.starts_with("<0x") || spelled.back() != '>') return std::nullopt;
  const std::optional<unsigned> byte = ascii::hex_at(spelled, 3, 2);
  return byte ? std::optional(static_cast<char>(*byte)) : std::nullopt;
}

std::optional<TokenId> read_id(const Metadata& metadata, std::string_view key, int size) {
  const int64_t* id = metadata.find<int64_t>(key);
  if (!id || *id == -1 || *id == UINT32_MAX) return std::nullopt;  // converters' ways to write "none"
  if (*id < 0 || *id >= size) metadata.reject(key, fmt::format("is {}, expected an id below {}", *id, size));
  return static_cast<TokenId>(*id);
}

// One of BERT's special tokens. Old files lack its keys, and then it is known by its spelling or has its usual id.
std::optional<TokenId> read_wordpiece_role(const Metadata& metadata, const std::vector<std::string>& spelled,
                                           std::initializer_list<std::string_view> roles, std::string_view usual_text,
                                           TokenId usual_id) {
  const auto size = static_cast<int>(spelled.size());
  for (const std::string_view role : roles) {
    if (const auto id = read_id(metadata, fmt::format("tokenizer.ggml.{}_token_id", role), size)) return id;
  }
  const auto found = std::ranges::find(spelled, usual_text);
  if (found != spelled.end()) return static_cast<TokenId>(found - spelled.begin());
  return usual_id < size ? std::optional(usual_id) : std::nullopt;
}

std::string_view without_word_mark(std::string_view spelled) {
  constexpr std::string_view kMark = "▁";
  return spelled.substr(spelled.starts_with(kMark) ? kMark.size() : 0);
}

}  // namespace

void append_unspelled(std::string& out, std::string_view spelled, Spelling spelling) {
  if (spelling == Spelling::kWordPiece) {
    const std::string_view bare = without_word_mark(spelled);
    out.append(bare.size() < spelled.size() ? " " : "").append(bare);
    return;
  }
  while (!spelled.empty()) {
    const Utf8Char next = first_char(spelled);
    if (spelling == Spelling::kByteLevel && next.code < kByteOfCode.size() && kByteOfCode[next.code] >= 0) {
      out += static_cast<char>(kByteOfCode[next.code]);
    } else if (spelling == Spelling::kSentencePiece && next.code == U'▁') {
      out += ' ';
    } else {
      out += spelled.substr(0, next.size);
    }
    spelled.remove_prefix(next.size);
  }
}

bool is_byte_level(std::string_view spelled) {
  while (!spelled.empty()) {
    const Utf8Char next = first_char(spelled);
    if (next.code >= kByteOfCode.size() || kByteOfCode[next.code] < 0) return false;
    spelled.remove_prefix(next.size);
  }
  return true;
}

Vocabulary::Vocabulary(const Metadata& metadata, Spelling spelling) {
  constexpr std::string_view kKey = "tokenizer.ggml.tokens";
  const auto& spelled = metadata.get<std::vector<std::string>>(kKey);
  if (spelled.empty() || spelled.size() > kMostTokens) {
    metadata.reject(kKey, fmt::format("has {} tokens, expected 1 to {}", spelled.size(), kMostTokens));
  }
  entries_.resize(spelled.size());
  read_kinds(metadata);
  read_roles(metadata, spelled, spelling);
  read_pieces(spelled, spelling);
  build_index();
}

void Vocabulary::read_kinds(const Metadata& metadata) {
  constexpr std::string_view kKey = "tokenizer.ggml.token_type";
  // GGUF's types: undefined, normal, unknown, control, user-defined, unused, byte. Bytes are known by their spelling.
  constexpr std::array kKinds = {TokenKind::kNormal,      TokenKind::kNormal, TokenKind::kControl, TokenKind::kControl,
                                 TokenKind::kUserDefined, TokenKind::kUnused, TokenKind::kNormal};
  const auto* types = metadata.find<std::vector<int64_t>>(kKey);
  if (!types) return;
  if (types->size() != entries_.size()) {
    metadata.reject(kKey, fmt::format("has {} entries for {} tokens", types->size(), size()));
  }
  for (TokenId token = 0; token < size(); ++token) {
    const int64_t type = (*types)[token];
    if (type < 0 || type >= std::ssize(kKinds)) {
      metadata.reject(kKey, fmt::format("gives token {} the type {}, expected 0 to 6", token, type));
    }
    entries_[token].kind = kKinds[type];
  }
}

void Vocabulary::read_roles(const Metadata& metadata, const std::vector<std::string>& spelled, Spelling spelling) {
  const auto read = [&](std::string_view key, std::string_view sentencepiece_default = {}) {
    std::optional<TokenId> id = read_id(metadata, key, size());
    if (!id && spelling == Spelling::kSentencePiece && !sentencepiece_default.empty()) {
      const auto found = std::ranges::find(spelled, sentencepiece_default);
      if (found != spelled.end()) id = static_cast<TokenId>(found - spelled.begin());
    }
    return id;
  };
  // Converters sometimes type a marker as ordinary, which would let users' text produce it.
  const auto mark = [&](std::optional<TokenId> token, bool ends_text) {
    if (!token) return;
    const std::string& text = spelled[*token];
    const bool is_marker =
        (text.starts_with('<') && text.ends_with('>')) || (text.starts_with('[') && text.ends_with(']'));
    if (is_marker) entries_[*token].kind = TokenKind::kControl;
    entries_[*token].ends_text |= ends_text;
  };
  if (spelling == Spelling::kWordPiece) {
    // A BERT's config.json may name a BOS and an EOS that its tokenizer never uses, and converters copy them.
    bos_ = read_wordpiece_role(metadata, spelled, {"cls", "bos"}, "[CLS]", 101);
    eos_ = read_wordpiece_role(metadata, spelled, {"seperator", "eos"}, "[SEP]", 102);
    unknown_ = read_wordpiece_role(metadata, spelled, {"unknown"}, "[UNK]", 100);
    mark(unknown_, false);
  } else {
    bos_ = read("tokenizer.ggml.bos_token_id", "<s>");
    eos_ = read("tokenizer.ggml.eos_token_id", "</s>");
    unknown_ = read("tokenizer.ggml.unknown_token_id", "<unk>");
  }
  mark(bos_, false);
  mark(eos_, true);
  mark(read("tokenizer.ggml.eot_token_id"), true);
  mark(read("tokenizer.ggml.eom_token_id"), true);
  for (const int64_t id : metadata.get_or<std::vector<int64_t>>("tokenizer.ggml.eos_token_ids", {})) {
    if (id >= 0 && id < size()) mark(static_cast<TokenId>(id), true);
  }
  if (const std::optional<InfillTokens> infill = find_infill_tokens(metadata)) {
    for (const TokenId token : infill->markers()) mark(token, false);
    for (const TokenId token : infill->ends()) mark(token, true);
  }

  // In Harmony vocabularies, <|end|> closes one message of a reply that goes on.
  const bool harmony = std::ranges::find(spelled, "<|return|>"sv) != spelled.end();
  // GLM has no end of turn: it begins the next one.
  const bool glm = std::ranges::find(spelled, "[gMASK]"sv) != spelled.end();
  for (TokenId token = 0; token < size(); ++token) {
    const std::string_view text = spelled[token];
    if ((text == "[EOS]" || text == "[EOT]") && kind(token) == TokenKind::kControl) mark(token, true);  // Kimi's
    if (text == "[e~[") entries_[token] = {.kind = TokenKind::kControl, .ends_text = true};             // MiniMax's
    if (!text.starts_with('<')) continue;
    if (std::ranges::find(kEndMarkers, text) != kEndMarkers.end()) mark(token, !(harmony && text == "<|end|>"));
    if (glm && (text == "<|user|>" || text == "<|observation|>")) mark(token, true);
    // These are ordinary text in some vocabularies.
    if ((text == "</s>" || text == "<eos>") && kind(token) == TokenKind::kControl) mark(token, true);
  }
}

void Vocabulary::read_pieces(const std::vector<std::string>& spelled, Spelling spelling) {
  const bool sentencepiece = spelling == Spelling::kSentencePiece;
  for (TokenId token = 0; token < size(); ++token) {
    Entry& entry = entries_[token];
    const std::string& text = spelled[token];
    entry.offset = bytes_.size();
    if (const auto byte = lone_byte(text); byte && sentencepiece) {
      entry.kind = TokenKind::kByte;
      bytes_ += *byte;
    } else if (entry.kind == TokenKind::kNormal || (entry.kind == TokenKind::kUserDefined && sentencepiece)) {
      append_unspelled(bytes_, text, spelling);
      entry.output_only = spelling == Spelling::kByteLevel && !is_byte_level(text);
    } else if (entry.kind == TokenKind::kUserDefined && spelling == Spelling::kWordPiece) {
      bytes_ += without_word_mark(text);  // The converter marks it as a word, but it is matched anywhere.
    } else if (entry.kind != TokenKind::kUnused) {
      bytes_ += text;
    }
    entry.size = static_cast<uint32_t>(bytes_.size() - entry.offset);
  }
}

void Vocabulary::build_index() {
  index_.assign(std::bit_ceil(2 * entries_.size()), -1);
  for (TokenId token = 0; token < size(); ++token) {
    if (kind(token) == TokenKind::kByte || entries_[token].output_only || piece(token).empty()) continue;
    TokenId& slot = index_[slot_of(piece(token))];
    if (slot < 0 || kind(token) < kind(slot)) slot = token;
  }
}

size_t Vocabulary::slot_of(std::string_view bytes) const {
  const size_t mask = index_.size() - 1;
  size_t slot = std::hash<std::string_view>{}(bytes)&mask;
  while (index_[slot] >= 0 && piece(index_[slot]) != bytes) slot = (slot + 1) & mask;
  return slot;
}

std::optional<TokenId> Vocabulary::find(std::string_view bytes) const {
  const TokenId token = index_[slot_of(bytes)];
  return token < 0 ? std::nullopt : std::optional(token);
}

std::optional<TokenId> Vocabulary::find_text(std::string_view bytes) const {
  const std::optional<TokenId> token = find(bytes);
  return token && kind(*token) == TokenKind::kControl ? std::nullopt : token;
}

std::vector<double> read_scores(const Metadata& metadata, const Vocabulary& vocabulary) {
  constexpr std::string_view kKey = "tokenizer.ggml.scores";
  const auto& scores = metadata.get<std::vector<double>>(kKey);
  if (scores.size() != static_cast<size_t>(vocabulary.size()))
    metadata.reject(kKey, fmt::format("has {} entries for {} tokens", scores.size(), vocabulary.size()));
  if (std::ranges::any_of(scores, [](double score) { return std::isnan(score); })) metadata.reject(kKey, "holds a NaN");
  return scores;
}

TokenId require_unknown(const Metadata& metadata, const Vocabulary& vocabulary) {
  if (!vocabulary.unknown()) {
    metadata.reject("tokenizer.ggml.unknown_token_id", "is missing, expected the token for text that has no piece");
  }
  return *vocabulary.unknown();
}

}  // namespace moraine
