#include "app/serving/served_model.h"

#include <future>

namespace moraine::serving {

EngineInfo ServedModel::info() const {
  const std::lock_guard lock(mutex_);
  return info_;
}

// On a thread of its own, since the caller's may be supervised on one request's account.
std::shared_ptr<OpenModel> ServedModel::open() {
  const std::lock_guard lock(opening_);
  if (std::shared_ptr<OpenModel> model = open_.lock()) return model;
  std::shared_ptr<OpenModel> model =
      std::async(std::launch::async, [this] { return std::make_shared<OpenModel>(config_, runtime_); }).get();
  open_ = model;
  note_load(model->engine);
  return model;
}

void ServedModel::hold_open(bool holds) {
  const std::shared_ptr<OpenModel> model = holds ? open() : nullptr;
  const std::lock_guard lock(opening_);
  held_ = model;
}

void ServedModel::note_load(const Engine& engine) {
  EngineInfo info = engine.info();
  const std::lock_guard lock(mutex_);
  info_ = std::move(info);
}

Fitter fitter_for(const Engine& engine, Machine machine, std::optional<int> most_kv_tokens) {
  return [&engine, whole = std::move(machine), most_kv_tokens](const Footprint& taken) -> std::optional<Fit> {
    try {
      return engine.fit(in_company(whole, {taken, most_kv_tokens}));
    } catch (const Error&) {
      return std::nullopt;
    }
  };
}

}  // namespace moraine::serving
