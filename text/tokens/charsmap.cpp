#include "text/tokens/charsmap.h"

#include <utf8proc.h>

#include <cstring>

#include "core/error.h"
#include "core/supervisor.h"
#include "core/utf8.h"
#include "io/gguf/gguf_metadata.h"

namespace moraine {
namespace {

constexpr std::string_view kCharsmapKey = "tokenizer.ggml.precompiled_charsmap";

// Bounds how far a text can grow. NFKC's longest, for U+FDFA, has 33 bytes.
constexpr size_t kLongestReplacement = 256;

// A unit of the trie is a node or a value. A node's child by the byte B is at its own index ^ offset() ^ B, and if a
// rule ends at the node, its value is the child by 0.
struct TrieUnit {
  static constexpr uint32_t kIsValue = 1U << 31;

  bool is_value() const { return (bits & kIsValue) != 0; }
  uint32_t value() const { return bits & ~kIsValue; }
  bool is_node_for(unsigned char byte) const { return (bits & (kIsValue | 0xFF)) == byte; }
  bool ends_rule() const { return (bits & 0x100) != 0; }
  uint32_t offset() const { return (bits >> 10) << ((bits & 0x200) != 0 ? 8 : 0); }

  uint32_t bits;
};

[[noreturn]] void reject_charsmap(const Metadata& metadata, const std::string& problem) {
  metadata.reject(kCharsmapKey, "is damaged: " + problem);
}

// Converters write the bytes as signed or as unsigned.
std::string read_charsmap_bytes(const Metadata& metadata) {
  std::string bytes;
  if (const auto* values = metadata.find<std::vector<int64_t>>(kCharsmapKey)) {
    for (const int64_t value : *values) {
      if (value < INT8_MIN || value > UINT8_MAX) reject_charsmap(metadata, fmt::format("{} is not a byte", value));
      bytes += static_cast<char>(value);
    }
  }
  return bytes;
}

// Finds the ends of extended grapheme clusters, given each character in turn.
class ClusterBreaks {
 public:
  bool comes_before(char32_t code) {
    const auto next = static_cast<utf8proc_int32_t>(code);
    bool breaks = last_ != '\r' || next != '\n';
    if (last_ < 0x80 && next < 0x80) {
      state_ = 0;
    } else {
      breaks = utf8proc_grapheme_break_stateful(last_, next, &state_);
    }
    last_ = next;
    return breaks;
  }

 private:
  utf8proc_int32_t last_ = 0, state_ = 0;
};

}  // namespace

Charsmap::Charsmap(const Metadata& metadata) {
  const std::string bytes = read_charsmap_bytes(metadata);
  if (bytes.empty()) return;
  uint32_t trie_bytes = 0;
  if (bytes.size() < sizeof trie_bytes) reject_charsmap(metadata, fmt::format("it has only {} bytes", bytes.size()));
  std::memcpy(&trie_bytes, bytes.data(), sizeof trie_bytes);
  const std::string_view rest = std::string_view(bytes).substr(sizeof trie_bytes);
  if (trie_bytes == 0 || trie_bytes % sizeof(uint32_t) != 0 || trie_bytes > rest.size()) {
    reject_charsmap(
        metadata, fmt::format("its trie has {} bytes, expected a multiple of 4 from 4 to {}", trie_bytes, rest.size()));
  }
  units_.resize(trie_bytes / sizeof(uint32_t));
  std::memcpy(units_.data(), rest.data(), trie_bytes);
  replacements_ = rest.substr(trie_bytes);
  check(metadata);
}

// After this, each node that ends a rule has a value, and each value is the start of a sound replacement.
void Charsmap::check(const Metadata& metadata) const {
  if (valid_utf8_prefix(replacements_) != replacements_.size()) {
    reject_charsmap(metadata, "its replacements are not UTF-8");
  }
  for (size_t index = 0; index < units_.size(); ++index) {
    const TrieUnit unit{units_[index]};
    if (unit.is_value()) continue;
    const size_t children = index ^ unit.offset();
    if (children >= units_.size()) reject_charsmap(metadata, fmt::format("node {} points outside the trie", index));
    if (!unit.ends_rule()) continue;
    const TrieUnit leaf{units_[children]};
    const size_t start = leaf.value();
    if (!leaf.is_value() || start >= replacements_.size() || is_utf8_continuation(replacements_[start])) {
      reject_charsmap(metadata, fmt::format("node {} points to no replacement", index));
    }
    if (std::string_view(replacements_).substr(start, kLongestReplacement + 1).find('\0') == std::string_view::npos) {
      reject_charsmap(metadata,
                      fmt::format("node {}'s replacement does not end within {} bytes", index, kLongestReplacement));
    }
  }
}

std::optional<std::string_view> Charsmap::find(std::string_view text) const {
  if (units_.empty()) return std::nullopt;
  size_t children = TrieUnit{units_[0]}.offset();
  for (const unsigned char byte : text) {
    const size_t index = children ^ byte;
    if (byte == 0 || index >= units_.size()) break;
    const TrieUnit unit{units_[index]};
    if (!unit.is_node_for(byte)) break;
    children = index ^ unit.offset();
    if (unit.ends_rule()) return replacements_.c_str() + TrieUnit{units_[children]}.value();
  }
  return std::nullopt;
}

// A rule that matches only the cluster's start still replaces all of it.
void Charsmap::append_cluster(std::string& out, std::string_view cluster) const {
  if (const auto replacement = find(cluster)) {
    out += *replacement;
  } else if (cluster.size() == 1) {
    out += cluster;
  } else {
    append_characters(out, cluster);
  }
}

void Charsmap::append_characters(std::string& out, std::string_view text) const {
  while (!text.empty()) {
    const std::string_view character = text.substr(0, first_char(text).size);
    out += find(character).value_or(character);
    text.remove_prefix(character.size());
  }
}

void Charsmap::normalize(std::string_view text, const std::function<void(std::string_view)>& emit) const {
  constexpr size_t kLongestWholeCluster = 5;  // bytes; the characters of a longer one are replaced one by one
  constexpr size_t kCharactersPerPart = 1024;
  ClusterBreaks breaks;
  std::string part, cluster;
  bool is_long = false;  // if so, `cluster` is kept empty
  for (size_t count = 1; !text.empty(); ++count) {
    const Utf8Char next = first_char(text);
    text.remove_prefix(next.size);
    if (breaks.comes_before(next.code)) {
      append_cluster(part, cluster);
      cluster.clear();
      is_long = false;
    }
    append_utf8(cluster, next.code);
    is_long |= cluster.size() > kLongestWholeCluster;
    if (is_long) {
      append_characters(part, cluster);
      cluster.clear();
    }
    if (count % kCharactersPerPart == 0) {
      Supervisor::poll();
      emit(part);
      part.clear();
    }
  }
  append_cluster(part, cluster);
  emit(part);
}

}  // namespace moraine
