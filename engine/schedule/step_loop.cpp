#include "engine/schedule/step_loop.h"

#include <numeric>

#include "core/check.h"
#include "core/clock.h"
#include "core/log.h"
#include "cpu/threads/mailbox_server.h"

namespace moraine {

StepLoop::StepLoop(StepThread& thread, StepRunner& runner, std::vector<Backend*> devices, KvStore& kv,
                   Speculator* speculator, Recorder& recorder, Profiler& profiler, const ScheduleLimits& limits,
                   int queue_limit, PromptCost prompt_cost)
    : thread_(thread),
      runner_(runner),
      devices_(std::move(devices)),
      kv_(kv),
      speculator_(speculator),
      recorder_(recorder),
      profiler_(profiler),
      limits_(limits),
      queue_limit_(queue_limit),
      meter_(prompt_cost, [start = Clock::now()] { return seconds_since(start); }),
      roster_(kv, limits, [speculator](int slot) {
        if (speculator != nullptr) speculator->forget(slot);
      }) {
  thread_.run_between_steps([this] { thread_.add(*this); });
}

StepLoop::~StepLoop() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  thread_.run_between_steps([this] {
    thread_.remove(*this);
    while (has_work()) take_turn(/*was_away=*/true);
  });
}

void StepLoop::submit(std::unique_ptr<Sequence> sequence) {
  {
    const std::lock_guard lock(mutex_);
    if (counts_.running + counts_.queued >= limits_.slots + queue_limit_) throw QueueFull(queue_limit_);
    arrivals_.push_back(std::move(sequence));
    ++counts_.queued;
  }
  thread_.wake();
}

StepLoop::Counts StepLoop::counts() const {
  const std::lock_guard lock(mutex_);
  return counts_;
}

void StepLoop::on_device_lost(std::function<void()> listener) {
  const std::lock_guard lock(mutex_);
  lost_listener_ = std::move(listener);
}

void StepLoop::after_each_turn(std::function<void()> hook) {
  run_between_steps([&] { after_turn_ = std::move(hook); });
}

void StepLoop::check_invariants() const {
  roster_.check_invariants();
  kv_.check_invariants();
  const std::lock_guard lock(mutex_);
  const auto known = static_cast<int>(roster_.sequences().size() + arrivals_.size());
  MORAINE_CHECK(counts_.running == roster_.running() && counts_.running + counts_.queued == known,
                "{} requests are said to run and {} to wait, of {}", counts_.running, counts_.queued, known);
  MORAINE_CHECK(known <= limits_.slots + queue_limit_, "{} requests were let in", known);
}

bool StepLoop::has_work() {
  if (!roster_.sequences().empty() || kv_.busy()) return true;
  const std::lock_guard lock(mutex_);
  return !arrivals_.empty();
}

void StepLoop::take_turn(bool was_away) {
  if (was_away || roster_.sequences().empty()) profiler_.skip();
  const bool open = take_arrivals();
  for (const auto& sequence : roster_.sequences()) {
    if (!open || *sequence->cancel_flag()) sequence->finish(FinishReason::kCancelled);
  }
  if (lost_) fail_all();
  drop_finished();
  turn_ = {.serves = !roster_.sequences().empty()};
  try {
    step();
  } catch (const std::exception& error) {
    recover(error);
  }
  end_round();
  recorder_.on_host(Activity::kDeliver, Span::kNoLayer, [&] {
    drop_finished();
    publish_counts();
  });
  for (const Tier tier : kTiers) turn_.blocks[tier] = kv_.used(tier);
  profiler_.end_turn(turn_);
  if (after_turn_) after_turn_();
}

// Checks the devices after a failure. If one is lost, this fails every request and returns false.
bool StepLoop::survives(const std::exception& error) {
  if (lost_) return false;  // Only the KV tiers still work, and they give up the blocks that were in VRAM.
  log::error("a step failed: {}", error.what());
  for (Backend* device : devices_) {
    if (!lost_) lost_ = sticky_error(*device);
  }
  if (lost_) fail_all();
  return !lost_;
}

// Does work that is one sequence's own, and returns whether it succeeded. If not, that sequence has failed.
bool StepLoop::attempt(Sequence& sequence, const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const std::exception& error) {
    if (survives(error) && !sequence.finished()) sequence.finish(FinishReason::kFailed, error.what());
    return false;
  }
}

// For a failure that belongs to no one sequence: every running sequence fails, and the queued ones stay.
void StepLoop::recover(const std::exception& error) {
  if (!survives(error)) return;
  for (const auto& sequence : roster_.sequences()) {
    if (sequence->slot() && !sequence->finished()) sequence->finish(FinishReason::kFailed, error.what());
  }
}

// Once a device is lost, queued requests fail too, and so does each that arrives.
void StepLoop::fail_all() {
  const std::string cause = fmt::format("the GPU has failed: {}", lost_.value());
  std::unique_lock lock(mutex_);
  counts_.fault = cause;
  counts_.device_lost = true;
  const std::function<void()> listener = std::exchange(lost_listener_, nullptr);
  lock.unlock();
  for (const auto& sequence : roster_.sequences()) {
    if (!sequence->finished()) sequence->finish(FinishReason::kFailed, cause);
  }
  if (listener) listener();
}

// Returns false once the loop is closing.
bool StepLoop::take_arrivals() {
  const std::lock_guard lock(mutex_);
  for (std::unique_ptr<Sequence>& arrival : arrivals_) roster_.add(std::move(arrival));
  arrivals_.clear();
  return !closing_;
}

void StepLoop::step() {
  const Roster::Running running = roster_.admit();
  pass_.close_if_broken();
  kv_.pump(false);
  std::optional<std::vector<int>> wanted = prepare(running);
  if (!wanted) return;

  Sequence* unmasked = hold_back_unmasked(running.sequences, *wanted);
  pass_.gather(running.sequences, *wanted, !wanted->empty() && kv_.spills(running.sequences[0]->slot().value()));
  const bool others_are_ready = std::ranges::any_of(*wanted, [](int tokens) { return tokens > 0; });

  std::optional<SliceRequest> slice;
  std::vector<int> granted;
  if (pass_.has_turn(others_are_ready)) {
    slice = next_slice(running.sequences, others_are_ready);
    for (const Sequence* sequence : running.sequences) granted.push_back(pass_.tokens_of(*sequence));
  } else {
    granted = grant(running.sequences, std::move(*wanted));
    draft(running.sequences, granted);
  }

  std::vector<Sequence*> stepping;
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < granted.size(); ++i) {
    Sequence& sequence = *running.sequences[i];
    if (granted[i] == 0) continue;
    attempt(sequence, [&] {
      try {
        chunks.push_back(sequence.chunk(kv_, granted[i], runner_.vocabulary()));
        if (speculator_ != nullptr) speculator_->prepare(sequence, chunks.back());
        stepping.push_back(&sequence);
      } catch (const BlockLost& lost) {  // Another sequence found it damaged. This one recomputes it at a later step.
        kv_.lose(sequence.slot().value(), lost.index());
      }
    });
    if (lost_) return;
    if (slice && (stepping.empty() || stepping.back() != &sequence)) return pass_.close();
  }
  publish_counts();
  // With nothing to run, the loop waits for a mask or a copy, and then looks for arrivals.
  if (chunks.empty() && unmasked != nullptr) unmasked->wait_for_mask(Clock::now() + std::chrono::milliseconds(1));
  if (chunks.empty() && unmasked == nullptr) kv_.pump(!thread_.has_other_work(*this));
  recorder_.add({Activity::kSchedule, false, Span::kNoLayer, profiler_.turn_begin(), host_time()});
  if (!chunks.empty()) run(stepping, chunks, slice);
}

// While another sequence runs, a slice is one part, which is as long as that has to wait for a token. Otherwise it is
// all the rest of the pass, so that experts can be streamed ahead from layer to layer, until the loop is needed.
SliceRequest StepLoop::next_slice(std::span<Sequence* const> running, bool others_are_ready) {
  const auto will_be_ready = [&](const Sequence* sequence) {
    const auto left = std::ssize(sequence->tokens()) - kv_.cached(sequence->slot().value());
    return pass_.tokens_of(*sequence) == 0 && left <= limits_.busy_rows;
  };
  const bool is_shared = others_are_ready || std::ranges::any_of(running, will_be_ready);
  return {pass_.next_part(), is_shared ? 1 : SIZE_MAX, [this] { return is_needed(); },
          [this](double done) { meter_.advance(done); }};
}

bool StepLoop::is_needed() {
  const auto is_cancelled = [](const auto& sequence) { return sequence->cancel_flag()->load(); };
  if (std::ranges::any_of(roster_.sequences(), is_cancelled) || thread_.is_wanted(*this)) return true;
  const std::lock_guard lock(mutex_);
  return closing_ || !arrivals_.empty();
}

// A sequence whose grammar mask is still being computed sits this step out, unless the mask comes within a quarter of a
// step's time. Returns one such sequence, if there is any. A lone sequence holds nobody up, so beside a GPU its step
// starts at once.
Sequence* StepLoop::hold_back_unmasked(std::span<Sequence* const> running, std::span<int> wanted) {
  if (limits_.overlaps_masks && running.size() == 1 && running[0]->has_quick_masks()) return nullptr;
  Sequence* unmasked = nullptr;
  const Clock::time_point patience = Clock::now() + last_step_ / 4;
  for (size_t i = 0; i < running.size(); ++i) {
    if (running[i]->poll_mask(patience)) continue;
    wanted[i] = 0;
    unmasked = running[i];
  }
  return unmasked;
}

// How many tokens the store has ready for each sequence. None if who runs must be chosen again.
//
// The oldest sequence cannot make room for others while it is in a pass. Those for which there is none wait until then.
std::optional<std::vector<int>> StepLoop::prepare(const Roster::Running& running) {
  std::vector<int> wanted;
  bool room_is_short = false;
  for (Sequence* sequence : running.sequences) {
    const int slot = sequence->slot().value();
    const bool is_in_pass = pass_.tokens_of(*sequence) > 0;
    if (is_in_pass && wanted.empty()) room_is_short = !kv_.leaves_room(slot, sequence->tokens(), running.others);
    if (is_in_pass || (room_is_short && !kv_.has_room(slot, sequence->tokens()))) {
      wanted.push_back(0);
      continue;
    }
    const int others = wanted.empty() ? running.others : 0;
    const bool prepared = attempt(*sequence, [&] {
      try {
        wanted.push_back(kv_.prepare(slot, sequence->tokens(), others));
      } catch (const std::exception& error) {
        if (others == 0 || !sequence->may_yield()) throw;
        // It may have spilled only for the others' sake, and they can wait.
        log::warning("a sequence could not make room for later ones, which now wait for it: {}", error.what());
        sequence->stop_yielding();
        wanted.clear();
      }
    });
    if (!prepared || wanted.empty()) return std::nullopt;
  }
  if (!roster_.still_fit(running)) return std::nullopt;
  return wanted;
}

// How many of the tokens that each sequence has ready the next step takes. While another model waits, that is few.
// The first rule that applies decides:
//
//   1. A suspect steps alone, so that a second failure is known to be its own.
//   2. A sequence that spills steps alone, when Turns says that its turn has come.
//   3. If Pacer calls for a light step, the light sequences share the rows.
//   4. All the remaining sequences share the rows.
std::vector<int> StepLoop::grant(std::span<Sequence* const> running, std::vector<int> wanted) {
  if (thread_.has_other_work(*this)) {
    for (int& tokens : wanted) tokens = std::min(tokens, limits_.busy_rows);
  }
  for (size_t i = 0; i < running.size(); ++i) {
    if (!running[i]->is_suspect() || wanted[i] == 0) continue;
    std::vector<int> alone(running.size());
    alone[i] = std::min(wanted[i], limits_.busy_rows);
    return share_step(alone, limits_);
  }

  std::vector<int> granted = share_step(wanted, limits_);
  if (!running.empty() && kv_.spills(running[0]->slot().value())) {
    turns_.choose(granted, true);
    if (granted[0] > 0) return granted;
    wanted[0] = 0;
  } else {
    turns_.choose(granted, false);
  }

  std::vector<Load> loads;
  loads.reserve(running.size());
  for (size_t i = 0; i < running.size(); ++i) {
    loads.push_back({.client = running[i]->client(),
                     .wanted = wanted[i],
                     .length = static_cast<int>(running[i]->tokens().size()),
                     .samples_on_host = wanted[i] > 0 && running[i]->samples_on_host()});
  }
  return pacer_.choose(wanted, find_heavy(loads, limits_.busy_rows)) ? share_step(wanted, limits_) : granted;
}

// Drafts may reach into one more KV block only if the primary tier has that to spare for every running sequence, since
// the scheduler has not counted on it.
void StepLoop::draft(std::span<Sequence* const> running, std::span<const int> granted) {
  if (speculator_ == nullptr) return;
  int blocks = 0;
  for (const Sequence* sequence : running) {
    blocks += ceil_div(static_cast<int>(sequence->tokens().size()) + kMostDrafts, limits_.block_tokens);
  }
  std::vector<Sequence*> stepping;
  std::vector<int> rooms;
  for (size_t i = 0; i < running.size(); ++i) {
    if (granted[i] == 0) continue;
    Sequence& sequence = *running[i];
    const int slot = sequence.slot().value();
    if (sequence.generated() == 0 || kv_.cached(slot) + 1 < std::ssize(sequence.tokens())) return;  // It is in prefill.
    stepping.push_back(&sequence);
    rooms.push_back(std::min(sequence.room_for_drafts(), kv_.most_rows(slot, blocks <= limits_.blocks) - 1));
  }
  if (!stepping.empty()) speculator_->draft(stepping, rooms);
}

// However the turn went, no draft outlives it, and nor does a block that was taken for one.
void StepLoop::end_round() {
  if (speculator_ == nullptr || !speculator_->end_round()) return;
  for (const auto& sequence : roster_.sequences()) {
    sequence->drop_drafts();
    if (sequence->slot() && pass_.tokens_of(*sequence) == 0) attempt(*sequence, [&] { kv_.trim(*sequence->slot()); });
  }
}

void StepLoop::run(std::span<Sequence* const> stepping, std::span<const Chunk> chunks,
                   const std::optional<SliceRequest>& slice) {
  const Clock::time_point start = Clock::now();
  MORAINE_CHECK(chunks.size() == 1 || !kv_.spills(chunks[0].slot), "a sequence that spills shares its step");
  meter_prompts(stepping, chunks);
  StepResult result;
  try {
    recorder_.on_host(Activity::kLaunch, Span::kNoLayer,
                      [&] { result = slice ? runner_.run_slice(chunks, *slice) : runner_.run(chunks); });
  } catch (const BlockLost& lost) {
    if (slice) pass_.close();
    log::warning("{}: recomputing it", lost.what());
    attempt(*stepping[0], [&] { kv_.lose(chunks[0].slot, lost.index()); });
    return;
  } catch (const StepAbandoned& abandoned) {
    // Nothing was committed, and the store takes a recurrent state that the step has spoilt back to its last snapshot.
    return log::warning("{}: running that step again", abandoned.what());
  } catch (const std::exception& error) {
    if (slice) pass_.close();
    return blame(stepping, error);
  }

  meter_.advance(result.done);  // Before any token is sent, so that its bar has gone by then.
  turn_.experts = result.experts;
  {
    const std::lock_guard lock(mutex_);
    counts_.experts += result.experts;
  }
  if (slice) result.is_complete ? pass_.close() : pass_.advance(result.parts);
  recorder_.on_host(Activity::kDeliver, Span::kNoLayer, [&] {
    if (!result.is_complete) return;
    const std::vector<int> kept = deliver(stepping, chunks, result);
    if (speculator_ == nullptr || lost_) return;
    turn_.speculation = speculator_->conclude(stepping, chunks, result, kept, seconds_since(start));
  });
  pass_.charge(seconds_since(start));
  if (slice) return;
  if (result.decoded && !lost_) kv_.repay();
  last_step_ = Clock::now() - start;
  turns_.charge(seconds_since(start));
  pacer_.charge(seconds_since(start));
}

void StepLoop::meter_prompts(std::span<Sequence* const> stepping, std::span<const Chunk> chunks) {
  std::vector<PrefillMeter::Chunk> prompts;
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (chunks[i].drafts > 0) continue;
    prompts.push_back({stepping[i], chunks[i].first_position, static_cast<int>(chunks[i].tokens.size()),
                       static_cast<int>(stepping[i]->tokens().size()), stepping[i]->client()});
  }
  meter_.begin_step(prompts);
}

// Handles a step that failed, of which nothing was committed. An empty step shows whether any step can still succeed. A
// lone sequence then fails, and several become suspects.
void StepLoop::blame(std::span<Sequence* const> stepping, const std::exception& error) {
  if (!survives(error)) return;
  try {
    runner_.probe();
  } catch (const std::exception& lasting) {
    const std::lock_guard lock(mutex_);
    counts_.fault = lasting.what();
  }
  if (stepping.size() == 1) return stepping[0]->finish(FinishReason::kFailed, error.what());
  for (Sequence* sequence : stepping) sequence->set_suspect(true);
}

// Returns how many rows of each chunk stand. Only those reach the recurrent state and the KV store.
std::vector<int> StepLoop::deliver(std::span<Sequence* const> stepping, std::span<const Chunk> chunks,
                                   const StepResult& result) {
  std::vector<int> kept;
  std::span<const Output> outputs = result.outputs;
  auto next_hidden = result.hidden.begin();
  for (size_t i = 0; i < chunks.size() && !lost_; ++i) {
    const Chunk& chunk = chunks[i];
    Sequence& sequence = *stepping[i];
    const std::vector<float>* hidden = chunk.wants_hidden ? &*next_hidden++ : nullptr;
    kept.push_back(static_cast<int>(chunk.tokens.size()) - chunk.drafts);
    sequence.set_suspect(false);
    attempt(sequence, [&] {
      if (chunk.wants_scores) sequence.score(chunk, result.first_rows[i], runner_);
      if (hidden != nullptr) sequence.pool(chunk, *hidden);
      if (chunk.wants_output()) take_outputs(sequence, chunk, outputs.first(chunk.draws.size()), kept.back());
    });
    outputs = outputs.subspan(chunk.draws.size());
  }
  if (lost_) return kept;

  runner_.settle(chunks, kept);
  turn_.decodes = result.decoded;
  for (size_t i = 0; i < chunks.size() && !lost_; ++i) {
    turn_.tokens += kept[i];
    for (int row = 0; result.decoded && row < kept[i]; ++row) turn_.decoded_rows.push_back(result.first_rows[i] + row);
    attempt(*stepping[i], [&] { kv_.commit(chunks[i].slot, stepping[i]->tokens(), kept[i]); });
  }
  return kept;
}

// Takes one output after another for as long as each is the draft that the next row was given, and adds those drafts to
// `kept`. A grammar's mask that is slow to come ends the round early, so that the other sequences do not wait for it.
void StepLoop::take_outputs(Sequence& sequence, const Chunk& chunk, std::span<const Output> outputs, int& kept) {
  std::array<TokenId, kMostDrafts> drafts{};
  std::ranges::copy(chunk.tokens.last(chunk.drafts), drafts.begin());
  sequence.drop_drafts();
  sequence.count_drafts(chunk.drafts);
  take_output(sequence, outputs[0]);
  const Clock::time_point patience = Clock::now() + last_step_ / 4;
  for (int i = 0; i < chunk.drafts; ++i) {
    if (sequence.finished() || sequence.tokens().back() != drafts[i] || !sequence.has_mask_by(patience)) return;
    ++kept;
    sequence.count_accepted();
    take_output(sequence, outputs[i + 1]);
  }
}

// The counts are updated before the token is sent, so that a client never sees a status older than its answer.
void StepLoop::take_output(Sequence& sequence, const Output& output) {
  const ByTier<int> hits = sequence.generated() == 0 ? kv_.found(sequence.slot().value()) : ByTier<int>{};
  {
    const std::lock_guard lock(mutex_);
    sequence.meter(counts_.requests);
    for (const Tier tier : kTiers) counts_.hit_tokens[tier] += hits[tier];
  }
  sequence.accept(output, std::reduce(hits.begin(), hits.end()));
}

void StepLoop::drop_finished() {
  for (const auto& sequence : roster_.sequences()) {
    if (sequence->finished()) meter_.forget(sequence.get());
  }
  pass_.close_if_broken();
  const std::vector<FinishReason> reasons = roster_.drop_finished();
  const std::lock_guard lock(mutex_);
  for (const FinishReason reason : reasons) ++counts_.requests.finished[static_cast<size_t>(reason)];
}

void StepLoop::publish_counts() {
  const std::lock_guard lock(mutex_);
  counts_.running = roster_.running();
  counts_.queued = static_cast<int>(roster_.sequences().size() + arrivals_.size()) - counts_.running;
  for (const Tier tier : kTiers) counts_.blocks[tier] = kv_.used(tier);
  counts_.borrowed_blocks = kv_.borrowed();
}

}  // namespace moraine
