#pragma once

#include <cstdint>

namespace moraine {

// Dense weights that go to one memory together: a matrix, a feed-forward layer, or all of a layer's small tensors.
struct DensePiece {
  // In the order in which pieces leave a GPU that is too small, which is that of their cost in RAM.
  enum class Kind {
    kLookup,       // an embedding table, of which a token reads one row
    kFeedForward,  // a dense feed-forward layer or a shared expert, which the CPU can compute
    kMatrix,       // of an ops::Project, which a prompt can copy to VRAM first
    kOutput,       // the LM head, which only ever gets a few rows
    kInPlace,      // any other matrix
    kFixed,        // norms, biases and tables, which never leave
  };
  // The `layer` of what is no one layer's, such as RoPE's frequencies. Every GPU gets a copy.
  static constexpr int kAllLayers = -1;
  static constexpr uint64_t kAlignment = 256;  // of each matrix

  Kind kind = Kind::kFixed;
  int layer = kAllLayers;  // counted in the order in which layers run
  uint64_t bytes = 0;
  uint64_t products = 0;        // multiply-adds for each token of a prompt, in one use
  uint64_t largest_matrix = 0;  // in bytes
  int uses = 1;                 // in a step; more where the model loops
  bool is_tied = false;         // an LM head that is the embedding table too
};

}  // namespace moraine
