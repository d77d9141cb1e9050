#pragma once

#include "app/api/read_settings.h"
#include "app/http/exchange.h"
#include "app/serving/residency.h"

namespace moraine::api {

// What a route wants a model for, which decides what a name that is absent or unknown means.
enum class Purpose {
  kGenerate,  // the main model, and no encoder
  kDescribe,  // the main model
  kEmbed,     // a model that was trained to, since a chat model's vectors would fill an index that finds little
  kRerank,
};

// A request's model. It is *chosen* once the body has been parsed, which opens it, so that the request can be checked
// and tokenised. Only a request that has passed waits for it to be loaded. One thread at a time calls it.
class ModelChoice {
 public:
  // `scope_key` is as in ReadSettings.
  ModelChoice(serving::Lineup& lineup, serving::Residency& residency, Purpose purpose, std::string_view scope_key)
      : lineup_(lineup), residency_(residency), purpose_(purpose), scope_key_(scope_key) {}

  serving::Lineup& lineup() const { return lineup_; }
  serving::Residency& residency() const { return residency_; }

  // The model that `name` means here. Throws an HttpError that says which there are.
  serving::ServedModel& find(std::string_view name) const;
  // Also throws if the model cannot be opened.
  void choose(std::string_view name);
  // Throws unless the chosen model writes text.
  void require_writer() const;

  // These need a choice.
  serving::ServedModel& served() const { return *served_; }
  Engine& engine() const { return open_->engine; }
  const chat::Preparer& preparer() const { return open_->preparer; }
  const ReadSettings& settings() const { return settings_; }

  // It has no effect unless the request named the model.
  void keep_alive(std::optional<serving::KeepAlive> time);
  // The request is to unload the model, which it must have named. await() then waits for that.
  void stop();
  bool stops() const { return stops_; }

  // Waits until the model is loaded, and keeps it so. False at the deadline. Throws if the load fails.
  bool await(http::Exchange& exchange, Clock::time_point deadline);
  Clock::duration waited() const { return waited_; }
  // The engine has done its part, so a slow reader need not hold the model.
  void release() { lease_.reset(); }

 private:
  serving::ServedModel& find_encoder(std::string_view name, serving::ServedModel* named) const;

  serving::Lineup& lineup_;
  serving::Residency& residency_;
  const Purpose purpose_;
  const std::string_view scope_key_;

  std::string asked_;
  serving::ServedModel* served_ = nullptr;
  std::shared_ptr<serving::OpenModel> open_;
  ReadSettings settings_;
  std::optional<serving::KeepAlive> keep_alive_;
  bool stops_ = false;
  std::unique_ptr<serving::Residency::Lease> lease_;
  Clock::duration waited_{};
};

}  // namespace moraine::api
