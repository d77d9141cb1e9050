#pragma once

#include "core/pages.h"
#include "cpu/kernels.h"
#include "cpu/threads/team.h"

namespace moraine::cpu {

// ops::Attend on a team. A *tile* is up to 64 queries of one sequence that share a KV head. Its keys are cut into
// *splits* (split-K), whose results are merged in order. Where the cuts fall depends on nothing but the keys' numbers,
// so a query's bits are the same in any batch, on any team, and whichever runs its keys come in.
class Attender {
 public:
  static size_t workspace_bytes(const OpLimits& limits, int members);

  Attender(Team& team, const Kernels& kernels, const OpLimits& limits);

  void run(const Batch& batch, const Attention& attention, const KvRun& run, bool merge);

 private:
  // Queries [first, first + count) of one KV head, numbered through the batch: row * group + head in the group.
  struct Tile {
    int kv_head;
    int first;
    int count;
    int begin = 0;  // [begin, end) are its keys, or for sparse attention their places in its list
    int end = 0;
    int first_split = 0;
    int last_split = 0;
  };
  struct Item {
    const Tile* tile;
    int split;
  };
  // The sums of some queries over one split.
  struct Sums {
    Softmax* softmax;
    float* values;
  };
  class Job;

  void list_tiles(const Batch& batch, const Attention& attention, const KvRun& run);
  void run_splits_apart(const Job& job);
  Sums partial(int index) const;

  Team& team_;
  const Kernels& kernels_;
  std::vector<Tile> tiles_;
  std::vector<Item> items_;
  size_t partial_bytes_;
  Buffer partials_;  // a tile's Sums, for each item that is under way
  size_t most_queries_;
  Buffer unfinished_;  // every query's Sums for a split that the next run continues; untouched until KV spills
};

}  // namespace moraine::cpu
