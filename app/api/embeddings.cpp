#include <algorithm>
#include <cmath>
#include <numeric>

#include "app/api/encoding_batch.h"
#include "app/api/keep_alive.h"
#include "app/api/reading.h"

namespace moraine::api {
namespace {

// The texts of one request, and then their vectors.
class Embeddings {
 public:
  Embeddings(const Call& call, const Field& body, const Field& input, bool truncates, bool may_be_blank)
      : batch_(call, body, truncates) {
    const Field dimensions = body["dimensions"];
    const EngineInfo info = call.model.engine().info();
    const Tokenizer& tokenizer = call.model.engine().tokenizer();
    dimensions_ = dimensions ? dimensions.integer(1, info.facts.width) : info.facts.width;
    if (may_be_blank && input.is_blank()) return;
    if (info.kind != ModelKind::kChat) refuse_foreign_tokens(input, tokenizer);
    for (Input& each : read_inputs(input, info.vocabulary, EncodingBatch::kMostInputs)) {
      if (const std::string* text = std::get_if<std::string>(&each)) {
        batch_.add({batch_.encode(*text, {.add_special = true})}, tokenizer.adds_eos() ? 1 : 0, input);
      } else {
        batch_.add({std::move(std::get<std::vector<TokenId>>(each))}, 0, input);
      }
    }
  }

  size_t tokens() const { return batch_.tokens(); }

  // An array of the vectors, each packed.
  Json::array_t run(WholeReply& reply, Packing packing = Packing::kFloats) {
    Json::array_t vectors(batch_.size());
    batch_.run(reply, dimensions_ * sizeof(float), [&](size_t index, std::vector<float> vector) {
      vectors[index] = pack(packing, fit(std::move(vector)));
    });
    return vectors;
  }

 private:
  // LangChain's OpenAI client sends tiktoken's ids unless it is told not to, and they would give vectors that mean
  // nothing.
  static void refuse_foreign_tokens(const Field& input, const Tokenizer& tokenizer) {
    if (!input.is_list() || input.is_blank() || !tokenizer.adds_bos()) return;
    const Json& first = input.json().front();
    const Json& id = first.is_array() && !first.empty() ? first.front() : first;
    if (!id.is_number() || id == tokenizer.bos().value()) return;
    input.reject(
        fmt::format("has token ids that do not begin with {}, and so are another model's: send text. In LangChain, "
                    "set check_embedding_ctx_length=False",
                    tokenizer.bos().value()));
  }

  // Cut to the size asked for, and then scaled to unit length.
  std::vector<float> fit(std::vector<float> vector) const {
    vector.resize(dimensions_);
    const auto add_square = [](double sum, double value) { return sum + value * value; };
    const double length = std::sqrt(std::accumulate(vector.begin(), vector.end(), 0.0, add_square));
    if (length > 0) std::ranges::transform(vector, vector.begin(), [&](float value) { return value / length; });
    return vector;
  }

  EncodingBatch batch_;
  int dimensions_ = 0;
};

// With no input, the request only loads the model. Ollama's clients count on its cutting what an encoder cannot take.
Embeddings read_for_ollama(const Call& call, std::string_view field) {
  return read_for_model(call, [&](const Field& body) {
    call.model.keep_alive(read_keep_alive(body["keep_alive"]));
    if (field == "prompt") body[field].text_or("");
    return Embeddings(call, body, body[field], call.model.engine().info().kind != ModelKind::kChat, true);
  });
}

}  // namespace

void create_embeddings(const Call& call) {
  bool as_base64 = false;
  Embeddings embeddings = read_for_model(call, [&](const Field& body) {
    const Field format = body["encoding_format"];
    as_base64 = format.is("base64");
    if (format && !as_base64 && !format.is("float")) format.expected("'float' or 'base64'");
    return Embeddings(call, body, body["input"], false, false);
  });
  WholeReply reply(call);
  Json data = Json::array();
  for (Json& vector : embeddings.run(reply, as_base64 ? Packing::kBase64 : Packing::kFloats)) {
    data.push_back({{"object", "embedding"}, {"index", data.size()}, {"embedding", std::move(vector)}});
  }
  reply.send({{"object", "list"},
              {"data", std::move(data)},
              {"model", call.model.served().name()},
              {"usage", {{"prompt_tokens", embeddings.tokens()}, {"total_tokens", embeddings.tokens()}}}});
}

void ollama_embed(const Call& call) {
  const Clock::time_point start = Clock::now();
  Embeddings embeddings = read_for_ollama(call, "input");
  WholeReply reply(call);
  Json::array_t vectors = embeddings.run(reply);
  reply.send({{"model", call.model.served().name()},
              {"embeddings", std::move(vectors)},
              {"total_duration", std::chrono::nanoseconds(Clock::now() - start).count()},
              {"load_duration", std::chrono::nanoseconds(call.model.waited()).count()},
              {"prompt_eval_count", embeddings.tokens()}});
}

void ollama_embed_one(const Call& call) {
  Embeddings embeddings = read_for_ollama(call, "prompt");
  WholeReply reply(call);
  const Json::array_t vectors = embeddings.run(reply);
  reply.send({{"embedding", vectors.empty() ? Json::array() : vectors.front()}});
}

}  // namespace moraine::api
