#pragma once

#include "engine/hosting.h"
#include "engine/loaded_model.h"

namespace moraine {

class DecoderHosting final : public Hosting {
 public:
  explicit DecoderHosting(Config config);

  const ModelText& text() const override { return text_; }
  SelfTestScope scope() const override { return scope_of(model_, config_, drafter_.get()); }
  EngineInfo describe() const override;
  Fit fit(const Machine& machine) const override;

  Footprint load(Devices& devices, EngineInfo& info) override;
  void unload() override { loaded_.reset(); }

  EngineStatus status() const override;
  void on_device_lost(std::function<void()> listener) override {
    loaded_.value().loop.on_device_lost(std::move(listener));
  }
  CancelFlag submit(GenerationRequest request, GenerationSink sink) override;

  void check_each_step(std::function<void(const Error&)> on_broken);
  void wrap_drafter(const std::function<Drafter&(Drafter&)>& wrap);
  MachineLimits measure_limits(const std::vector<int>& prompt_lengths, int depth);
  Profile profile(const std::function<void()>& work);

 private:
  // In this order, so that all that the headers can refuse is refused before any weight is read.
  const Config config_;
  ModelFile model_;
  const std::unique_ptr<ModelFile> drafter_;
  const ModelOutline outline_;
  const ModelText text_;
  const SamplingSettings sampling_;
  Devices* devices_ = nullptr;
  std::optional<LoadedModel> loaded_;
};

}  // namespace moraine
