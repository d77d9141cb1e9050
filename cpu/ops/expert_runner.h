#pragma once

#include <array>

#include "cpu/ops/scratch.h"
#include "cpu/threads/team.h"

namespace moraine::cpu {

// ops::RunExperts on a team. Routes are grouped by expert, so that an expert's weights serve all of its tokens
// together. There are two jobs: gate, up and the activation by ranges of hidden rows, and then down by ranges of output
// rows. One item adds up all the experts of its output rows, in the order of their ids, so the result does not depend
// on the team's size, NUMA nodes or timing.
class ExpertRunner {
 public:
  static size_t workspace_bytes(const OpLimits& limits, int members);

  ExpertRunner(Team& team, const Kernels& kernels, const OpLimits& limits);

  void run(Rows out, Rows x, Routes routes, const ExpertTable& table);

 private:
  // One token's use of one expert.
  struct Use {
    int token;
    float weight;
  };
  // The uses [first, first + count) of `uses_`, all of one expert, and at most tokens_per_product() of them.
  struct Group {
    Matrix gate;
    Matrix up;
    Matrix down;
    const float* biases;
    std::array<float, 3> scales;
    int first;
    int count;
  };

  void run_chunk(Rows out, Rows x, Routes routes, const ExpertTable& table);
  void group_uses(int tokens, Routes routes, const ExpertTable& table);
  void prepare_inputs(Rows x, const ExpertTable& table);
  void activate(const RowRange& range, int member, Activation activation);
  void add_outputs(Rows out, const RowRange& range, int member);

  Team& team_;
  const Kernels& kernels_;
  int most_rows_;              // that it takes at a time
  std::vector<int> next_use_;  // by expert, while sorting
  std::vector<Use> uses_;
  std::vector<Group> groups_;
  Operands gate_inputs_;                          // by token
  Operands up_inputs_;                            // by token; unused when gate and up have one type
  Operands hidden_;                               // by use: the activation's result, which is down's input
  std::vector<const std::byte*> gate_addresses_;  // by use, as are the next two
  std::vector<const std::byte*> up_addresses_;
  std::vector<const std::byte*> hidden_addresses_;
  Tiles tiles_;  // two for each member, for the gate and up products
};

}  // namespace moraine::cpu
