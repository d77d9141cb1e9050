#pragma once

#include <cstddef>
#include <cstdint>

namespace moraine {

// A place between two layers at which one GPU can hand a step to the next, since no later layer uses a weight or a KV
// cache of an earlier one. Each member counts what lies before that place. A model's two ends are boundaries too.
struct Boundary {
  int layer = 0;  // in the order in which they run, where a layer of a loop counts once for each pass
  int leg = 0;    // see ModelShape for this and the next four
  int cache = 0;
  int window = 0;
  int read = 0;
  size_t state_floats = 0;
  int expert_layer = 0;
  int visit = 0;  // see expert_visits()
};

// The layers between two boundaries.
struct LayerRun {
  Boundary first;
  Boundary end{.layer = INT32_MAX, .leg = INT32_MAX, .visit = INT32_MAX};

  int layers() const { return end.layer - first.layer; }
  bool has(int layer) const { return layer >= first.layer && layer < end.layer; }
};

}  // namespace moraine
