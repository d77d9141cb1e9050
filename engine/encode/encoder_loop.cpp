#include "engine/encode/encoder_loop.h"

#include "core/log.h"

namespace moraine {

EncoderLoop::EncoderLoop(StepThread& thread, const EncoderModel& encoder, Backend& backend, const OpLimits& limits,
                         int batch_rows)
    : thread_(thread),
      backend_(backend),
      most_inputs_(limits.sequences),
      batch_rows_(batch_rows),
      runner_(encoder, backend, limits) {
  thread_.run_between_steps([this] { thread_.add(*this); });
}

EncoderLoop::~EncoderLoop() {
  thread_.run_between_steps([this] {
    thread_.remove(*this);
    for (; has_work(); take_batch()) {
      for (Item& item : std::exchange(batch_, {})) finish(item, FinishReason::kCancelled);
    }
  });
}

CancelFlag EncoderLoop::submit(GenerationRequest request, GenerationSink sink) {
  Item item{std::move(request.prompt), request.second_text, std::move(sink)};
  CancelFlag cancel = item.cancel;
  {
    const std::lock_guard lock(mutex_);
    if (status_.queued >= kQueueLimit) throw QueueFull(kQueueLimit);
    auto client = std::ranges::find(clients_, request.client, &Client::number);
    if (client == clients_.end()) client = clients_.insert(clients_.begin(), {request.client});
    client->items.push_back(std::move(item));
    ++status_.queued;
  }
  thread_.wake();
  return cancel;
}

EngineStatus EncoderLoop::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

void EncoderLoop::forget_counts() {
  const std::lock_guard lock(mutex_);
  status_.requests = {};
}

void EncoderLoop::on_device_lost(std::function<void()> listener) {
  const std::lock_guard lock(mutex_);
  lost_listener_ = std::move(listener);
}

bool EncoderLoop::has_work() {
  const std::lock_guard lock(mutex_);
  return !batch_.empty() || !clients_.empty();
}

// An input that is longer than a batch goes alone.
void EncoderLoop::take_batch() {
  const std::lock_guard lock(mutex_);
  for (int rows = 0; !clients_.empty() && std::ssize(batch_) < most_inputs_;) {
    std::deque<Item>& items = clients_.front().items;
    rows += *items.front().cancel ? 0 : static_cast<int>(items.front().tokens.size());
    if (rows > batch_rows_ && !batch_.empty()) break;
    batch_.push_back(std::move(items.front()));
    items.pop_front();
    items.empty() ? clients_.pop_front() : clients_.splice(clients_.end(), clients_, clients_.begin());
    --status_.queued;
    ++status_.running;
  }
  started_ = Clock::now();
}

void EncoderLoop::take_turn(bool /*was_away*/) {
  try {
    advance();
  } catch (const std::exception& error) {
    fail_batch(error);
  }
}

void EncoderLoop::advance() {
  if (batch_.empty()) {
    take_batch();
    std::vector<EncoderRunner::Input> inputs;
    for (Item& item : std::exchange(batch_, {})) {
      if (*item.cancel) {
        finish(item, FinishReason::kCancelled);
      } else {
        inputs.push_back({batch_.emplace_back(std::move(item)).tokens, batch_.back().second_text});
      }
    }
    if (inputs.empty()) return;
    runner_.begin(inputs);
  }
  do {
    runner_.run_layer();
  } while (!runner_.is_done() && !thread_.is_wanted(*this));
  if (!runner_.is_done()) return backend_.synchronize();

  std::vector<std::vector<float>> results = runner_.finish();
  for (size_t i = 0; Item & item : std::exchange(batch_, {}))
    finish(item, FinishReason::kLength, {}, std::move(results[i++]));
}

void EncoderLoop::fail_batch(const std::exception& error) {
  log::error("a step failed: {}", error.what());
  std::function<void()> listener;
  if (const std::optional<std::string> lost = sticky_error(backend_)) {
    const std::lock_guard lock(mutex_);
    status_.fault = fmt::format("the GPU has failed: {}", *lost);
    status_.device_lost = true;
    listener = std::exchange(lost_listener_, nullptr);
  }
  for (Item& item : std::exchange(batch_, {})) finish(item, FinishReason::kFailed, error.what());
  if (listener) listener();
}

void EncoderLoop::finish(Item& item, FinishReason reason, std::string detail, std::vector<float> result) {
  const double queued = seconds_between(item.arrived, started_);
  {
    const std::lock_guard lock(mutex_);
    --status_.running;
    ++status_.requests.finished[static_cast<size_t>(reason)];
    status_.requests.queued.add(queued);
    if (!result.empty()) status_.requests.prompt_tokens += item.tokens.size();
  }
  item.sink({.embedding = std::move(result),
             .finish = Finish{.reason = reason,
                              .detail = std::move(detail),
                              .prompt_tokens = static_cast<int>(item.tokens.size()),
                              .queued_ms = 1000 * queued,
                              .prompt_ms = 1000 * seconds_since(started_)}});
}

}  // namespace moraine
