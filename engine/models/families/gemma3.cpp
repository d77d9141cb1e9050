#include "engine/models/decoder.h"
#include "engine/models/families.h"
#include "engine/models/layers/self_attention.h"

namespace moraine {

// Gemma 3's text model. Every sixth layer sees everything; the others have a window, and an unscaled RoPE of their own.
std::unique_ptr<Model> make_gemma3(ModelBuilder& model) {
  const Hyperparameters& keys = model.keys;
  const ModelShape& shape = model.shape;
  const bool has_windows = keys.count("attention.sliding_window", 0, INT32_MAX, 0) > 0;
  const int size = attention_head_size(model);
  const RopeTable global(model, {.head_size = size});
  // `ollama create` has its own name for the windowed layers' base.
  const char* local_base = keys.has("rope.local.freq_base") ? "rope.local.freq_base" : "rope.freq_base_swa";
  const RopeTable local(model, {.head_size = size, .base_key = local_base, .scaled = false});
  // No key tells the 27B model's scale, so it is known by its depth.
  const int scaled_by = shape.layers == 62 ? shape.width / shape.heads : size;
  const auto attention = [&](const LayerBuilder& layer) {
    const bool windowed = has_windows && has_window(keys, layer.index, 6);
    return make_self_attention(layer, {.rope = windowed ? local : global,
                                       .head_norms = true,
                                       .windowed = windowed,
                                       .score_scale = 1 / std::sqrt(static_cast<float>(scaled_by))});
  };
  return make_decoder(model, {.attention = attention,
                              .feed_forward = [](int) { return FeedForwardOptions{Activation::gelu()}; },
                              .post_norms = true,
                              .embedding_scale = std::sqrt(static_cast<float>(shape.width))});
}

}  // namespace moraine
