#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "app/chat/preparer.h"
#include "engine/engine.h"
#include "engine/plan/machine.h"

namespace moraine::serving {

// A model whose headers have been read. That is enough to check and tokenise a request, loaded or not.
struct OpenModel {
  OpenModel(const Config& config, std::shared_ptr<Runtime> runtime)
      : engine(config, std::move(runtime)), preparer(engine) {}

  Engine engine;
  const chat::Preparer preparer;
};

// One of the models that a server answers for. It is open only while someone holds it so, since a vocabulary takes tens
// of megabytes. Any thread may call it.
class ServedModel {
 public:
  ServedModel(Config config, std::shared_ptr<Runtime> runtime)
      : config_(std::move(config)), runtime_(std::move(runtime)) {}

  const Config& config() const { return config_; }
  // As of the last opening or load. If it has never opened, only the name is set.
  EngineInfo info() const;
  std::string name() const { return info().model_name; }
  bool has_opened() const { return !info().architecture.empty(); }

  // All who hold it at one time get the same object. Throws as Engine's constructor does.
  std::shared_ptr<OpenModel> open();
  // Keeps it open, for a model whose template may have come from a pipe; or lets it close, to read its file afresh.
  void hold_open(bool holds);
  void note_load(const Engine& engine);

  // These three are set before any load, by Lineup.
  std::optional<int> most_kv_tokens;  // see Company
  std::optional<Footprint> room;      // that other models leave for it, if it is a companion
  Footprint avoided;                  // see Companion

 private:
  const Config config_;
  const std::shared_ptr<Runtime> runtime_;

  std::mutex opening_;  // guards the next two
  std::weak_ptr<OpenModel> open_;
  std::shared_ptr<OpenModel> held_;

  mutable std::mutex mutex_;  // guards `info_`
  EngineInfo info_{.model_name = config_.model.name.value_or("")};
};

// Plans the model on `machine`, with the KV that it may have.
Fitter fitter_for(const Engine& engine, Machine machine, std::optional<int> most_kv_tokens);

}  // namespace moraine::serving
