#pragma once

#include "engine/models/builder.h"

namespace moraine {

// Tensors are named without "blk.N." and ".weight". An empty name leaves that part out.
struct KeyMakerOptions {
  int size = 0;            // of a key
  int ratio = 1;           // tokens for each key
  std::string projection;  // from the layer's input to a token's key
  std::string layer_norm;  // of each token's key
  std::string pooling;     // the prefix of `gate` and `ape`, which weigh the tokens of a pool; else it is a mean
  bool has_ape = true;
  std::string rms_norm;  // of the key that is stored
  int key_block = 1;     // see KvShape
  // If not 0, the input is another KeyMaker's keys of this size, which are pooled already.
  int pooled_input = 0;
  int scratch_start = 0;  // see Temporaries
};

// Makes the keys of a paged cache that has one head, each from `ratio` tokens: those of an indexer, and DeepSeek V4's
// compressed keys. A pool may straddle steps, so its last inputs are kept as state.
class KeyMaker {
 public:
  KeyMaker(const LayerBuilder& layer, const KeyMakerOptions& options);

  int cache() const { return cache_; }
  // The caller runs these on the layer's input, along with its own, and then calls store().
  std::array<Projection, 2> projections(const Step& step) const;
  // `use_keys`, if given, gets the keys after their norm and before RoPE.
  void store(const Step& step, const Rope& rope, const std::function<void(Rows)>& use_keys = {}) const;
  int scratch_end() const { return temporaries_.end(); }

 private:
  int ratio_;
  float epsilon_;
  float layer_norm_epsilon_ = 0;
  int span_ = 0;  // tokens that one key pools; twice `ratio` where pools overlap, and 0 for no pooling
  int cache_ = 0;
  std::array<size_t, 2> tails_{};  // offsets in a sequence's state: of the last values, and of their scores
  Linear values_, scores_;
  const Matrix* layer_norm_ = nullptr;
  const Matrix* layer_norm_bias_ = nullptr;
  const Matrix* score_bias_ = nullptr;
  const Matrix* rms_norm_ = nullptr;
  Temporaries<3> temporaries_;
};

// The tokens that a layer pools into one key, or 0. A KV block holds a whole number of every layer's keys, so only
// powers of two are allowed, which keeps the block short.
int read_pool_ratio(const Hyperparameters& keys, std::string_view key, int layer, int lowest = 2);

// DeepSeek V4's compressor, whose tensors start with `stem`.
KeyMakerOptions compressor_options(const std::string& stem, int size, int ratio);

}  // namespace moraine
