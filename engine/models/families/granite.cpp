#include "engine/models/decoder.h"
#include "engine/models/families.h"
#include "engine/models/layers/self_attention.h"

namespace moraine {

// Granite, dense and MoE: Llama and Mixtral with four multipliers.
std::unique_ptr<Model> make_granite(ModelBuilder& model) {
  const Hyperparameters& keys = model.keys;
  // Granite's converter uses this key as the switch for RoPE.
  if (!keys.flag("rope.scaling.finetuned", true)) {
    keys.reject("rope.scaling.finetuned", "is false, expected true: Granite without RoPE is not supported");
  }
  const AttentionOptions attention{.rope = {model, {RopeStyle::kPairs, attention_head_size(model)}},
                                   .score_scale = keys.positive("attention.scale", 0)};
  return make_decoder(model,
                      {.attention = [&](const LayerBuilder& layer) { return make_self_attention(layer, attention); },
                       .embedding_scale = keys.positive("embedding_scale", 1),
                       .residual_scale = keys.positive("residual_scale", 1),
                       .logit_scale = 1 / keys.positive("logit_scale", 1)});
}

}  // namespace moraine
