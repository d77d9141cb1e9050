#include "text/tokenizer.h"

#include <algorithm>
#include <array>

#include "core/ascii.h"
#include "core/error.h"
#include "core/log.h"
#include "core/supervisor.h"
#include "io/gguf/gguf_metadata.h"
#include "text/tokens/encoder.h"
#include "text/tokens/nfc.h"
#include "text/tokens/special_tokens.h"
#include "text/tokens/tokenizer_keys.h"

namespace moraine {
namespace {

// add_sep_token says whether a pair has a second separator, which the kind of tokenizer decides here.
constexpr auto kWordPieceKeys =
    std::to_array<std::string_view>({"normalizer.lowercase", "normalizer.strip_accents", "add_sep_token"});
constexpr auto kUnigramKeys =
    std::to_array<std::string_view>({"remove_extra_whitespaces", "precompiled_charsmap", "add_sep_token"});

// What a value of tokenizer.ggml.model stands for.
struct TokenizerModel {
  Spelling spelling;
  decltype(&make_sentencepiece) make_encoder;
  bool needs_bos = false;  // whatever the file says, since some files of Gemma 4 wrongly say no
  bool needs_eos = false;  // whatever the file says, since llama.cpp reads neither flag for WordPiece
  bool adds_eos_by_default = false;
  int pair_separators = 1;  // how many EOS stand between two texts
  std::span<const std::string_view> own_keys = {};
};

TokenizerModel read_model(const Metadata& metadata) {
  constexpr std::string_view kKey = "tokenizer.ggml.model";
  const auto& model = metadata.get<std::string>(kKey);
  if (model == "gpt2") return {Spelling::kByteLevel, make_byte_level_bpe};
  if (model == "llama") return {Spelling::kSentencePiece, make_sentencepiece};
  if (model == "gemma4")
    return {.spelling = Spelling::kSentencePiece, .make_encoder = make_character_bpe, .needs_bos = true};
  if (model == "bert") {
    return {.spelling = Spelling::kWordPiece,
            .make_encoder = make_wordpiece,
            .needs_bos = true,
            .needs_eos = true,
            .own_keys = kWordPieceKeys};
  }
  if (model == "t5") {
    return {.spelling = Spelling::kSentencePiece,
            .make_encoder = make_unigram,
            .adds_eos_by_default = true,
            .pair_separators = 2,
            .own_keys = kUnigramKeys};
  }
  metadata.reject(kKey, fmt::format("is {}, expected 'gpt2' (byte-level BPE), 'llama' (SentencePiece), 'gemma4', "
                                    "'bert' (WordPiece) or 't5' (Unigram)",
                                    quote(model)));
}

std::vector<TokenId> read_suppressed(const Metadata& metadata, const Vocabulary& vocabulary) {
  constexpr std::string_view kKey = "tokenizer.ggml.suppress_tokens";
  std::vector<TokenId> tokens;
  for (const int64_t id : metadata.get_or<std::vector<int64_t>>(kKey, {})) {
    if (id < 0 || id >= vocabulary.size()) {
      metadata.reject(kKey, fmt::format("has {}, expected ids below {}", id, vocabulary.size()));
    }
    tokens.push_back(static_cast<TokenId>(id));
  }
  return tokens;
}

// Whether the flag `key` asks for `token`, and the vocabulary has one.
bool read_adds(const Metadata& metadata, std::string_view key, std::optional<TokenId> token, bool by_default) {
  if (!token && metadata.get_or(key, false)) {
    log::warning("key {} is true, but the file names no such token, so none is added", quote(key));
  }
  return token && metadata.get_or(key, by_default);
}

}  // namespace

struct Tokenizer::Parts {
  Parts(const Metadata& metadata, const TokenizerModel& model)
      : vocabulary(metadata, model.spelling),
        special(vocabulary),
        encoder(model.make_encoder(metadata, vocabulary)),
        suppressed(read_suppressed(metadata, vocabulary)),
        add_bos(read_adds(metadata, "tokenizer.ggml.add_bos_token", vocabulary.bos(), encoder->adds_bos_by_default())),
        add_eos(read_adds(metadata, "tokenizer.ggml.add_eos_token", vocabulary.eos(), model.adds_eos_by_default)),
        nfc(metadata.get_or("tokenizer.ggml.normalizer.nfc", false)),
        pair_separators(model.pair_separators) {
    add_bos |= model.needs_bos && vocabulary.bos().has_value();
    add_eos |= model.needs_eos && vocabulary.eos().has_value();
    check_tokenizer_keys(metadata, model.spelling, model.own_keys);
  }

  Vocabulary vocabulary;
  SpecialTokens special;
  std::unique_ptr<Encoder> encoder;
  std::vector<TokenId> suppressed;
  bool add_bos, add_eos, nfc;
  int pair_separators;
};

Tokenizer::Tokenizer(const Metadata& metadata) : parts_(std::make_unique<Parts>(metadata, read_model(metadata))) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<TokenId> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  std::span<const ByteRange> plain = options.plain;
  const auto control_room = [&](size_t at) -> size_t {
    if (!options.parse_control) return 0;
    while (!plain.empty() && plain.front().end <= at) plain = plain.subspan(1);
    if (plain.empty()) return text.size();
    return plain.front().begin > at ? plain.front().begin - at : 0;
  };

  TokenSink sink(parts_->vocabulary, text.size());
  size_t done = 0;
  const auto encode_up_to = [&](size_t end) {
    if (end == done) return;
    const std::string_view run = text.substr(done, end - done);
    if (!parts_->nfc) return parts_->encoder->encode(run, done == 0, sink);
    const std::string normalized = to_nfc(run);
    const Supervisor::Charge copy(normalized.size());
    parts_->encoder->encode(normalized, done == 0, sink);
  };
  for (size_t at = 0; at < text.size();) {
    const SpecialTokens& special = parts_->special;
    const auto match =
        special.may_start_with(text[at]) ? special.longest(text.substr(at), control_room(at)) : std::nullopt;
    if (!match) {
      ++at;
      continue;
    }
    encode_up_to(at);
    sink.push(match->token);
    done = at += match->size;
  }
  encode_up_to(text.size());

  std::vector<TokenId> tokens = sink.take();
  if (options.add_special) {
    // A client that applies a template itself may have left white space before the template's BOS.
    const auto first = std::ranges::find_if(tokens, [&](TokenId token) { return !ascii::trim(piece(token)).empty(); });
    const bool has_bos = first != tokens.end() && *first == bos();
    if (adds_bos() && !has_bos) tokens.insert(tokens.begin(), *bos());
    if (parts_->add_eos) tokens.push_back(*eos());
  }
  return tokens;
}

TokenPair Tokenizer::join_pair(std::span<const TokenId> first, std::span<const TokenId> second) const {
  TokenPair pair;
  std::vector<TokenId>& tokens = pair.tokens;
  tokens.reserve(first.size() + second.size() + parts_->pair_separators + 2);
  if (adds_bos()) tokens.push_back(*bos());
  tokens.insert(tokens.end(), first.begin(), first.end());
  if (eos()) tokens.insert(tokens.end(), parts_->pair_separators, *eos());
  pair.second = static_cast<int>(tokens.size());
  tokens.insert(tokens.end(), second.begin(), second.end());
  if (eos()) tokens.push_back(*eos());
  return pair;
}

std::string Tokenizer::decode(std::span<const TokenId> tokens) const {
  std::string text;
  for (const TokenId token : tokens) text += piece(token);
  if (adds_space_prefix() && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

int Tokenizer::size() const { return parts_->vocabulary.size(); }

std::string_view Tokenizer::piece(TokenId token) const {
  return parts_->vocabulary.contains(token) ? parts_->vocabulary.piece(token) : std::string_view();
}

bool Tokenizer::is_control(TokenId token) const {
  return parts_->vocabulary.contains(token) && parts_->vocabulary.kind(token) == TokenKind::kControl;
}

bool Tokenizer::is_end_of_text(TokenId token) const {
  return parts_->vocabulary.contains(token) && parts_->vocabulary.ends_text(token);
}

std::span<const TokenId> Tokenizer::suppressed() const { return parts_->suppressed; }

std::optional<TokenId> Tokenizer::bos() const { return parts_->vocabulary.bos(); }
std::optional<TokenId> Tokenizer::eos() const { return parts_->vocabulary.eos(); }
bool Tokenizer::adds_bos() const { return parts_->add_bos; }
bool Tokenizer::adds_eos() const { return parts_->add_eos; }
bool Tokenizer::adds_space_prefix() const { return parts_->encoder->adds_space_prefix(); }

}  // namespace moraine
