#pragma once

#include "engine/devices.h"
#include "engine/engine.h"
#include "engine/model_text.h"

namespace moraine {

// The part of an Engine that differs between decoders and encoders. Its constructor opens the file. See Engine for the
// rest.
class Hosting {
 public:
  virtual ~Hosting() = default;

  virtual const ModelText& text() const = 0;
  virtual SelfTestScope scope() const = 0;
  // What is known before any load.
  virtual EngineInfo describe() const = 0;
  virtual Fit fit(const Machine& machine) const = 0;

  // Adds the plan's figures to `info`. `devices` outlive the load. If it throws, nothing is loaded.
  virtual Footprint load(Devices& devices, EngineInfo& info) = 0;
  virtual void unload() = 0;

  virtual EngineStatus status() const = 0;
  virtual void on_device_lost(std::function<void()> listener) = 0;
  // The request's token ids are in range.
  virtual CancelFlag submit(GenerationRequest request, GenerationSink sink) = 0;
};

}  // namespace moraine
