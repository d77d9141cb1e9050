#pragma once

#include "core/backend.h"
#include "core/carver.h"
#include "core/recorder.h"

namespace moraine {

// Draws some of a step's tokens again on its device, from logits that masks and penalties have changed. These follow
// the step's own ops, and are no part of its graph. What they need is a few kilobytes in mapped memory, where the
// logits would be a megabyte for each row. Only the step thread calls it.
class AdjustedDraws {
 public:
  static size_t host_bytes(int vocabulary);

  // `logits` and `tokens` are the device's, for all outputs.
  AdjustedDraws(Backend& backend, Recorder& recorder, Rows logits, TokenId* tokens);

  // Call it once the device has drained.
  void reset();
  // Outputs are added in ascending order. It waits for the device if its memory is full.
  void add(int output, const Adjustment& adjustment, const Draw& draw);
  // Queues all that was added.
  void flush();

 private:
  struct Memory {
    Memory(std::byte* memory, int vocabulary);

    Carver carver;
    Adjustment* adjustments;
    Draw* draws;
    uint64_t* masks;
    LogitEdit* edits;  // as many as the vocabulary has tokens, for all rows together
  };

  Backend& backend_;
  Recorder& recorder_;
  Rows logits_;
  TokenId* tokens_;
  Buffer buffer_;
  Memory memory_;
  int rows_ = 0;  // that the memory holds
  int edits_ = 0;
  int first_output_ = 0;  // of the last `pending_` rows, which are consecutive outputs and not queued yet
  int pending_ = 0;
};

}  // namespace moraine
