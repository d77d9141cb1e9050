#pragma once

#include "engine/encode/encoder_loop.h"
#include "engine/encode/encoder_plan.h"
#include "engine/hosting.h"
#include "engine/models/dense_memory.h"

namespace moraine {

class EncoderHosting final : public Hosting {
 public:
  explicit EncoderHosting(Config config);

  const ModelText& text() const override { return text_; }
  SelfTestScope scope() const override;
  EngineInfo describe() const override;
  Fit fit(const Machine& machine) const override { return plan(machine).fit; }

  EncoderPlan plan(const Machine& machine) const { return plan_encoder(file_, machine, config_); }
  // For this machine, with the GPU that it chooses open.
  EncoderPlan plan_here(Devices& devices) const;

  Footprint load(Devices& devices, EngineInfo& info) override;
  void unload() override;

  EngineStatus status() const override { return loop_.value().status(); }
  void on_device_lost(std::function<void()> listener) override { loop_.value().on_device_lost(std::move(listener)); }
  CancelFlag submit(GenerationRequest request, GenerationSink sink) override;

 private:
  void warm_up(int tokens);

  const Config config_;
  EncoderFile file_;
  const ModelText text_;
  int context_ = 0;
  std::unique_ptr<Backend> cpu_;  // unless a GPU runs it
  std::optional<DenseMemory> weights_;
  std::optional<EncoderLoop> loop_;
};

}  // namespace moraine
