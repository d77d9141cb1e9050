#include <algorithm>
#include <cmath>
#include <numeric>

#include "app/api/encoding_batch.h"

// /v1/rerank, as Jina, Cohere, vLLM and llama-server have it.
namespace moraine::api {

void rerank(const Call& call) {
  size_t top = SIZE_MAX;
  std::vector<std::string> texts;  // if the reply is to repeat them
  EncodingBatch batch = read_for_model(call, [&](const Field& body) {
    EncodingBatch pairs(call, body, /*truncates=*/false);
    const Tokenizer& tokenizer = call.model.engine().tokenizer();
    if (const Field count = body["top_n"] | body["top_k"]; count && count.count(0) > 0) top = count.count(0);
    const bool repeats = body["return_documents"].boolean_or(false);
    const std::vector<TokenId> query = pairs.encode(body["query"].text(), {});
    const Field documents = body["documents"];
    for (const Field& document : documents.items(EncodingBatch::kMostInputs)) {
      const std::string& text = (document.json().is_object() ? document["text"] : document).text();
      TokenPair pair = tokenizer.join_pair(query, pairs.encode(text, {}));
      Supervisor::keep(query.size() * sizeof(TokenId) + (repeats ? 2 * text.size() : 0));
      pairs.add(std::move(pair), /*kept=*/1, documents);
      if (repeats) texts.push_back(text);
    }
    return pairs;
  });

  WholeReply reply(call);
  std::vector<float> scores(batch.size());
  batch.run(reply, 0, [&](size_t index, const std::vector<float>& score) { scores[index] = score.at(0); });
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return std::pair(std::isnan(scores[i]) ? INFINITY : -scores[i], i); });
  order.resize(std::min(top, order.size()));

  Json results = Json::array();
  for (const size_t index : order) {
    results.push_back({{"index", index}, {"relevance_score", scores[index]}});
    if (!texts.empty()) results.back()["document"] = {{"text", std::move(texts[index])}};
  }
  reply.send({{"object", "list"},
              {"model", call.model.served().name()},
              {"results", std::move(results)},
              {"usage", {{"prompt_tokens", batch.tokens()}, {"total_tokens", batch.tokens()}}}});
}

}  // namespace moraine::api
