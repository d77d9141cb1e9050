#include "hub/import/checkpoint_config.h"

#include <algorithm>
#include <array>

#include "core/ascii.h"
#include "core/error.h"
#include "hub/import/encoder_config.h"

namespace moraine {
namespace {

constexpr auto kFamilies = std::to_array<CheckpointFamily>({
    {.model_type = "granite", .model_class = "GraniteForCausalLM", .architecture = "granite", .multipliers = true},
    {.model_type = "granitemoe",
     .model_class = "GraniteMoeForCausalLM",
     .architecture = "granitemoe",
     .multipliers = true,
     .expert_hidden_key = "intermediate_size"},
    {.model_type = "llama", .model_class = "LlamaForCausalLM", .architecture = "llama"},
    {.model_type = "mistral", .model_class = "MistralForCausalLM", .architecture = "llama", .window = 4096},
    {.model_type = "mixtral",
     .model_class = "MixtralForCausalLM",
     .architecture = "llama",
     .expert_hidden_key = "intermediate_size",
     .rope_base = 1e6,
     .epsilon = 1e-5},
    {.model_type = "qwen3",
     .model_class = "Qwen3ForCausalLM",
     .architecture = "qwen3",
     .qwen = true,
     .head_size = 128,
     .window = 4096},
    {.model_type = "qwen3_moe",
     .model_class = "Qwen3MoeForCausalLM",
     .architecture = "qwen3moe",
     .qwen = true,
     .expert_hidden_key = "moe_intermediate_size",
     .window = 4096},
});

CheckpointFamily find_family(const Field& config) {
  const Field type = config["model_type"];
  const auto* family = std::ranges::find(kFamilies, type.text_or(""), &CheckpointFamily::model_type);
  if (family == kFamilies.end()) {
    std::string known;
    for (const CheckpointFamily& each : kFamilies) known.append(known.empty() ? "" : ", ").append(each.model_type);
    type.refuse(fmt::format("the types that can be imported are {}, {}. For another, use a GGUF of the model", known,
                            EncoderConfig::model_types()));
  }
  for (const Field& name : config["architectures"].items_or_none()) {
    if (ascii::lower(name.text()) != ascii::lower(family->model_class)) {
      name.refuse(fmt::format("only {} can be imported", family->model_class));
    }
  }
  return *family;
}

void refuse_variants(const Field& config) {
  refuse_quantised(config);
  if (const Field code = config["auto_map"]["AutoModelForCausalLM"]) {
    code.refuse("a model that brings its own code cannot be imported");
  }
  if (const std::string name = config["hidden_act"].text_or("silu"); name != "silu" && name != "swish") {
    config["hidden_act"].refuse("only silu can be imported");
  }
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (config[key].boolean_or(false)) config[key].refuse("biases cannot be imported");
  }
}

void refuse_windows(const Field& config, const CheckpointFamily& family, int64_t context) {
  constexpr std::string_view kWhy = "attention over a sliding window cannot be imported";
  for (const Field& type : config["layer_types"].items_or_none()) {
    if (type.text() != "full_attention") type.refuse(kWhy);
  }
  if (!config["use_sliding_window"].boolean_or(!family.qwen)) return;
  const Field stated = config["sliding_window"];
  const int64_t window = stated.integer64(0, INT64_MAX, config.has("sliding_window") ? 0 : family.window);
  if (window > 0 && window < context) {
    stated.refuse(stated ? std::string(kWhy) : fmt::format("that means {}, and {}", window, kWhy));
  }
}

// A qwen3moe file has no key for any of these.
void refuse_qwen_routing_variants(const Field& config) {
  constexpr std::string_view kWhy = "dense layers among the experts' cannot be imported";
  if (!config["norm_topk_prob"].boolean_or(false)) config["norm_topk_prob"].refuse("only true can be imported");
  if (!config["mlp_only_layers"].items_or_none().empty()) config["mlp_only_layers"].refuse(kWhy);
  if (config["decoder_sparse_step"].integer64(1, INT64_MAX, 1) != 1) config["decoder_sparse_step"].refuse(kWhy);
}

}  // namespace

void refuse_quantised(const Field& config) {
  if (const Field packing = config["quantization_config"].or_else(config["quantization"])) {
    packing["quant_method"].or_else(packing).refuse(
        "weights that are already quantised cannot be imported: use the original model, or a GGUF of it");
  }
}

CheckpointConfig::CheckpointConfig(const Field& config) : family(find_family(config)) {
  refuse_variants(config);
  layers = config["num_hidden_layers"].integer64(1, kMostCount);
  width = config["hidden_size"].integer64(1, kWidest);
  heads = config["num_attention_heads"].integer64(1, kMostCount);
  kv_heads = config["num_key_value_heads"].integer64(1, heads, heads);
  if (heads % kv_heads != 0) config["num_key_value_heads"].refuse(fmt::format("expected a divisor of {}", heads));
  head_size = config["head_dim"].integer64(1, kMostCount, family.head_size > 0 ? family.head_size : width / heads);
  if (head_size == 0 || head_size % 2 != 0)
    config["head_dim"].refuse(fmt::format("heads of {} have no RoPE", head_size));
  hidden = config["intermediate_size"].integer64(1, kWidest);
  vocabulary = config["vocab_size"].integer64(1, kMostTokens);
  context = config["max_position_embeddings"].integer64(2, INT32_MAX);
  epsilon = config["rms_norm_eps"].positive(family.epsilon);
  tied = config["tie_word_embeddings"].boolean_or(false);
  rope = {config, head_size, context, family.rope_base};
  refuse_windows(config, family, context);
  if (family.multipliers) {
    attention_scale = config["attention_multiplier"].positive(1);
    embedding_scale = config["embedding_multiplier"].positive(1);
    residual_scale = config["residual_multiplier"].positive(1);
    logit_divisor = config["logits_scaling"].positive(1);
  }
  if (family.expert_hidden_key.empty()) return;
  experts = config["num_local_experts"].or_else(config["num_experts"]).integer64(1, kMostCount);
  experts_per_token = config["num_experts_per_tok"].integer64(1, experts);
  expert_hidden = config[family.expert_hidden_key].integer64(1, kWidest);
  if (family.qwen) refuse_qwen_routing_variants(config);
}

void CheckpointConfig::describe(GgufHeader& header) const {
  const std::string prefix = fmt::format("{}.", family.architecture);
  header.add_count(prefix + "block_count", layers);
  header.add_count(prefix + "context_length", context);
  header.add_count(prefix + "vocab_size", vocabulary);
  header.add_count(prefix + "embedding_length", width);
  header.add_count(prefix + "feed_forward_length", hidden);
  header.add_count(prefix + "attention.head_count", heads);
  header.add_count(prefix + "attention.head_count_kv", kv_heads);
  header.add_count(prefix + "attention.key_length", head_size);
  header.add_count(prefix + "attention.value_length", head_size);
  header.add_real(prefix + "attention.layer_norm_rms_epsilon", epsilon);
  header.add_count(prefix + "rope.dimension_count", head_size);
  rope.describe(header, prefix);
  if (family.multipliers) {
    header.add_real(prefix + "attention.scale", attention_scale);
    header.add_real(prefix + "embedding_scale", embedding_scale);
    header.add_real(prefix + "residual_scale", residual_scale);
    header.add_real(prefix + "logit_scale", logit_divisor);
  }
  if (experts == 0) return;
  header.add_count(prefix + "expert_count", experts);
  header.add_count(prefix + "expert_used_count", experts_per_token);
  header.add_count(prefix + "expert_feed_forward_length", expert_hidden);
}

}  // namespace moraine
