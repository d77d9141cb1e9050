#include "app/api/encoding_batch.h"

#include "app/api/request_fields.h"
#include "text/token_limit.h"

namespace moraine::api {

EncodingBatch::EncodingBatch(const Call& call, const Field& body, bool truncates)
    : call_(call),
      info_(call.model.engine().info()),
      truncates_(body["truncate"].boolean_or(truncates)),
      scope_(read_cache_scope(body, call.model.settings())) {
  refuse_unsupported(body, kEmbeddings);
}

std::vector<TokenId> EncodingBatch::encode(std::string_view text, const EncodeOptions& options) const {
  std::optional<TokenLimit> limit;
  if (!truncates_) limit.emplace(info_.context);
  return call_.model.engine().tokenizer().encode(text, options);
}

// A decoder needs room for one token more.
void EncodingBatch::add(TokenPair input, int kept, const Field& field) {
  std::vector<TokenId>& tokens = input.tokens;
  const bool is_encoder = info_.kind != ModelKind::kChat;
  const int most = is_encoder ? info_.context : info_.context - 1;
  if (tokens.empty()) field.reject(fmt::format("has no tokens at index {}", size()));
  const bool may_cut = truncates_ && input.second + kept < most;
  if (may_cut && std::ssize(tokens) > most) {
    tokens.erase(tokens.begin() + (most - kept), tokens.end() - kept);
    ++cut_;
  }
  if (is_encoder && std::ssize(tokens) > most) {
    field.reject(fmt::format("has {} tokens at index {}{}, and this model's maximum context length is {} tokens: {}",
                             tokens.size(), size(), input.second > 0 ? ", with the query" : "", most,
                             truncates_ ? "shorten the query" : "send shorter texts, or set 'truncate' to true"));
  }
  if (!is_encoder) check_fits(tokens, info_.context);
  tokens_ += tokens.size();
  requests_.push_back(
      {.prompt = std::move(tokens), .embeds = true, .cache_scope = scope_, .second_text = input.second});
}

void EncodingBatch::run(WholeReply& reply, size_t bytes_each,
                        const std::function<void(size_t, std::vector<float>)>& take) {
  constexpr size_t kBytesPerInput = 2048;  // its request, and its JSON
  // Indexers send dozens of batches at once, and all of them should find room in the engine's queue.
  const size_t at_once = info_.kind == ModelKind::kChat ? 4 : 64;
  const size_t in_engine = std::min<size_t>(tokens_, at_once * info_.context);
  reply.reserve(call_.exchange.reserved() + size() * (kBytesPerInput + bytes_each) + 2 * in_engine * sizeof(TokenId) +
                2 * sizeof(float) * std::min(at_once, size()) * info_.facts.width);
  reply.await_model();
  Generations generations(call_.model.engine(), std::move(requests_), Generations::Wake::kOnFinish, at_once);
  while (!generations.done()) {
    reply.wait(generations);
    for (Generations::Event& event : generations.take()) take(event.index, std::move(event.embedding));
  }
  call_.log_note = fmt::format("{} {} tokens with {}", info_.kind == ModelKind::kRerank ? "ranked" : "embedded",
                               tokens_, quote(info_.model_name));
  if (cut_ > 0) call_.log_note += fmt::format("; cut the end off {}", format_count(cut_, "input"));
}

}  // namespace moraine::api
