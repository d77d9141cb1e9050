#pragma once

#include <vector>

#include "core/ops/kv_layout.h"

namespace moraine {

// One set of keys and values that a layer keeps. See KvLayout.
struct KvShape {
  int kv_heads = 0;
  int head_size = 0;
  int latent_values = 0;
  int ratio = 1;
  int narrow_values = 0;
  int key_block = 1;  // keys that an indexer scores as one, and that must therefore share a KV block

  KvLayout layout(int block_tokens, size_t offset, DType type) const {
    return {block_tokens / ratio, kv_heads, head_size, offset, type, latent_values, ratio, narrow_values};
  }
};

// One pass of a step over a paged cache. Layers that share a cache each make their own.
struct KvRead {
  int cache = 0;
  int most_keys = 0;  // that a token reads, if they are selected; 0 if it reads all
  // If the read is plain attention to every earlier key, which the CPU can take a part of: its multiply-adds for one
  // query token and one key. Otherwise 0.
  double shareable_products = 0;
};

// The per-sequence state of recurrent and sliding-window layers. It does not grow with the sequence's length, and
// cannot be rewound.
struct StateShape {
  std::vector<KvShape> windows;  // keys and values of which only the last `window` are needed
  int window = 0;
  size_t floats = 0;  // recurrent states, and the tails of histories
};

}  // namespace moraine
