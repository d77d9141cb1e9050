#include "cpu/threads/mailbox_server.h"

#include "core/carver.h"
#include "core/check.h"
#include "core/clock.h"
#include "cpu/threads/poller.h"

namespace moraine {
namespace {

// How long a GPU waits for answers in one step, without and with a watchdog. The shortest watchdog, that of WSL2,
// strikes after two seconds.
constexpr uint32_t kPatienceMs = 60'000, kWatchedPatienceMs = 500;

// A decode step whose answers take the share kSlowStep of the device's patience (see Mailbox) gains nothing from being
// a CUDA graph, and the next might time out. The next kEagerAfterSlowStep are then run eagerly. Under a watchdog the
// first kEagerAtFirst are too, until their time is known.
constexpr double kSlowStep = 0.25;
constexpr int kEagerAfterSlowStep = 32, kEagerAtFirst = 4;

Mailbox lay_out(Carver& carver, const MailboxServer::Sizes& sizes, int layers) {
  const auto rows = static_cast<size_t>(sizes.rows);
  return {.slots = carver.take<Mailbox::Slot>(layers),
          .control = carver.take<Mailbox::Control>(1),
          .input = carver.take<float>(rows * sizes.width),
          .experts = carver.take<int32_t>(rows * sizes.routes_per_row),
          .weights = carver.take<float>(rows * sizes.routes_per_row),
          .reply = carver.take<float>(rows * sizes.width)};
}

}  // namespace

size_t MailboxServer::host_bytes(const Sizes& sizes, int layers) {
  Carver carver;
  lay_out(carver, sizes, layers);
  return carver.used();
}

MailboxServer::MailboxServer(Backend& backend, cpu::Team& team, const Sizes& sizes, std::vector<int> layers,
                             Answer answer)
    : backend_(backend),
      team_(team),
      poller_(team.poller()),
      layers_(std::move(layers)),
      answer_(std::move(answer)),
      sizes_(sizes),
      memory_(backend.allocate_mapped(host_bytes(sizes, layers_.back() + 1))),
      eager_steps_(backend.info().has_watchdog ? kEagerAtFirst : 0) {
  Carver carver(memory_.get());
  mailbox_ = lay_out(carver, sizes, layers_.back() + 1);
  mailbox_.patience_ms = backend.info().has_watchdog ? kWatchedPatienceMs : kPatienceMs;
}

// Between its own steps, the poller may be serving another model's.
MailboxServer::~MailboxServer() {
  if (is_in_step_) poller_.stop();
}

void MailboxServer::begin(uint32_t step, int first_layer) {
  MORAINE_CHECK(step != 0 && step != step_, "step {} could take an old post for its own", step);
  step_ = step;
  is_in_step_ = true;
  first_layer_ = first_layer;
  host_waited_ = false;
  unserved_ = {std::ranges::lower_bound(layers_, first_layer), layers_.end()};
  served_ = -1;
  busy_seconds_ = 0;
  failure_ = nullptr;
  if (!unserved_.empty()) poller_.watch([this] { return serve(); });
}

bool MailboxServer::is_posted(int layer) const {
  return std::atomic_ref(mailbox_.slots[layer].posted).load(std::memory_order_acquire) == step_;
}

void MailboxServer::await(int layer) {
  constexpr std::chrono::milliseconds kBetweenLooks{20};
  host_waited_ = true;
  while (true) {
    // A device that has failed never posts. Calling idle() also makes a driver that batches launches, as WSL's does,
    // send them.
    if (backend_.idle() && !is_posted(layer)) {
      backend_.synchronize();
      fail(Fault::kInternal, "the device ended its work without posting for layer {}", layer);
    }
    std::unique_lock lock(mutex_);
    if (progressed_.wait_for(lock, kBetweenLooks, [&] { return served_ >= layer; })) return;
  }
}

void MailboxServer::await_if_eager(int layer, Recorder& recorder, int model_layer) {
  if (!backend_.recording()) recorder.on_device(Activity::kAwaitHost, model_layer, [&] { await(layer); });
}

// The device has drained, so it waits for no mailbox.
void MailboxServer::end() {
  poller_.stop();
  is_in_step_ = false;
  abandoned_ = std::atomic_ref(mailbox_.control->abandoned).exchange(0) != 0;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void MailboxServer::require_answers(bool decoded, bool succeeded) {
  if (decoded) {
    const bool slow = abandoned_ || 1000 * busy_seconds_ > kSlowStep * mailbox_.patience_ms;
    eager_steps_ = slow ? kEagerAfterSlowStep : std::max(eager_steps_ - 1, 0);
  }
  if (!abandoned_ || !succeeded) return;
  if (host_waited_) fail(Fault::kInternal, "the device did not see an answer that the CPU had already given");
  throw StepAbandoned(fmt::format("the GPU stopped waiting for the CPU after {} ms", mailbox_.patience_ms));
}

const Mailbox::Slot* MailboxServer::awaited(int layer) const {
  if (layer > layers_.back()) return nullptr;
  const Mailbox::Slot& slot = mailbox_.slots[layer];
  return slot.posted == step_ && slot.misses > 0 ? &slot : nullptr;
}

// Writes the reply to a post. Without `computes` it is zeros, which keeps the rest of a failed step finite.
void MailboxServer::answer(int layer, bool computes) {
  const Mailbox::Slot& slot = mailbox_.slots[layer];
  MORAINE_CHECK(slot.tokens > 0 && slot.tokens <= sizes_.rows && slot.misses <= slot.tokens * sizes_.routes_per_row,
                "the device posted {} misses of {} tokens in layer {}", slot.misses, slot.tokens, layer);
  const Rows reply{mailbox_.reply, slot.tokens, sizes_.width};
  team_.for_rows(reply.count, [&](int row) { std::fill_n(reply.row(row), sizes_.width, 0.0F); });
  if (computes)
    answer_(layer, reply, {mailbox_.input, slot.tokens, sizes_.width},
            {mailbox_.experts, mailbox_.weights, sizes_.routes_per_row});
}

// Answers the next layer's post, if that has come. Returns whether the step has more.
bool MailboxServer::serve() {
  const int layer = unserved_.front();
  if (!is_posted(layer)) return true;
  if (Mailbox::Slot& slot = mailbox_.slots[layer]; slot.misses > 0) {
    const auto start = Clock::now();
    try {
      answer(layer, /*computes=*/!failure_);
    } catch (...) {
      failure_ = std::current_exception();  // A failed job still answers, or the device would wait in vain.
    }
    std::atomic_ref(slot.answered).store(step_, std::memory_order_release);
    busy_seconds_ += seconds_since(start);
  }
  unserved_ = unserved_.subspan(1);
  const std::lock_guard lock(mutex_);
  served_ = layer;
  progressed_.notify_one();
  return !unserved_.empty();
}

void MailboxServer::check_invariants() const {
  MORAINE_CHECK(poller_.idle(), "the mailbox is still being served after step {}", step_);
  bool earlier_posted = true;
  for (const int layer : layers_) {
    if (layer < first_layer_) continue;
    const bool posted = is_posted(layer);
    MORAINE_CHECK(earlier_posted || !posted, "layer {} was posted before an earlier one", layer);
    earlier_posted = posted;
    if (layer > served_ || awaited(layer) == nullptr) continue;
    MORAINE_CHECK(mailbox_.slots[layer].answered == step_, "layer {} was served, and has no answer", layer);
  }
}

}  // namespace moraine
