#pragma once

#include <array>

#include "cpu/ops/scratch.h"
#include "cpu/threads/team.h"

namespace moraine::cpu {

// ops::Project on a team.
class Projector {
 public:
  static size_t workspace_bytes(const OpLimits& limits, int members);

  Projector(Team& team, const Kernels& kernels, const OpLimits& limits);

  void run(Rows x, std::span<const Projection> projections);

 private:
  static constexpr size_t kMatrices = 4;  // taken at a time; each may need the input in a form of its own

  void run_block(Rows x, int first_token, std::span<const Projection> projections);

  Team& team_;
  const Kernels& kernels_;
  std::vector<Operands> operands_;  // one for each type among the projections
  std::array<std::array<const std::byte*, Tiles::kMaxTokens>, kMatrices> addresses_{};
  Tiles tiles_;
};

}  // namespace moraine::cpu
