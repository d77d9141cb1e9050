#include "hub/import/checkpoint_vocabulary.h"

#include <charconv>
#include <set>

#include "core/ascii.h"
#include "core/error.h"
#include "core/log.h"
#include "hub/import/text_splitting.h"

namespace moraine {
namespace {

void refuse_bpe_variants(const Field& model) {
  if (model["type"].text_or("BPE") != "BPE") model["type"].refuse("only BPE can be imported");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[key].text_or("").empty()) model[key].refuse("tokens with such a mark cannot be imported");
  }
}

// A merge is "a b" or, from tokenizers 0.20 on, ["a", "b"].
std::vector<std::string> parts_of(const Field& merge) {
  std::vector<std::string> parts;
  if (merge.is_text()) {
    for (const std::string_view part : ascii::split(merge.text(), ' ')) parts.emplace_back(part);
  } else {
    merge.each_item([&](const Field& part) { parts.push_back(part.text()); });
  }
  return parts;
}

}  // namespace

CheckpointVocabulary::CheckpointVocabulary(Field tokenizer, const Field& settings, int64_t rows)
    : tokenizer_(std::move(tokenizer)),
      sentencepiece_(tokenizer_["model"]["byte_fallback"].boolean_or(false)),
      tokens_(rows),
      types_(rows, kUnused) {
  const Field model = tokenizer_["model"];
  refuse_bpe_variants(model);
  model["vocab"].each_member([&](const std::string& token, const Field& node) {
    const int64_t id = node.integer64(0, INT32_MAX);
    if (id >= rows) node.refuse(fmt::format("config.json's vocab_size is {}", rows));
    if (types_[id] != kUnused) node.refuse(fmt::format("{} has that id too", quote(tokens_[id])));
    put(id, token, kNormal);
  });
  if (ids_.empty()) model["vocab"].refuse("expected the id of each token");
  tokenizer_["added_tokens"].each_item(
      [&](const Field& added) { add_token(added["id"].integer64(0, INT32_MAX), added); });
  settings["added_tokens_decoder"].each_member([&](const std::string& key, const Field& added) {
    uint32_t id = 0;
    if (const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
        error != std::errc() || end != key.data() + key.size()) {
      added.refuse("expected its key to be an id");
    }
    if (id < rows && (types_[id] == kUnused || types_[id] == kNormal)) add_token(id, added);
  });
  for (int64_t id = 0; id < rows; ++id) {
    if (types_[id] == kUnused) tokens_[id] = fmt::format("[PAD{}]", id);
  }
  if (!sentencepiece_) return;
  for (int byte = 0; byte < 256; ++byte) {
    if (const auto id = find(fmt::format("<0x{:02X}>", byte))) types_[*id] = kByte;
  }
  if (const auto id = model["unk_token"] ? find(model["unk_token"].text()) : std::nullopt) types_[*id] = kUnknown;
}

void CheckpointVocabulary::put(int64_t id, const std::string& token, int32_t type) {
  tokens_[id] = token;
  types_[id] = type;
  ids_[token] = static_cast<int32_t>(id);
}

void CheckpointVocabulary::add_token(int64_t id, const Field& added) {
  const std::string token = added["content"].text();
  if (id >= size()) {
    log::warning("the token {} is left out: its id is {}, and the model has {} embeddings", quote(token), id, size());
    return;
  }
  for (const char* key : {"lstrip", "rstrip", "single_word"}) {
    if (added[key].boolean_or(false))
      log::warning("GGUF cannot record that the token {} has {} set", quote(token), key);
  }
  put(id, token, added["special"].boolean_or(false) ? kControl : kUserDefined);
}

std::optional<int32_t> CheckpointVocabulary::find(const std::string& token) const {
  const auto found = ids_.find(token);
  if (found == ids_.end() || tokens_[found->second] != token) return std::nullopt;  // an added token took its id
  return found->second;
}

std::vector<CheckpointVocabulary::Merge> CheckpointVocabulary::merges() const {
  std::vector<Merge> result;
  tokenizer_["model"]["merges"].each_item([&](const Field& merge) {
    const std::vector<std::string> parts = parts_of(merge);
    if (parts.size() != 2) merge.refuse("expected two tokens");
    const std::string both = parts[0] + parts[1];
    const auto left = find(parts[0]), right = find(parts[1]), joined = find(both);
    if (!left || !right || !joined) merge.refuse("it needs a token that is not in the vocabulary");
    if (!sentencepiece_ && both.find(' ') != std::string::npos) merge.refuse("byte-level tokens hold no spaces");
    result.push_back({*left, *right, *joined});
  });
  return result;
}

std::vector<std::string> CheckpointVocabulary::spelled_merges() const {
  const std::vector<Merge> all = merges();
  std::vector<std::string> spelled;
  spelled.reserve(all.size());
  for (const Merge& merge : all) spelled.push_back(tokens_[merge.left] + ' ' + tokens_[merge.right]);
  return spelled;
}

// SentencePiece joins any two neighbours that make a token, the best score first. transformers turns that into a list
// of all such pairs in the order of their scores, so a token's first place in the list gives its score back.
std::vector<float> CheckpointVocabulary::scores() const {
  const std::vector<Merge> all = merges();
  std::vector<float> result(tokens_.size(), -static_cast<float>(all.size()));
  std::set<std::pair<int32_t, int32_t>> pairs;
  for (size_t rank = all.size(); rank-- > 0;) {
    result[all[rank].joined] = -static_cast<float>(rank);
    pairs.emplace(all[rank].left, all[rank].right);
  }
  constexpr size_t kLongestChecked = 64;  // bytes; the search is quadratic
  for (size_t id = 0; id < tokens_.size(); ++id) {
    const std::string& token = tokens_[id];
    if (types_[id] != kNormal || token.size() > kLongestChecked) continue;
    for (size_t cut = 1; cut < token.size(); ++cut) {
      const auto left = find(token.substr(0, cut)), right = find(token.substr(cut));
      if (!left || !right || pairs.contains({*left, *right})) continue;
      log::warning("some text may get other tokens than in transformers: GGUF will join {} and {}, which is no merge",
                   quote(tokens_[*left]), quote(tokens_[*right]));
      return result;
    }
  }
  return result;
}

void CheckpointVocabulary::describe(GgufHeader& header) const {
  header.add_text("tokenizer.ggml.model", sentencepiece_ ? "llama" : "gpt2");
  header.add_text("tokenizer.ggml.pre", sentencepiece_ ? "default" : pre_tokenizer_name(tokenizer_));
  header.add_list("tokenizer.ggml.tokens", tokens_);
  header.add_list("tokenizer.ggml.token_type", types_);
  if (sentencepiece_) {
    const SpacePrefixRule prefix = space_prefix_rule(tokenizer_);
    header.add_flag("tokenizer.ggml.add_space_prefix", prefix.adds);
    if (prefix.scheme) header.add_text("tokenizer.ggml.metaspace.prepend_scheme", *prefix.scheme);
    header.add_list("tokenizer.ggml.scores", scores());
  } else {
    if (normalizes_to_nfc(tokenizer_)) header.add_flag("tokenizer.ggml.normalizer.nfc", true);
    header.add_list("tokenizer.ggml.merges", spelled_merges());
  }
}

}  // namespace moraine
