#pragma once

#include <memory>
#include <optional>

#include "core/progress.h"
#include "engine/loading.h"
#include "engine/schedule/step_loop.h"
#include "experts/routed_experts.h"
#include "tiers/tiered_kv.h"

namespace moraine {

// All that follows from one plan, loaded and warmed up. The members are in the order of loading.
struct Placed {
  static constexpr int kQueueLimit = 256;

  Placed(ModelFile& model, Devices& devices, const Config& config, Plan planned);

  Plan plan;
  BlockKey key;
  BlockKey root;
  std::unique_ptr<DiskStore> disk;
  std::optional<LoadProgress> progress;
  Buffer dense;
  Recorder recorder;
  Profiler profiler;
  TieredKv kv;
  std::unique_ptr<RoutedExperts> experts;
  StepRunner runner;
  StepLoop loop;

 private:
  void warm_up(Devices& devices);
};

}  // namespace moraine
