#include "tests/text/vocabularies.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/utf8.h"

namespace moraine::test {

TestVocabulary TestVocabulary::byte_level(const std::string& pre_tokenizer) {
  TestVocabulary vocabulary;
  char32_t shifted = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    std::string spelled;
    append_utf8(spelled, byte <= 32 || (byte >= 127 && byte <= 160) || byte == 173 ? shifted++ : byte);
    vocabulary.add(spelled);
  }
  vocabulary.merge("h", "e");
  vocabulary.merge("l", "l");
  vocabulary.merge("he", "ll");
  vocabulary.merge("Ġ", "hell");
  vocabulary.merge("Ġ", "Ġ");
  vocabulary.merge("a", "a");
  vocabulary.merge("aa", "aa");
  vocabulary.merge("Ċ", "Ċ");
  vocabulary.add("<|im_start|>", kControl);
  vocabulary.add("<|user|>", kControl);
  vocabulary.add("<think>", kUserDefined);
  vocabulary.keys = {{"model", "gpt2"}, {"pre", pre_tokenizer}, {"add_bos_token", true}};
  vocabulary.keys["bos_token_id"] = int64_t{vocabulary.add("<s>", kControl)};
  vocabulary.keys["eos_token_id"] = int64_t{vocabulary.add("<|im_end|>", kControl)};
  return vocabulary;
}

TestVocabulary TestVocabulary::without_markers() {
  TestVocabulary vocabulary = byte_level();
  vocabulary.types[vocabulary.id("<think>")] = kNormal;
  return vocabulary;
}

TestVocabulary TestVocabulary::sentencepiece() {
  TestVocabulary vocabulary;
  for (int byte = 0; byte < 256; ++byte) vocabulary.add(fmt::format("<0x{:02X}>", byte), kByte);
  vocabulary.add("<unk>", kUnknown);
  vocabulary.add("<s>", kControl);
  vocabulary.add("</s>", kControl);
  double score = 0;
  for (const char* piece : {"bc", "ab", "▁a", "▁▁", "aa", "▁", "a", "b", "c", "é"})
    vocabulary.add(piece, kNormal, --score);
  vocabulary.keys = {{"model", "llama"}};
  return vocabulary;
}

TestVocabulary TestVocabulary::wordpiece() {
  TestVocabulary vocabulary;
  for (const char* marker : {"[PAD]", "[UNK]", "[CLS]", "[SEP]"}) vocabulary.add(marker, kControl);
  for (const char* piece : {"▁a", "▁ab", "▁b", "▁A", "▁á", "▁,", "▁中", "a", "ab", "b", "bc", "c"})
    vocabulary.add(piece);
  vocabulary.keys = {{"model", "bert"}};
  return vocabulary;
}

TestVocabulary TestVocabulary::unigram() {
  TestVocabulary vocabulary;
  for (const char* marker : {"<s>", "<pad>", "</s>"}) vocabulary.add(marker, kControl);
  vocabulary.add("<unk>", kUnknown);
  for (const char* piece : {"▁a", "bc", "aa"}) vocabulary.add(piece, kNormal, -1);
  for (const char* piece : {"▁", "▁ab", "a", "b", "c", "é"}) vocabulary.add(piece, kNormal, -2);
  vocabulary.keys = {{"model", "t5"}};
  vocabulary.keys["precompiled_charsmap"] =
      charsmap_of({{"ａ", "a"}, {"e\u0301", "é"}, {"\x01", ""}, {"\u3000", " "}, {"\uFFFD", " "}});
  return vocabulary;
}

TokenId TestVocabulary::add(const std::string& spelled, TokenType type, double score) {
  tokens.push_back(spelled);
  types.push_back(type);
  scores.push_back(score);
  return static_cast<TokenId>(tokens.size() - 1);
}

TokenId TestVocabulary::add_ordinary(std::string_view bytes) {
  std::string spelled;
  for (const unsigned char byte : bytes) spelled += tokens[byte];
  return add(spelled);
}

void TestVocabulary::merge(const std::string& left, const std::string& right) {
  merges.push_back(left + " " + right);
  add(left + right);
}

TokenId TestVocabulary::id(std::string_view spelled) const {
  return static_cast<TokenId>(std::ranges::find(tokens, spelled) - tokens.begin());
}

Metadata TestVocabulary::metadata() const {
  Metadata metadata("test.gguf");
  for (const auto& [key, value] : keys) metadata.add("tokenizer.ggml." + key, value);
  metadata.add("tokenizer.ggml.tokens", tokens);
  metadata.add("tokenizer.ggml.token_type", types);
  metadata.add("tokenizer.ggml.scores", scores);
  metadata.add("tokenizer.ggml.merges", merges);
  return metadata;
}

// Each node has a block of 256 units for its children.
std::vector<int64_t> charsmap_of(const std::map<std::string, std::string>& rules) {
  constexpr uint32_t kBlock = 256, kEndsRule = 1U << 8, kIsValue = 1U << 31;
  constexpr int kOffsetShift = 10;
  std::vector<uint32_t> units(2 * kBlock);
  units[0] = kBlock << kOffsetShift;
  const auto children = [&](uint32_t node) { return node ^ (units[node] >> kOffsetShift); };
  std::string replacements;
  for (const auto& [text, replacement] : rules) {
    uint32_t node = 0;
    for (const unsigned char byte : text) {
      node = children(node) ^ byte;
      if (units[node] != 0) continue;
      units[node] = (node ^ units.size()) << kOffsetShift | byte;
      units.resize(units.size() + kBlock);
    }
    units[node] |= kEndsRule;
    units[children(node)] = kIsValue | replacements.size();
    replacements.append(replacement).push_back('\0');
  }
  units.insert(units.begin(), units.size() * sizeof(uint32_t));
  std::vector<int64_t> bytes;
  for (const std::byte byte : std::as_bytes(std::span(units))) bytes.push_back(std::to_integer<int64_t>(byte));
  for (const unsigned char byte : replacements) bytes.push_back(byte);
  return bytes;
}

std::vector<std::string> pieces(const Tokenizer& tokenizer, std::span<const TokenId> tokens) {
  std::vector<std::string> result;
  for (const TokenId token : tokens) result.emplace_back(tokenizer.piece(token));
  return result;
}

std::string random_text(std::span<const std::string> parts, size_t most, std::mt19937& random) {
  std::string text;
  for (size_t count = random() % (most + 1); count > 0; --count) text += parts[random() % parts.size()];
  return text;
}

std::string repeated(std::string_view part, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += part;
  return text;
}

}  // namespace moraine::test
