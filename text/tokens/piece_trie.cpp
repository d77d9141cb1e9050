#include "text/tokens/piece_trie.h"

#include <algorithm>
#include <queue>
#include <span>

#include "core/error.h"
#include "io/gguf/gguf_metadata.h"

namespace moraine {
namespace {

struct TriePiece {
  std::string_view bytes;
  TokenId token;
};

// No two are the same.
std::vector<TriePiece> sorted_pieces(const Metadata& metadata, const Vocabulary& vocabulary) {
  constexpr std::string_view kKey = "tokenizer.ggml.tokens";
  std::vector<TriePiece> pieces;
  size_t all_bytes = 0;
  for (TokenId token = 0; token < vocabulary.size(); ++token) {
    const std::string_view bytes = vocabulary.piece(token);
    if (vocabulary.kind(token) != TokenKind::kNormal || vocabulary.find(bytes) != token) continue;
    if (bytes.size() > PieceTrie::kLongestPiece) {
      metadata.reject(kKey, fmt::format("gives token {} {} bytes, expected at most {}", token, bytes.size(),
                                        PieceTrie::kLongestPiece));
    }
    all_bytes += bytes.size();
    pieces.push_back({bytes, token});
  }
  if (all_bytes > INT32_MAX) metadata.reject(kKey, fmt::format("has {} bytes, expected under 2 GiB", all_bytes));
  std::sort(pieces.begin(), pieces.end(), [](const TriePiece& a, const TriePiece& b) { return a.bytes < b.bytes; });
  return pieces;
}

}  // namespace

PieceTrie::PieceTrie(const Metadata& metadata, const Vocabulary& vocabulary) : labels_(1, '\0') {
  struct Subtree {
    std::span<const TriePiece> pieces;  // all share their first `depth` bytes
    size_t depth;
  };
  const std::vector<TriePiece> all = sorted_pieces(metadata, vocabulary);
  std::queue<Subtree> waiting;
  for (waiting.push({all, 0}); !waiting.empty(); waiting.pop()) {
    auto [pieces, depth] = waiting.front();
    nodes_.push_back({.first_child = static_cast<uint32_t>(labels_.size())});
    if (!pieces.empty() && pieces.front().bytes.size() == depth) {
      nodes_.back().token = pieces.front().token;
      pieces = pieces.subspan(1);
    }
    while (!pieces.empty()) {
      const char label = pieces.front().bytes[depth];
      size_t count = 1;
      while (count < pieces.size() && pieces[count].bytes[depth] == label) ++count;
      labels_ += label;
      waiting.push({pieces.first(count), depth + 1});
      pieces = pieces.subspan(count);
    }
  }
  nodes_.push_back({.first_child = static_cast<uint32_t>(labels_.size())});
}

}  // namespace moraine
