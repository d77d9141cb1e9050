#include "engine/schedule/step_loop.h"

#include <future>
#include <numeric>

#include "core/clock.h"
#include "core/log.h"
#include "experts/routed_experts.h"

namespace moraine {
namespace {

// An error in a kernel is sticky: the driver fails every later call, and only a new process gets a working context.
// Any other failure is thrown once.
std::optional<std::string> sticky_error(Backend& device) {
  if (!first_failure({[&] { device.synchronize(); }})) return std::nullopt;
  try {
    device.synchronize();
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

StepLoop::StepLoop(StepRunner& runner, std::vector<Backend*> devices, KvStore& kv, Recorder& recorder,
                   Profiler& profiler, const ScheduleLimits& limits, int queue_limit)
    : runner_(runner),
      devices_(std::move(devices)),
      kv_(kv),
      recorder_(recorder),
      profiler_(profiler),
      limits_(limits),
      queue_limit_(queue_limit),
      free_slots_(limits.slots) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  thread_ = std::thread([this] { work(); });
}

StepLoop::~StepLoop() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void StepLoop::submit(std::unique_ptr<Sequence> sequence) {
  {
    const std::lock_guard lock(mutex_);
    if (counts_.running + counts_.queued >= limits_.slots + queue_limit_) throw QueueFull(queue_limit_);
    arrivals_.push_back(std::move(sequence));
    ++counts_.queued;
  }
  wake_.notify_one();
}

StepLoop::Counts StepLoop::counts() const {
  const std::lock_guard lock(mutex_);
  return counts_;
}

void StepLoop::on_device_lost(std::function<void()> listener) {
  const std::lock_guard lock(mutex_);
  lost_listener_ = std::move(listener);
}

void StepLoop::run_between_steps(const std::function<void()>& task) {
  const auto job = std::make_shared<std::packaged_task<void()>>(task);
  std::future<void> done = job->get_future();
  {
    const std::lock_guard lock(mutex_);
    tasks_.emplace_back([job] { (*job)(); });
  }
  wake_.notify_one();
  done.get();
}

void StepLoop::work() {
  for (bool open = true; open || kv_.busy();) {
    open = take_arrivals();
    for (const auto& sequence : sequences_) {
      if (!open || *sequence->cancel_flag()) sequence->finish(FinishReason::kCancelled);
    }
    if (lost_) fail_all();
    drop_finished();
    turn_ = {.serves = !sequences_.empty()};
    try {
      step();
    } catch (const std::exception& error) {
      recover(error);
    }
    recorder_.on_host(Activity::kDeliver, Span::kNoLayer, [&] {
      drop_finished();
      publish_counts();
    });
    for (const Tier tier : kTiers) turn_.blocks[tier] = kv_.used(tier);
    profiler_.end_turn(turn_);
  }
}

void StepLoop::recover(const std::exception& error) {
  if (lost_) return;  // Only the KV tiers still work, and they give up the blocks that were in VRAM.
  log::error("a step failed, and with it the requests that were running: {}", error.what());
  for (Backend* device : devices_) {
    if (!lost_) lost_ = sticky_error(*device);
  }
  if (lost_) return fail_all();
  try {
    runner_.probe();
  } catch (const std::exception& lasting) {
    const std::lock_guard lock(mutex_);
    counts_.fault = lasting.what();
  }
  for (const auto& sequence : sequences_) {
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
  for (const auto& sequence : sequences_) {
    if (!sequence->finished()) sequence->finish(FinishReason::kFailed, cause);
  }
  if (listener) listener();
}

// Returns false once the loop is closing.
bool StepLoop::take_arrivals() {
  std::unique_lock lock(mutex_);
  wake_.wait(lock,
             [&] { return closing_ || !sequences_.empty() || !arrivals_.empty() || !tasks_.empty() || kv_.busy(); });
  const bool rested = sequences_.empty() || !tasks_.empty();
  std::ranges::move(arrivals_, std::back_inserter(sequences_));
  arrivals_.clear();
  const auto tasks = std::exchange(tasks_, {});
  const bool open = !closing_;
  lock.unlock();
  for (const auto& task : tasks) task();
  if (rested) profiler_.skip();
  return open;
}

void StepLoop::step() {
  const std::vector<Sequence*> running = admit();
  kv_.pump(false);
  std::vector<int> wanted(running.size());
  int others = 0;
  for (size_t i = 1; i < running.size(); ++i) {
    others += ceil_div(static_cast<int>(running[i]->tokens().size()), limits_.block_tokens);
  }
  for (size_t i = 0; i < running.size(); ++i) {
    wanted[i] = kv_.prepare(running[i]->slot().value(), running[i]->tokens(), i == 0 ? others : 0);
  }
  std::vector<int> granted = share_step(wanted, limits_);
  turns_.choose(granted, !running.empty() && kv_.spills(running[0]->slot().value()));

  std::vector<Sequence*> stepping;
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < running.size(); ++i) {
    if (granted[i] == 0) continue;
    stepping.push_back(running[i]);
    chunks.push_back(running[i]->chunk(kv_, granted[i]));
  }
  publish_counts();
  if (chunks.empty()) kv_.pump(true);
  recorder_.add({Activity::kSchedule, false, Span::kNoLayer, profiler_.turn_begin(), host_time()});
  if (chunks.empty()) return;
  try {
    const auto start = Clock::now();
    run(stepping, chunks);
    turns_.charge(seconds_since(start));
  } catch (const BlockLost& lost) {
    log::warning("{}: recomputing it", lost.what());
    kv_.lose(chunks[0].slot, lost.index());
  } catch (const StepAbandoned& abandoned) {
    // Nothing was committed, and the store takes a recurrent state that the step has spoilt back to its last snapshot.
    log::warning("{}: running that step again", abandoned.what());
  }
}

// Gives a slot to each sequence that is to run, pages the others out, and returns those that run.
std::vector<Sequence*> StepLoop::admit() {
  std::vector<Demand> demands;
  demands.reserve(sequences_.size());
  for (const auto& sequence : sequences_) {
    demands.push_back({static_cast<int>(sequence->tokens().size()), sequence->slot().has_value()});
  }
  const std::vector<int> chosen = choose_running(demands, limits_);
  std::vector<Sequence*> running;
  for (int i = 0; i < std::ssize(sequences_); ++i) {
    if (std::ranges::binary_search(chosen, i)) {
      running.push_back(sequences_[i].get());
    } else {
      vacate(*sequences_[i]);
    }
  }
  for (Sequence* sequence : running) {
    if (sequence->slot()) continue;
    sequence->enter(kv_, free_slots_.back());
    free_slots_.pop_back();
  }
  return running;
}

void StepLoop::run(std::span<Sequence* const> stepping, std::span<const Chunk> chunks) {
  StepResult result;
  recorder_.on_host(Activity::kLaunch, Span::kNoLayer, [&] { result = runner_.run(chunks); });
  recorder_.on_host(Activity::kDeliver, Span::kNoLayer, [&] { deliver(stepping, chunks, result); });
}

void StepLoop::deliver(std::span<Sequence* const> stepping, std::span<const Chunk> chunks, const StepResult& result) {
  turn_.decodes = result.decoded;
  turn_.experts = result.experts;
  for (const Chunk& chunk : chunks) turn_.tokens += static_cast<int>(chunk.tokens.size());
  std::vector<int> found(chunks.size());
  {
    // Counted before any token is sent, so that a client never sees a status older than its answer.
    const std::lock_guard lock(mutex_);
    counts_.experts += result.experts;
    for (size_t i = 0; i < chunks.size(); ++i) {
      if (!chunks[i].wants_output) continue;
      stepping[i]->meter(counts_.requests);
      if (stepping[i]->generated() > 0) continue;
      const ByTier<int> hits = kv_.found(chunks[i].slot);
      for (const Tier tier : kTiers) counts_.hit_tokens[tier] += hits[tier];
      found[i] = std::reduce(hits.begin(), hits.end());
    }
  }
  auto output = result.outputs.begin();
  auto hidden = result.hidden.begin();
  for (size_t i = 0; i < chunks.size(); ++i) {
    kv_.commit(chunks[i].slot, stepping[i]->tokens(), static_cast<int>(chunks[i].tokens.size()));
    if (chunks[i].wants_hidden) stepping[i]->pool(chunks[i], *hidden++);
    if (chunks[i].wants_output) stepping[i]->accept(*output++, found[i]);
  }
}

void StepLoop::vacate(Sequence& sequence) {
  if (const auto slot = sequence.slot()) {
    sequence.leave(kv_);
    free_slots_.push_back(*slot);
  }
}

void StepLoop::drop_finished() {
  for (const auto& sequence : sequences_) {
    const std::optional<FinishReason> reason = sequence->finished();
    if (!reason) continue;
    vacate(*sequence);
    const std::lock_guard lock(mutex_);
    ++counts_.requests.finished[static_cast<size_t>(*reason)];
  }
  std::erase_if(sequences_, [](const auto& sequence) { return sequence->finished().has_value(); });
}

void StepLoop::publish_counts() {
  const std::lock_guard lock(mutex_);
  counts_.running = limits_.slots - static_cast<int>(free_slots_.size());
  counts_.queued = static_cast<int>(sequences_.size() + arrivals_.size()) - counts_.running;
  for (const Tier tier : kTiers) counts_.blocks[tier] = kv_.used(tier);
}

}  // namespace moraine
