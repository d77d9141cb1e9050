// The check of the mailbox, and of the order in which kernels run.
#include <algorithm>
#include <atomic>
#include <thread>

#include "engine/self_test/checks.h"

namespace moraine::self_test {
namespace {

constexpr int kLayers = 2, kHandoffWidth = Bench::kLimits.width;
constexpr uint32_t kPatienceMs = 1000;  // within any watchdog

// Answers with the request's rows, reversed and weighted. It is late on purpose, so that a kernel which did not wait
// for the one before would run without the answer.
void answer(const std::stop_token& stop, const Mailbox& mailbox) {
  constexpr std::chrono::microseconds kDelay{200};
  for (Mailbox::Slot& slot : std::span(mailbox.slots, kLayers)) {
    uint32_t step = 0;
    while ((step = std::atomic_ref(slot.posted).load(std::memory_order_acquire)) == 0) {
      if (stop.stop_requested()) return;
      std::this_thread::sleep_for(kDelay);
    }
    std::this_thread::sleep_for(kDelay);
    for (int i = 0; i < std::clamp(slot.tokens, 0, Bench::kLimits.rows) * kHandoffWidth; ++i) {
      const int row = i / kHandoffWidth;
      mailbox.reply[i] = mailbox.weights[row] * mailbox.input[(row + 1) * kHandoffWidth - 1 - i % kHandoffWidth];
    }
    std::atomic_ref(slot.answered).store(step, std::memory_order_release);
  }
}

}  // namespace

Mailbox answered_mailbox(Trial& trial, size_t floats) {
  const Mailbox mailbox{trial.take_mapped<Mailbox::Slot>(1),
                        trial.take_mapped<Mailbox::Control>(1),
                        trial.take_mapped<float>(floats),
                        trial.take_mapped<int32_t>(floats),
                        trial.take_mapped<float>(floats),
                        trial.take_mapped<float>(floats),
                        kPatienceMs};
  std::ranges::copy(trial.floats(floats), mailbox.reply);
  mailbox.slots->answered = 1;
  return mailbox;
}

void check_handoff(Trial& trial, const Batch& batch) {
  constexpr double kHandoffTolerance = 1e-3;
  const auto rows = static_cast<size_t>(batch.rows);
  const Mailbox mailbox{trial.take_mapped<Mailbox::Slot>(kLayers),
                        trial.take_mapped<Mailbox::Control>(1),
                        trial.take_mapped<float>(Bench::kLimits.rows * size_t{kHandoffWidth}),
                        trial.take_mapped<int32_t>(Bench::kLimits.rows),
                        trial.take_mapped<float>(Bench::kLimits.rows),
                        trial.take_mapped<float>(Bench::kLimits.rows * size_t{kHandoffWidth}),
                        kPatienceMs};
  const Routes routes{trial.take<int32_t>(rows), trial.put(std::vector(rows, 1.5F)), 1};
  const ExpertTable none{.addresses = trial.take<ExpertAddress>(1), .count = 1, .width = kHandoffWidth};
  const Rows residual = trial.compare(trial.rows(batch.rows, kHandoffWidth), kHandoffTolerance);
  const Rows normed = trial.compare(trial.rows(batch.rows, kHandoffWidth), kHandoffTolerance);
  const float* weight = trial.rows(1, kHandoffWidth).data;
  auto* time = trial.take_mapped<int64_t>(1);
  auto* first_row = trial.take_mapped<float>(kHandoffWidth);
  std::ranges::copy(trial.floats(kHandoffWidth), first_row);

  const std::jthread host(answer, mailbox);
  Backend& backend = trial.backend();
  trial.run([&] {
    // As in a step, kernels follow copies as well as each other.
    backend.upload(residual.data, first_row, sizeof(float) * kHandoffWidth);
    for (int layer = 0; layer < kLayers; ++layer) {
      backend.run(ops::RmsNorm{normed, residual, weight, 1e-6F});
      backend.run(ops::PostMisses{batch, mailbox, layer, normed, routes, none});
      backend.run(ops::RmsNorm{.out = residual, .x = normed, .weight = weight, .epsilon = 1e-6F, .adds = true});
      backend.run(ops::AddReply{batch, mailbox, layer, residual});
    }
    backend.run(ops::RmsNorm{normed, residual, weight, 1e-6F});
    backend.stamp(time);
  });
  trial.interrupted = mailbox.control->abandoned != 0;
}

}  // namespace moraine::self_test
