#pragma once

#include "engine/encode/encoder_model.h"
#include "engine/plan/plan.h"
#include "engine/plan/scratch.h"

namespace moraine {

// Where an encoder goes: whole on the roomiest GPU or, if none has the room, in RAM.
struct EncoderPlan {
  DeviceChoice choice;
  int context = 0;     // the longest input
  int batch_rows = 0;  // see EncoderLoop
  OpLimits limits;
  Plan::Budget gpu;  // empty without one
  Plan::Budget host;
  ClientRoom clients;
  Fit fit;
  std::string warning;  // why it falls back to the CPU

  bool has_gpu() const { return !choice.gpus.empty(); }
};

// A pure function. Throws DoesNotFit, or Fault::kBadInput for a context that the model has no positions for.
EncoderPlan plan_encoder(const EncoderFile& file, const Machine& machine, const Config& config);

// The plan in a few lines.
std::vector<std::string> describe(const EncoderPlan& plan);

}  // namespace moraine
