#pragma once

#include "core/clock.h"
#include "engine/generation.h"
#include "engine/profile/meters.h"
#include "engine/sampler.h"
#include "engine/schedule/step_runner.h"
#include "text/text_stream.h"
#include "tiers/kv_store.h"

namespace moraine {

// One GenerationRequest inside the engine: its tokens, its sampler, its stop conditions and its sink. Its life is:
//
//   queued -> enter -> ( chunk -> the step runs -> accept )... -> finish -> leave
//               ^----------- leave, when paged out <-------'
//
// Prefill and decode are one path. chunk() gives the next tokens that have no KV yet, and a chunk that reaches the last
// token wants an output, which accept() appends and sends to the sink. So a sequence that was paged out resumes like a
// prompt, from whatever prefix the KV store still has. A decoding sequence may be given drafts for one step. Its chunk
// then has an output for each, and accept() takes those for as long as the drafts prove right.
//
// The submitting thread constructs it. Afterwards only the step thread touches it, apart from the cancel flag.
class Sequence {
 public:
  // `request` has been checked, and its max_tokens is set.
  Sequence(GenerationRequest request, GenerationSink sink, const Tokenizer& tokenizer, Pooling pooling);

  const CancelFlag& cancel_flag() const { return cancel_; }
  // Why the sequence finished, once it has.
  std::optional<FinishReason> finished() const { return finished_; }
  // The prompt, and what has been generated.
  std::span<const TokenId> tokens() const { return std::span(tokens_).first(tokens_.size() - drafts_); }
  int generated() const { return static_cast<int>(tokens().size()) - prompt_tokens_; }
  bool generates() const { return max_tokens_ > 0; }
  // In which its text may serve other requests; none if it may not.
  std::optional<std::string_view> cache_scope() const {
    return uses_cache_ ? std::optional<std::string_view>(cache_scope_) : std::nullopt;
  }

  // Its slot in the KV store, while it runs.
  std::optional<int> slot() const { return slot_; }
  void enter(KvStore& kv, int slot);
  // Gives up the slot. The sequence's KV stays in the store, to be found if the sequence enters again.
  void leave(KvStore& kv);

  // See Demand.
  uint64_t client() const { return client_; }
  bool may_yield() const { return may_yield_; }
  void stop_yielding() { may_yield_ = false; }
  // Whether it was in a step that failed, and has not had a step since. It then steps alone, to see whose fault that
  // was.
  bool is_suspect() const { return suspect_; }
  void set_suspect(bool suspect) { suspect_ = suspect; }

  // How many tokens at the start of its prompt it could take from `other`, if the store holds them.
  int reusable_tokens(const Sequence& other) const;

  // Whether the grammar mask for the next token is ready. Until it is, the sequence takes no step. A mask that is
  // likely to come soon is awaited until `deadline`, since missing a step would cost more.
  bool poll_mask(Clock::time_point deadline);
  bool has_mask_by(Clock::time_point deadline) const { return !filter_ || filter_->wait_until(deadline); }
  void wait_for_mask(Clock::time_point deadline) const { filter_->wait_until(deadline); }
  // Whether its masks have been coming so soon that a step may start without the next, and wait for it at the draw.
  bool has_quick_masks() const { return filter_ && generated() > 0 && steps_missed_ == 0 && last_steps_missed_ == 0; }
  bool samples_on_host() const { return sampler_.needs_host() || top_logprobs_.has_value(); }

  // The most drafts that could still become part of the reply.
  int room_for_drafts() const { return suspect_ ? 0 : max_tokens_ - generated() - 1; }
  Draw draw(int ahead) const { return sampler_.next_draw(tokens(), ahead); }
  // Replaces its drafts. They are no part of tokens(), and must be dropped before accept().
  void set_drafts(std::span<const TokenId> drafts);
  void drop_drafts() { set_drafts({}); }
  // Counts the drafts that a step has verified, and one that it has accepted.
  void count_drafts(int verified) { drafted_ += verified; }
  void count_accepted() { ++accepted_; }

  // The next `count` tokens that have no KV yet, and its drafts. It reserves their blocks in the store, which may throw
  // BlockLost.
  Chunk chunk(KvStore& kv, int count, int vocabulary);
  // Pools a chunk's hidden states, [tokens][width], into the embedding.
  void pool(const Chunk& chunk, std::span<const float> hidden);
  // Reports the log-probabilities of the prompt's tokens that follow those of a chunk which wanted scores. The chunk
  // began at `first_row` of the runner's last step.
  void score(const Chunk& chunk, int first_row, StepRunner& runner);
  // Counts the token that accept() is about to take in.
  void meter(RequestMeters& meters) const;
  // Takes in the output of a chunk that wanted one. `found_tokens` of the sequence came from the store.
  void accept(const Output& output, int found_tokens);

  void finish(FinishReason reason, std::string detail = {}) { finish({}, reason, std::move(detail)); }

 private:
  bool is_filtered() const { return filter_ && filter_->restricts(); }
  bool must_go_on() const { return generated() < min_tokens_ && !ending_tokens_.empty(); }
  bool is_adjusted() const { return sampler_.adjusts_logits() || must_go_on() || is_filtered(); }
  Sampler::Restrictions restrictions() const;
  Adjustment await_adjustment(int vocabulary);
  bool ends_reply(TokenId token) const;
  void finish(GenerationEvent event, FinishReason reason, std::string detail);

  std::vector<TokenId> tokens_;
  int drafts_ = 0;  // at the end of tokens_
  int prompt_tokens_;
  int stable_tokens_;
  int max_tokens_;
  int min_tokens_;
  bool uses_cache_;
  bool ignore_eos_;
  std::vector<TokenId> stop_tokens_;
  std::vector<TokenId> ending_tokens_;  // all that end the reply; listed only for min_tokens
  std::optional<int> top_logprobs_;
  std::shared_ptr<TokenFilter> filter_;
  std::optional<Pooling> pooling_;  // set if it embeds
  std::vector<float> embedding_;
  int pooled_ = 0;  // tokens that embedding_ has taken in; some may be computed twice
  int scored_;      // the prompt's tokens before this position need no score, or have one
  std::function<void(std::span<const float>)> watch_logits_;
  uint64_t client_;
  std::string cache_scope_;
  bool may_yield_ = true;
  bool suspect_ = false;
  int steps_missed_ = 0;       // while waiting for the next token's mask
  int last_steps_missed_ = 0;  // while waiting for the last token's mask
  const Tokenizer& tokenizer_;
  Sampler sampler_;
  TextStream text_;
  GenerationSink sink_;
  CancelFlag cancel_ = std::make_shared<std::atomic<bool>>(false);
  std::optional<int> slot_;
  KvStore::Ticket ticket_;  // while it has no slot
  int cached_tokens_ = 0;
  int drafted_ = 0;
  int accepted_ = 0;
  std::optional<FinishReason> finished_;
  Clock::time_point arrived_ = Clock::now();
  std::optional<Clock::time_point> started_;
  Clock::time_point first_token_;
  Clock::time_point last_token_;
};

}  // namespace moraine
