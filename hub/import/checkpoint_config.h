#pragma once

#include <string_view>

#include "hub/import/gguf_header.h"
#include "hub/import/rope_scaling.h"
#include "io/json_field.h"

namespace moraine {

// Bounds on what config.json may state.
inline constexpr int64_t kMostCount = 1024, kWidest = 1 << 20, kMostTokens = 1 << 22;

// Throws if config.json says that the weights are quantised.
void refuse_quantised(const Field& config);

// What sets one of transformers' model types apart from Llama.
struct CheckpointFamily {
  std::string_view model_type;
  std::string_view model_class;
  std::string_view architecture;  // GGUF's
  bool qwen = false;              // norms on each head's q and k, and RoPE on the halves of a head in GGUF too
  bool multipliers = false;
  std::string_view expert_hidden_key;  // empty for a dense family
  // transformers' defaults for keys that config.json leaves out.
  double rope_base = 10000;
  double epsilon = 1e-6;
  int64_t head_size = 0;  // 0 shares the width among the heads
  int64_t window = 0;
};

// A decoder's config.json. Whatever in it would change the model, and has no place in a GGUF file, is refused by name.
struct CheckpointConfig {
  explicit CheckpointConfig(const Field& config);

  void describe(GgufHeader& header) const;

  CheckpointFamily family;
  int64_t layers, width, heads, kv_heads, head_size, hidden, vocabulary, context;
  int64_t experts = 0, experts_per_token = 0, expert_hidden = 0;
  double epsilon;
  double attention_scale = 1, embedding_scale = 1, residual_scale = 1, logit_divisor = 1;
  bool tied;
  RopeScaling rope;
};

}  // namespace moraine
