#pragma once

#include "core/carver.h"
#include "engine/encode/encoder_model.h"

namespace moraine {

// Takes batches of whole inputs through an encoder on one back end, a layer at a time, so that other models can have
// turns between.
class EncoderRunner {
 public:
  struct Input {
    std::span<const TokenId> tokens;
    int second_text = 0;  // see GenerationRequest
  };

  // For batches of so many tokens, which are at least the longest input's.
  static OpLimits limits_for(const EncoderModel& encoder, int rows);
  static size_t device_bytes(const EncoderModel& encoder, const OpLimits& limits);
  static size_t host_bytes(const OpLimits& limits);

  EncoderRunner(const EncoderModel& encoder, Backend& backend, const OpLimits& limits);

  // Starts a batch, within the limits, and forgets any that was under way.
  void begin(std::span<const Input> inputs);
  bool is_done() const { return next_layer_ == encoder_.shape().layers; }
  // Queues the next layer.
  void run_layer();
  // Once it is done: each input's pooled states, or its score alone.
  std::vector<std::vector<float>> finish();

 private:
  // Each side has one.
  struct Inputs {
    Inputs(Carver& carver, const OpLimits& limits);

    uint32_t* step;
    TokenId* tokens;
    TokenId* segments;
    int32_t* positions;
    int32_t* last_positions;
    int32_t* slots;  // each row's first block
    int32_t* first_rows;
    size_t bytes;
  };
  struct DeviceMemory {
    DeviceMemory(Carver&& carver, const EncoderModel& encoder, const OpLimits& limits);

    Inputs inputs;
    int blocks;
    std::byte** table;
    std::byte* keys;
    float* states;
    float* scratch;
    float* scores;
    size_t bytes;
  };
  struct HostMemory {
    HostMemory(Carver&& carver, const OpLimits& limits);

    Inputs inputs;
    float* results;
    size_t bytes;
  };

  EncoderStep step() const;
  std::vector<float> pool(const Segment& input) const;

  const EncoderModel& encoder_;
  Backend& backend_;
  const OpLimits limits_;
  Buffer device_buffer_;
  Buffer host_buffer_;
  DeviceMemory device_;
  HostMemory host_;
  std::vector<Segment> segments_;
  int rows_ = 0;
  int next_layer_ = 0;
};

}  // namespace moraine
