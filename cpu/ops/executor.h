#pragma once

#include <optional>

#include "core/ops/op.h"
#include "cpu/ops/attender.h"
#include "cpu/ops/expert_runner.h"
#include "cpu/ops/head_projector.h"
#include "cpu/ops/indexer.h"
#include "cpu/ops/latent_expander.h"
#include "cpu/ops/projector.h"

namespace moraine::cpu {

// Runs ops on a team, and returns when they are done. It owns the workspaces of the ops that need one.
class Executor {
 public:
  static size_t workspace_bytes(const OpLimits& limits, int members);

  Executor(Team& team, const Kernels& kernels, const OpLimits& limits);

  void run(const Op& op);
  // Whether products of many rows may use AMX's tiles, where the kernels have them.
  void allow_tiles(bool allowed);

 private:
  // Specialised for each op in executor.cpp.
  template <class Each>
  void execute(const Each& op);

  Team& team_;
  const Kernels& given_kernels_;
  Kernels kernels_;  // the workspaces refer to this copy, whose product allow_tiles() replaces
  Projector projector_;
  Attender attender_;
  // Each of these exists only if the OpLimits say that its op will be run.
  std::optional<HeadProjector> head_projector_;
  std::optional<LatentExpander> latent_expander_;
  std::optional<Indexer> indexer_;
  std::optional<ExpertRunner> experts_;
};

}  // namespace moraine::cpu
