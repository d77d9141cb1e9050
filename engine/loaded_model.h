#pragma once

#include <memory>

#include "engine/loading.h"
#include "engine/models/dense_memory.h"
#include "engine/schedule/step_loop.h"
#include "engine/speculate/lookup_drafter.h"
#include "engine/speculate/model_drafter.h"
#include "experts/routed_experts.h"
#include "tiers/tiered_kv.h"

namespace moraine {

// A model that is loaded under one plan, warmed up, and served by its step loop. The members take all of the plan's
// VRAM before any weights are read, so that a plan which does not fit fails in a moment. Later members refer to earlier
// ones, and `loop` is last so that its last turn ends before anything that it uses is freed.
struct LoadedModel {
  static constexpr int kQueueLimit = 256;

  // `drafter_file` is null, or ignored, unless the plan has a drafter model.
  LoadedModel(ModelFile& model, ModelFile* drafter_file, Devices& devices, const Config& config, Plan planned,
              KeptCopies& kept);

  // How the host holds experts, which a driver that refuses to pin may have changed from the plan.
  std::optional<HostMode> host_mode() const;

  Plan plan;
  BlockKey key;                     // model_key()
  BlockKey root;                    // kv_root()
  std::unique_ptr<DiskStore> disk;  // null without a disk tier
  std::optional<DenseMemory> dense;
  Recorder recorder;  // the primary device's
  Profiler profiler;
  // What a partition has to itself, besides its memory for KV and for steps.
  struct OnDevice {
    Backend* backend;
    std::unique_ptr<Recorder> recorder;  // null on the primary device
    std::unique_ptr<RoutedExperts> experts;
    std::unique_ptr<HostWeights> host_weights;  // null unless dense weights are in RAM
  };
  std::vector<OnDevice> partitions;
  TieredKv kv;
  StepRunner runner;
  std::optional<LookupDrafter> lookup;
  std::optional<ModelDrafter> drafter;
  std::unique_ptr<Speculator> speculator;  // over one of those; null if speculation is off
  StepLoop loop;

 private:
  Recorder& recorder_of(const OnDevice& own) { return own.recorder ? *own.recorder : recorder; }
  std::vector<OnDevice> reserve_partitions(const ModelFile& model, Devices& devices);
  TieredKv make_kv(Devices& devices);
  std::vector<LoadedPartition> describe_partitions();
  std::unique_ptr<Speculator> make_speculator(ModelFile* drafter_file, Devices& devices, const Config& config);
  void read_weights(ModelFile& model, Devices& devices, KeptCopies& kept);
  void warm_up(Devices& devices);
};

}  // namespace moraine
