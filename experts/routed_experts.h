#pragma once

#include <filesystem>

#include "core/recorder.h"
#include "cpu/kernels.h"
#include "cpu/threads/team.h"
#include "experts/expert_counts.h"
#include "experts/placement.h"

namespace moraine {

struct ExpertDevices {
  Backend& backend;               // runs the model
  std::vector<Backend*> further;  // one for each secondary GPU of the placement, not yet reserved
  cpu::Team& team;
  const cpu::Kernels& kernels;
  Recorder& recorder;
};

// What RoutedExperts needs to know of a step.
struct ExpertStep {
  uint32_t number = 0;        // as Batch::step
  int tokens = 0;             // without padding
  int last_tokens = 0;        // the tokens that the last visit takes; it may skip those that need no logits
  bool decodes = false;       // a decode step, which may be a replay
  bool rehearses = false;     // only its shapes matter, so experts outside the primary GPU are left out; never a replay
  int rows = 0;               // with padding
  int rows_per_sequence = 1;  // in a decode step. Above 1, it verifies drafts
  // A slice of a prompt's pass has only the visits [first_visit, end_visit), and may stop before their end.
  int first_visit = 0;
  int end_visit = INT32_MAX;
  double keys = 0;  // in a prefill step: how many a token attends to, on average

  // The tokens that one of a model's `visits` takes.
  int tokens_in(int visit, size_t visits) const { return visit + 1 == static_cast<int>(visits) ? last_tokens : tokens; }
};

// A model's routed experts, wherever they live: all on the CPU, all in one GPU's VRAM, or shared out by HybridExperts.
// A model's MoE layers call enqueue() and need not know which. Only the step thread calls it.
class RoutedExperts {
 public:
  // Memory beyond the experts themselves and the back ends' workspaces.
  struct Scratch {
    uint64_t first_gpu = 0;
    uint64_t further_gpu = 0;  // on each secondary GPU
    uint64_t host = 0;
  };
  // What scratch() needs to know of the layers. A planner finds it once, and then asks about many placements.
  struct LayerSums {
    uint64_t slots = 0;   // on each GPU
    uint64_t extras = 0;  // in RAM
    // These are for HybridExperts.
    uint64_t device = 0;
    uint64_t host = 0;
    uint64_t ring = 0;  // for each GPU, where experts are not pinned
    int visits = 0;
    int width = 0;
  };
  static LayerSums sums_of(std::span<const ExpertLayer> layers);
  static Scratch scratch(const LayerSums& sums, const ExpertPlacement& placement, const OpLimits& limits, int threads);
  // The bytes that load() reads from the model's files.
  static uint64_t load_bytes(std::span<const ExpertLayer> layers, const ExpertPlacement& placement);

  // Takes all the device memory that the experts need, and reads no weights, so that a plan which does not fit fails at
  // once. `hot_set` names the file in which a cache remembers its popular experts, if any. `layers` outlives the
  // result.
  static std::unique_ptr<RoutedExperts> reserve(std::span<const ExpertLayer> layers, const ExpertPlacement& placement,
                                                const ExpertDevices& devices, const OpLimits& limits,
                                                const std::filesystem::path& hot_set);

  virtual ~RoutedExperts() = default;

  // Reads the experts, once and before any step. See HostStore for `kept`, which may be null.
  virtual void load(KeptCopy* kept) = 0;

  virtual std::optional<HostMode> host_mode() const = 0;

  // Ends the warm-up, whose steps teach nothing about routing or speed. `link` is PCIe's measured rate in bytes a
  // second.
  virtual void start_learning(double /*link*/) {}

  // Whether the next decode step may be a replay, in which the device has to wait for the host.
  virtual bool may_replay() const { return true; }

  // After begin_step(): whether the step has other ops than usual, and so a CUDA graph of its own.
  virtual bool takes_shortcut() const { return false; }

  // The addresses of ExpertPlacement::loans. Between steps, lend() says how many of them the KV cache has from now on.
  virtual std::vector<std::byte*> loans() const { return {}; }
  virtual void lend(int /*blocks*/) {}

  // A step calls begin_step(), enqueue() for each of its visits in order (see expert_visits()) unless it is a replay,
  // and launched(). Then, once the device has drained and even if any of those threw, end_step(), which throws if the
  // step's results are wrong.
  virtual void begin_step(const ExpertStep& step) = 0;
  // Adds the weighted results of `routes` to `out`. `meanwhile`, if given, enqueues what the device can do while it
  // would be waiting for the host.
  virtual void enqueue(const Batch& batch, int visit, Rows out, Rows x, Routes routes,
                       const std::function<void()>& meanwhile) = 0;
  virtual void launched() {}
  virtual ExpertCounts end_step(bool succeeded) = 0;

  // After a step that verified drafts: how many rows of each sequence stand. Only those teach the cache.
  virtual void keep_rows(std::span<const int> /*kept*/) {}

  // Between steps. Only experts that are shared out between devices have state to check.
  virtual void check_invariants() const {}
};

}  // namespace moraine
