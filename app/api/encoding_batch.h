#pragma once

#include "app/api/delivery.h"
#include "text/tokenizer.h"

namespace moraine::api {

// The inputs of one request for embeddings or scores, and then their results.
class EncodingBatch {
 public:
  static constexpr size_t kMostInputs = 2048;

  // With `truncates`, an input that is too long loses its end instead of being refused.
  EncodingBatch(const Call& call, const Field& body, bool truncates);

  // Tokenises the text within the limit on its length.
  std::vector<TokenId> encode(std::string_view text, const EncodeOptions& options) const;
  // The last `kept` tokens outlast a cut: those that the file asks for after a text, whose state may be the embedding.
  void add(TokenPair input, int kept, const Field& field);

  size_t size() const { return requests_.size(); }
  size_t tokens() const { return tokens_; }
  // Calls `take` with each input's index and result, in any order. The reply will hold `bytes_each` of each.
  void run(WholeReply& reply, size_t bytes_each, const std::function<void(size_t, std::vector<float>)>& take);

 private:
  const Call& call_;
  EngineInfo info_;
  bool truncates_;
  std::string scope_;
  std::vector<GenerationRequest> requests_;
  size_t tokens_ = 0;
  int cut_ = 0;  // inputs
};

}  // namespace moraine::api
