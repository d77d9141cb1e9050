#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "app/serving/served_model.h"
#include "core/clock.h"

namespace moraine::serving {

// The models that a server answers for, and their parts. They are those of the settings or, if the settings name none,
// those that are stored on this machine. A request's name only ever picks among them.
//
// The *main* model is the first that writes text. It has the sizes that the settings give, and answers to unknown
// names. A *companion* is a small model that is planned before it, and so is never displaced by it. Any thread may call
// the methods.
class Lineup {
 public:
  // Each has its name and its path.
  using Discover = std::function<std::vector<Config::Model>()>;

  // The paths in `config` are ready to open. Throws if [model] cannot be opened, or two names are the same. A further
  // model that cannot be opened gets a warning, and is tried again whenever it is asked for.
  Lineup(Config config, std::shared_ptr<Runtime> runtime, Discover discover);

  const Config& config() const { return config_; }
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  bool is_configured() const { return !discover_; }

  // Chooses the companions, once, before any load. Returns them, smallest first.
  std::vector<ServedModel*> plan_together(const Machine& machine);
  const std::vector<ServedModel*>& companions() const { return companions_; }

  // The main model comes first.
  std::vector<ServedModel*> all();
  // Notices stored models that have come or gone. find() does so too, for a name that it does not know.
  void refresh();
  // Null if there is none. Letter case and ":latest" do not count.
  ServedModel* find(std::string_view name);
  // Stored models have a main one only if just one of them writes text.
  ServedModel* main();
  // [model], or the only model that there is.
  ServedModel* first();

 private:
  void add_configured();
  void add_stored();
  Config settings_for(Config::Model model, const SamplingSettings& sampling, bool is_main) const;
  void share_disk(int writers);

  Config config_;
  const std::shared_ptr<Runtime> runtime_;
  Discover discover_;
  std::vector<ServedModel*> companions_;

  std::mutex mutex_;  // guards the rest
  std::deque<ServedModel> models_;
  std::vector<ServedModel*> served_;  // those whose files are still there
  ServedModel* main_ = nullptr;
  Clock::time_point next_look_;
};

}  // namespace moraine::serving
