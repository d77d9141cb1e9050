#include "text/tokens/tokenizer_keys.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/log.h"
#include "io/gguf/gguf_metadata.h"

namespace moraine {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kPrefix = "tokenizer.ggml.";

// Applied where they bear on the kind of vocabulary: `pre` and `merges` by BPE, and `scores` by SentencePiece and
// Unigram.
constexpr std::array kApplied = {
    "model"sv,
    "pre"sv,
    "tokens"sv,
    "token_type"sv,
    "scores"sv,
    "merges"sv,
    "add_bos_token"sv,
    "add_eos_token"sv,
    "normalizer.nfc"sv,
    "metaspace.prepend_scheme"sv,
    "add_space_prefix"sv,
    "suppress_tokens"sv,
};

// These change no token. `clean_spaces` tidies decoded text, which replies never get; the flags are Ollama's, which
// copies them from tokenizer_config.json for each special token and acts on none of them.
constexpr std::array kHarmless = {
    "token_type_count"sv, "clean_spaces"sv,  "add_padding_token"sv,   "add_unknown_token"sv,
    "add_mask_token"sv,   "add_cls_token"sv, "add_seperator_token"sv,
};

// A flag that must be false, or a list that must be empty.
struct Unsupported {
  std::string_view name, feature;
};

constexpr std::array kUnsupportedFlags = {
    Unsupported{"remove_extra_whitespaces", "collapse white space"},
    Unsupported{"normalizer.lowercase", "lower the case of text"},
    Unsupported{"normalizer.strip_accents", "strip accents"},
    Unsupported{"add_sep_token", "add a separator token"},
    Unsupported{"dna_auto_tags", "tag DNA sequences"},
};

constexpr std::array kUnsupportedLists = {
    Unsupported{"precompiled_charsmap", "apply SentencePiece's normalization rules"},
};

void check_key(const Metadata& metadata, const std::string& key) {
  const std::string_view name = std::string_view(key).substr(kPrefix.size());
  if (const auto flag = std::ranges::find(kUnsupportedFlags, name, &Unsupported::name);
      flag != kUnsupportedFlags.end()) {
    if (!metadata.get<bool>(key)) return;
    metadata.reject(
        key, fmt::format("is true, expected false: with this kind of tokenizer, Moraine cannot {}", flag->feature));
  }
  if (const auto list = std::ranges::find(kUnsupportedLists, name, &Unsupported::name);
      list != kUnsupportedLists.end()) {
    const size_t size = metadata.get<std::vector<int64_t>>(key).size();
    if (size == 0) return;
    metadata.reject(key, fmt::format("has {} entries, expected none: with this kind of tokenizer, Moraine cannot {}",
                                     size, list->feature));
  }
  const bool names_tokens = name.ends_with("_token_id") || name.ends_with("_token_ids");
  if (names_tokens || std::ranges::count(kApplied, name) > 0 || std::ranges::count(kHarmless, name) > 0) return;
  log::warning("key {} is unknown and is not applied, so tokens may differ from the publisher's", quote(key));
}

void check_byte_level_prefix(const Metadata& metadata) {
  constexpr std::string_view kScheme = "tokenizer.ggml.metaspace.prepend_scheme";
  if (const auto scheme = metadata.get_or<std::string>(kScheme, "never"); scheme != "never") {
    metadata.reject(kScheme, fmt::format("is {}, expected 'never' with byte-level BPE", quote(scheme)));
  }
  // Converters copy this from tokenizer_config.json, but it is tokenizer.json, and so `pre`, that cuts the text.
  if (metadata.get_or("tokenizer.ggml.add_space_prefix", false)) {
    log::warning(
        "key 'tokenizer.ggml.add_space_prefix' is true, but byte-level BPE adds no space, here or in llama.cpp");
  }
}

}  // namespace

void check_tokenizer_keys(const Metadata& metadata, Spelling spelling, std::span<const std::string_view> own_keys) {
  for (const auto& [key, value] : metadata.all()) {
    if (!key.starts_with(kPrefix)) continue;
    if (std::ranges::count(own_keys, std::string_view(key).substr(kPrefix.size())) == 0) check_key(metadata, key);
  }
  if (spelling == Spelling::kByteLevel) check_byte_level_prefix(metadata);
}

}  // namespace moraine
