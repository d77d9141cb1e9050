#pragma once

#include "cpu/ops/expert_runner.h"
#include "experts/misses/miss_model.h"
#include "experts/routed_experts.h"
#include "experts/vram/secondary_gpus.h"

namespace moraine {

// Computes the misses that the primary GPU posts: on a secondary GPU if one holds the expert, and otherwise on the CPU.
// answer() runs on the mailbox thread.
class MissHandler {
 public:
  // `uses_cpu` is true unless the GPUs hold every expert. If it is, `store` must be filled before the first answer.
  MissHandler(std::span<const ExpertLayer> layers, std::optional<HostStore>& store, bool uses_cpu,
              const ExpertCache& cache, const ExpertDevices& devices, const OpLimits& limits);

  // Sets where answers are counted, and where their times are reported. `model` may be null. Call it between steps.
  void report_to(ExpertCounts& counts, MissModel* model);

  // A MailboxServer::Answer.
  void answer(int layer, Rows reply, Rows x, Routes routes);

 private:
  void run_everywhere(int layer, Rows reply, Rows x, Routes routes);
  void run_on_cpu(int layer, Rows reply, Rows x, Routes routes);

  std::span<const ExpertLayer> layers_;
  std::optional<HostStore>& store_;
  Recorder& recorder_;
  int chunk_rows_;  // the most that a secondary GPU has room for
  std::optional<cpu::ExpertRunner> runner_;
  std::optional<SecondaryGpus> secondary_;
  ExpertCounts* counts_ = nullptr;
  MissModel* model_ = nullptr;
};

}  // namespace moraine
