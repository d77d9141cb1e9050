#pragma once

#include <deque>
#include <list>

#include "engine/encode/encoder_runner.h"
#include "engine/engine_status.h"
#include "engine/schedule/step_thread.h"

namespace moraine {

// An encoder's lane on the step thread. It fills each batch with one input of every client in turn, so that a query
// does not wait behind an index's thousands of passages, and gives the thread up after any layer if another model wants
// it.
class EncoderLoop final : private StepThread::Lane {
 public:
  static constexpr int kQueueLimit = 4096;

  // A batch stops growing at `batch_rows` tokens.
  EncoderLoop(StepThread& thread, const EncoderModel& encoder, Backend& backend, const OpLimits& limits,
              int batch_rows);
  // Cancels what is left.
  ~EncoderLoop();

  // Throws QueueFull.
  CancelFlag submit(GenerationRequest request, GenerationSink sink);
  EngineStatus status() const;
  void forget_counts();
  void on_device_lost(std::function<void()> listener);

 private:
  struct Item {
    std::vector<TokenId> tokens;
    int second_text = 0;
    GenerationSink sink;
    CancelFlag cancel = std::make_shared<std::atomic<bool>>(false);
    Clock::time_point arrived = Clock::now();
  };
  struct Client {
    uint64_t number = 0;
    std::deque<Item> items;  // never empty
  };

  bool has_work() override;
  void take_turn(bool was_away) override;
  void take_batch();
  void advance();
  void fail_batch(const std::exception& error);
  void finish(Item& item, FinishReason reason, std::string detail = {}, std::vector<float> result = {});

  StepThread& thread_;
  Backend& backend_;
  const int most_inputs_;
  const int batch_rows_;

  // Only the step thread uses these.
  EncoderRunner runner_;
  std::vector<Item> batch_;
  Clock::time_point started_;

  mutable std::mutex mutex_;  // guards the rest
  std::list<Client> clients_;
  EngineStatus status_;
  std::function<void()> lost_listener_;
};

}  // namespace moraine
