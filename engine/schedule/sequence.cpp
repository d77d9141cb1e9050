#include "engine/schedule/sequence.h"

#include <algorithm>

#include "core/check.h"
#include "engine/logprobs.h"
#include "text/tokenizer.h"

namespace moraine {

Sequence::Sequence(GenerationRequest request, GenerationSink sink, const Tokenizer& tokenizer, Pooling pooling)
    : tokens_(std::move(request.prompt)),
      prompt_tokens_(static_cast<int>(tokens_.size())),
      stable_tokens_(request.stable_tokens.value_or(prompt_tokens_)),
      max_tokens_(request.embeds ? 0 : request.max_tokens.value()),
      min_tokens_(request.min_tokens),
      uses_cache_(request.uses_cache && !request.embeds && !request.scores_prompt),
      ignore_eos_(request.ignore_eos),
      stop_tokens_(std::move(request.stop_tokens)),
      top_logprobs_(request.top_logprobs),
      filter_(std::move(request.filter)),
      pooling_(request.embeds ? std::optional(pooling) : std::nullopt),
      scored_(request.scores_prompt ? 1 : prompt_tokens_),
      watch_logits_(std::move(request.watch_logits)),
      client_(request.client),
      cache_scope_(std::move(request.cache_scope)),
      tokenizer_(tokenizer),
      sampler_(std::move(request.sampling), tokens_.size(), [&tokenizer](TokenId id) { return tokenizer.piece(id); }),
      text_(tokenizer, std::move(request.stop), request.line_limits),
      sink_(std::move(sink)) {
  if (min_tokens_ == 0) return;
  ending_tokens_ = stop_tokens_;
  for (TokenId token = 0; !ignore_eos_ && token < tokenizer.size(); ++token) {
    if (tokenizer.is_end_of_text(token)) ending_tokens_.push_back(token);
  }
}

void Sequence::enter(KvStore& kv, int slot) {
  if (!started_) {
    started_ = Clock::now();
    ticket_ = kv.admit(tokens_, {.scope = cache_scope_, .stable_tokens = stable_tokens_, .uses_cache = uses_cache_});
  }
  kv.open(slot, std::move(ticket_));
  slot_ = slot;
}

void Sequence::leave(KvStore& kv) {
  if (finished_) {
    kv.close(slot_.value(), tokens());
  } else {
    ticket_ = kv.page_out(slot_.value(), tokens());
  }
  slot_.reset();
}

int Sequence::reusable_tokens(const Sequence& other) const {
  if (!uses_cache_ || !other.uses_cache_ || cache_scope_ != other.cache_scope_) return 0;
  const auto own = tokens().first(prompt_tokens_ - 1);  // The last token is always computed, for its logits.
  return static_cast<int>(std::ranges::mismatch(own, other.tokens().first(other.prompt_tokens_)).in1 - own.begin());
}

// A mask is expected soon if this is the first poll for it, and the mask before it cost at most one step.
bool Sequence::poll_mask(Clock::time_point deadline) {
  if (!filter_) return true;
  const bool comes_soon = steps_missed_ == 0 && last_steps_missed_ <= 1;
  const bool known = filter_->wait_until(comes_soon ? deadline : Clock::time_point{});
  if (!known) ++steps_missed_;
  return known;
}

void Sequence::set_drafts(std::span<const TokenId> drafts) {
  tokens_.resize(tokens().size());
  tokens_.insert(tokens_.end(), drafts.begin(), drafts.end());
  drafts_ = static_cast<int>(drafts.size());
}

// The device adjusts the logits of a single draw. With drafts, each row's adjustment would depend on the rows before
// it, so the host does that. A grammar may then begin to restrict at any row, and both the device's draw and the logits
// may be needed.
Chunk Sequence::chunk(KvStore& kv, int count, int vocabulary) {
  const int cached = kv.cached(slot_.value());
  Chunk chunk{.slot = *slot_,
              .first_position = cached,
              .tokens = std::span(tokens_).subspan(cached, count + drafts_),
              .drafts = drafts_,
              .text = tokens_,
              .blocks = kv.reserve(*slot_, count + drafts_),
              .wants_logits = samples_on_host() || (drafts_ > 0 && (filter_ || is_adjusted())),
              .wants_hidden = pooling_.has_value(),
              .wants_scores = scored_ < std::min(prompt_tokens_, cached + count + 1)};
  if (cached + count < std::ssize(tokens())) return chunk;
  const bool always_on_host = samples_on_host() || (drafts_ > 0 && sampler_.adjusts_logits());
  for (int row = 0; row <= drafts_; ++row) chunk.draws.push_back(always_on_host ? Draw{} : draw(row));
  const bool awaits_mask = !has_mask_by({});
  if (!chunk.wants_logits && (awaits_mask || is_adjusted())) {
    chunk.adjust = [this, vocabulary] { return await_adjustment(vocabulary); };
  }
  return chunk;
}

void Sequence::pool(const Chunk& chunk, std::span<const float> hidden) {
  const size_t width = hidden.size() / chunk.tokens.size();
  embedding_.resize(width);
  for (; pooled_ < chunk.first_position + std::ssize(chunk.tokens); ++pooled_) {
    const float share = pooling_ == Pooling::kMean
                            ? 1 / static_cast<float>(prompt_tokens_)
                            : static_cast<float>(pooled_ == (pooling_ == Pooling::kFirst ? 0 : prompt_tokens_ - 1));
    const auto row = hidden.subspan((pooled_ - chunk.first_position) * width, width);
    for (size_t i = 0; share > 0 && i < width; ++i) embedding_[i] += share * row[i];
  }
}

// The logits at one position score the token at the next. A sequence that was paged out computes some positions twice.
void Sequence::score(const Chunk& chunk, int first_row, StepRunner& runner) {
  const int end = std::min(prompt_tokens_, chunk.first_position + static_cast<int>(chunk.tokens.size()) + 1);
  const int skipped = scored_ - 1 - chunk.first_position;
  runner.each_row_of_logits(first_row + skipped, end - scored_, [&](std::span<const float> logits) {
    if (watch_logits_) watch_logits_(logits);
    const Logprobs logprobs(logits);
    sink_(
        {.token = logprobs.of(tokens_[scored_++]), .top = logprobs.top(top_logprobs_.value_or(0)), .of_prompt = true});
  });
}

bool Sequence::ends_reply(TokenId token) const {
  return (!ignore_eos_ && tokenizer_.is_end_of_text(token)) || std::ranges::count(stop_tokens_, token) > 0;
}

Sampler::Restrictions Sequence::restrictions() const {
  return {.allowed = is_filtered() ? filter_->allowed() : std::span<const uint64_t>{},
          .banned = must_go_on() ? ending_tokens_ : std::span<const TokenId>{}};
}

// A mask that holds its step up for long counts as late, and the next ones are awaited between steps.
Adjustment Sequence::await_adjustment(int vocabulary) {
  constexpr std::chrono::milliseconds kPatience{20};
  if (!has_mask_by(Clock::now() + kPatience)) ++steps_missed_;
  return sampler_.adjustment(vocabulary, tokens(), restrictions());
}

void Sequence::meter(RequestMeters& meters) const {
  meters.generated_tokens += static_cast<uint64_t>(max_tokens_ > 0);
  if (generated() > 0) return meters.between_tokens.add(seconds_since(last_token_));
  meters.queued.add(seconds_between(arrived_, started_.value()));
  meters.first_token.add(seconds_since(arrived_));
  meters.prompt_tokens += prompt_tokens_;
}

void Sequence::accept(const Output& output, int found_tokens) {
  MORAINE_CHECK(drafts_ == 0, "a token would follow {} drafts", drafts_);
  last_token_ = Clock::now();
  if (generated() == 0) {
    first_token_ = last_token_;
    cached_tokens_ = found_tokens;
  }
  if (max_tokens_ == 0) return finish({.embedding = std::move(embedding_)}, FinishReason::kLength, {});

  GenerationEvent event{.token = TokenLogprob{output.token}};
  if (top_logprobs_) {
    std::vector<float> adjusted(output.logits.begin(), output.logits.end());
    const Logprobs logprobs(output.logits);
    event.token = logprobs.of(sampler_.choose(adjusted, tokens_, restrictions()));
    event.top = logprobs.top(*top_logprobs_);
  } else if (!output.logits.empty() && (samples_on_host() || is_adjusted())) {
    event.token->id = sampler_.choose(output.logits, tokens_, restrictions());
  }
  const TokenId token = event.token->id;
  tokens_.push_back(token);
  if (ends_reply(token)) return finish(std::move(event), FinishReason::kEndOfText, {});

  event.text = text_.push(token);
  if (text_.stopped() || generated() == max_tokens_) return finish(std::move(event), FinishReason::kLength, {});
  if (filter_) filter_->accept(token);
  last_steps_missed_ = std::exchange(steps_missed_, 0);
  sink_(std::move(event));
}

void Sequence::finish(GenerationEvent event, FinishReason reason, std::string detail) {
  MORAINE_CHECK(!finished_, "a request ends twice");
  event.text += text_.finish();
  if (text_.stopped()) {
    reason = FinishReason::kStopString;
    detail = *text_.stopped();
  }
  const bool answered = first_token_ != Clock::time_point{};
  event.finish = {.reason = reason,
                  .detail = std::move(detail),
                  .prompt_tokens = prompt_tokens_,
                  .cached_tokens = cached_tokens_,
                  .generated_tokens = generated(),
                  .drafted_tokens = drafted_,
                  .accepted_tokens = accepted_,
                  .queued_ms = 1000 * seconds_between(arrived_, started_.value_or(Clock::now())),
                  .prompt_ms = answered ? 1000 * seconds_between(started_.value(), first_token_) : 0,
                  .generated_ms = 1000 * seconds_between(first_token_, last_token_)};
  finished_ = reason;
  sink_(std::move(event));
}

}  // namespace moraine
