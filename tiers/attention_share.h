#pragma once

#include <vector>

#include "core/estimate.h"

namespace moraine {

// What the plan expects attention to cost for one KV block and one query token, in seconds, over all the layers that
// the CPU can take a part of.
struct AttentionPaces {
  double vram = 0;     // the GPU, for a block in VRAM
  double link = 0;     // the GPU, for a block that it reads over PCIe
  double cpu = 0;      // the CPU
  double handoff = 0;  // once a step, whatever the blocks: the queries' way to the CPU and the results' way back
};

// The cost model that divides a decoding sequence's host blocks between the CPU and the GPU, so that both end together.
// It starts from the plan's figures and follows what steps measure, for each number of rows apart: drafts cost the CPU
// their arithmetic, and PCIe nothing.
class AttentionShare {
 public:
  struct Load {
    int rows = 1;
    int vram_blocks = 0;
    int host_blocks = 0;
    int cpu_blocks = 0;  // of `host_blocks`
  };

  explicit AttentionShare(const AttentionPaces& paces);

  // How many host blocks the CPU should take, up to `most`. None if that would not pay for the handoff.
  int choose(Load load, int most) const;
  // The time of a step's attention.
  double seconds(const Load& load) const;

  // Takes in the times of the two sides of a step, or 0 for one that is not known.
  void observe(const Load& load, double gpu_seconds, double cpu_seconds);
  // Call it once for each step that might have been shared.
  void relax();

 private:
  struct Costs {
    Estimate vram, link, cpu;
  };

  double gpu_seconds(const Load& load) const;

  double handoff_;
  std::vector<Costs> by_rows_;
};

}  // namespace moraine
