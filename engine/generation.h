#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/clock.h"
#include "core/error.h"
#include "core/host_device.h"
#include "text/line_limits.h"
#include "text/token_filter.h"

// What a caller asks of the engine and what comes back, whatever the protocol.
namespace moraine {

// The bans, the penalties and the bias change the logits first. Then come the truncation samplers, or *cuts*:
// top_n_sigma, top_k, typical_p, top_p, min_p and XTC, or else Mirostat alone. Draw and Candidates define them.
struct Sampling {
  struct Dry {
    float multiplier = 0;  // 0 is off
    float base = 1.75F;
    int allowed_length = 2;
    int window = 64;  // the last tokens, in which repeats are sought; -1 is the whole sequence
    std::vector<std::string> breakers = {"\n", ":", "\"", "*"};  // none is empty
  };
  struct Xtc {
    float probability = 0;  // that a token's draw is cut at all
    float threshold = 0.1F;
  };
  struct Mirostat {
    int version = 0;   // 1 or 2; 0 is off
    float tau = 5;     // the surprise that is aimed at, in bits
    float eta = 0.1F;  // the learning rate
  };

  float temperature = 1;  // 0 is greedy
  int top_k = 0;          // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  float frequency_penalty = 0;  // subtracted once for each time that a token was generated
  float presence_penalty = 0;   // subtracted once if it was generated at all
  float repeat_penalty = 1;     // penalises the logits of the last repeat_window tokens, prompt included
  int repeat_window = 64;       // -1 is the whole sequence
  std::optional<uint64_t> seed;
  std::vector<std::pair<TokenId, float>> logit_bias;
  std::vector<TokenId> banned_tokens;
  std::vector<TokenId> allowed_tokens;  // if there are any, all others are banned
  float typical_p = 1;
  float top_n_sigma = 0;  // 0 or less keeps all
  Dry dry;
  Xtc xtc;
  Mirostat mirostat;
};

struct GenerationRequest {
  std::vector<TokenId> prompt;
  std::optional<int> max_tokens;  // at least 0; clamped to the room left in the context
  Sampling sampling;
  std::vector<std::string> stop;
  bool uses_cache = true;               // if not, no stored prefix is reused, and its own blocks are not worth keeping
  bool ignore_eos = false;              // end-of-text tokens are generated like any other and end nothing
  std::optional<int> top_logprobs;      // when set, each token reports its log-probability and this many alternatives
  std::shared_ptr<TokenFilter> filter;  // for constrained decoding; optional, and this request's alone
  // How much of the prompt a follow-up will repeat, if not all: a chat template's generation prompt is rewritten on the
  // next turn. A model whose state cannot be rewound keeps a snapshot there.
  std::optional<int> stable_tokens;
  bool embeds = false;               // nothing is generated, and the one event has the prompt's embedding
  std::vector<TokenId> stop_tokens;  // each ends the reply as an end-of-text token does, even with ignore_eos
  int min_tokens = 0;                // no token that would end the reply is drawn until the reply has this many
  LineLimits line_limits;
  // Requests share KV only within one scope, which stands for a client's API key and its salt. It is empty for a server
  // with one key or none, and a request with no salt.
  std::string cache_scope;
  // The choices and prompts of one API call share this number, and the scheduler shares slots and time out by it. A
  // request with 0 is a client of its own.
  uint64_t client = 0;
  // Each prompt token but the first gets an event with its log-probability. Needs top_logprobs. No prefix is reused.
  bool scores_prompt = false;
  // With scores_prompt, this gets the logits that each score is taken from. It is called as a sink is.
  std::function<void(std::span<const float>)> watch_logits;
  int second_text = 0;  // for a reranker: where in the prompt the document begins
};

// From the logits as the model gave them, before any bias, penalty or temperature.
struct TokenLogprob {
  TokenId id = 0;
  float logprob = 0;
};

enum class FinishReason { kEndOfText, kStopString, kLength, kCancelled, kFailed };

struct Finish {
  FinishReason reason = FinishReason::kLength;
  std::string detail;  // the stop string, or the failure's message
  int prompt_tokens = 0;
  int cached_tokens = 0;  // of the prompt's, those that the prefix cache supplied
  int generated_tokens = 0;
  int drafted_tokens = 0;   // that were verified
  int accepted_tokens = 0;  // of those
  double queued_ms = 0;
  double prompt_ms = 0;     // from leaving the queue to the first token
  double generated_ms = 0;  // from the first token to the last
};

// One for each generated token, an end-of-text token included. The last event has `finish`, and may have no token.
struct GenerationEvent {
  std::optional<TokenLogprob> token;  // `logprob` is set only if it was asked for
  std::vector<TokenLogprob> top;      // best first
  std::string text;                   // valid UTF-8 that is now certain; empty while text is held back
  // The last hidden states, pooled as the model's metadata says, or else the last token's. Not scaled to unit length.
  // A reranker gives its score alone.
  std::vector<float> embedding;
  std::optional<Finish> finish;
  bool of_prompt = false;  // the token was scored, not generated; all such events come first
};

// Runs on the step thread, between steps: it must be quick, and must not throw or wait for the engine.
using GenerationSink = std::function<void(GenerationEvent)>;

// A prompt leaves no room for a token. The numbers are kept, since each protocol has its own words for them.
struct ContextOverflow : Error {
  ContextOverflow(size_t prompt, int limit)
      : Error(Fault::kBadInput, fmt::format("This model's maximum context length is {} tokens. However, the prompt has "
                                            "{} tokens, which leaves no room for a reply.",
                                            limit, prompt)),
        prompt_tokens(prompt),
        context(limit) {}

  size_t prompt_tokens;
  int context;
};

inline void check_fits(std::span<const TokenId> prompt, int context) {
  if (std::ssize(prompt) >= context) throw ContextOverflow(prompt.size(), context);
}

// Thrown by Engine::submit when too many requests are waiting.
class QueueFull : public Error {
 public:
  explicit QueueFull(int limit) : Error(Fault::kInternal, fmt::format("{} requests are already waiting", limit)) {}
};

// Set the flag, from any thread, to end its request before its next step.
using CancelFlag = std::shared_ptr<std::atomic<bool>>;

}  // namespace moraine
