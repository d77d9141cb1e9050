#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokens/vocabulary.h"

namespace moraine {

// A trie of a vocabulary's ordinary tokens, which finds all that start a text in one walk.
class PieceTrie {
 public:
  // A walk takes at most this many steps, which keeps tokenizing linear. Published pieces have under 100 bytes.
  static constexpr size_t kLongestPiece = 1024;

  // A longer piece is an Error.
  PieceTrie(const Metadata& metadata, const Vocabulary& vocabulary);

  // Calls visit(token, bytes) for each piece that starts `text`, the shortest first.
  template <class Visit>
  void each_prefix(std::string_view text, const Visit& visit) const {
    size_t node = 0;
    for (size_t size = 1; size <= text.size(); ++size) {
      const size_t first = nodes_[node].first_child;
      const std::string_view choices(labels_.data() + first, nodes_[node + 1].first_child - first);
      const size_t choice = choices.find(text[size - 1]);
      if (choice == std::string_view::npos) return;
      node = first + choice;
      if (nodes_[node].token >= 0) visit(nodes_[node].token, size);
    }
  }

 private:
  struct Node {
    uint32_t first_child = 0;
    TokenId token = -1;
  };

  // Breadth first, so a node's children end where those of the next node begin. The last node only marks that end.
  std::vector<Node> nodes_;
  std::string labels_;  // by node: the byte that leads to it
};

}  // namespace moraine
