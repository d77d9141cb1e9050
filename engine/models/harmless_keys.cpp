// The keys that converters write and that a family may leave unread. A key belongs here only with a reason why it
// cannot change a text's logits. Where that holds at one value alone, the row gives the value.
#include "engine/models/harmless_keys.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>

#include "core/ascii.h"

namespace moraine {
namespace {

// Harmless at any value.
struct Descriptive {
  std::string_view key;            // one that ends in a dot stands for all keys with that prefix
  std::string_view architectures;  // separated by spaces; empty for all
};

constexpr auto kDescriptive = std::to_array<Descriptive>({
    // Sizes that the tensors' shapes repeat, or of layers that this file has none of. A tensor of the wrong shape, and
    // one that is left unused, are refused.
    {"vocab_size"},
    {"embedding_length_out"},
    {"feed_forward_length"},
    {"expert_feed_forward_length"},
    {"expert_shared_feed_forward_length"},
    {"expert_shared_count", "deepseek2 deepseek32 glm-dsa glm5-next glm4moe"},
    {"expert_used_count"},
    {"leading_dense_block_count"},
    {"moe_every_n_layers", "step35"},
    {"attention.head_count_kv"},
    {"attention.key_length", "deepseek2 deepseek32 glm-dsa glm5-next kimi-k3"},
    {"attention.value_length",
     "deepseek2 deepseek32 glm-dsa glm5-next kimi-k3 deepseek4 deepseek41 qwen35 qwen35moe qwen3next"},
    {"attention.q_lora_rank", "deepseek2"},
    {"attention.indexer.head_count", "deepseek4 deepseek41 qwen4exp"},
    {"attention.indexer.key_length", "deepseek4 deepseek41 qwen4exp"},
    {"attention.indexer.top_k", "deepseek4 deepseek41 qwen4exp"},
    {"attention.relative_extent", "inkling2 inkling2_loop"},
    {"attention.log_scale_alpha", "inkling2 inkling2_loop"},
    {"attention.log_scale_floor", "inkling2 inkling2_loop"},
    {"loop.gate_rank", "inkling2_loop"},
    // Granite 4 models without Mamba layers keep the sizes of their hybrid siblings.
    {"ssm.conv_kernel", "granite granitemoe"},
    {"ssm.group_count", "granite granitemoe"},
    {"ssm.inner_size", "granite granitemoe"},
    {"ssm.state_size", "granite granitemoe"},
    {"ssm.time_step_rank", "granite granitemoe"},

    // Parameters of a feature that another key turns on. They are read whenever that key does.
    {"rope.scaling.factor"},
    {"rope.scale_linear"},
    {"rope.scaling.original_context_length"},
    {"rope.scaling.yarn_beta_fast"},
    {"rope.scaling.yarn_beta_slow"},
    {"rope.scaling.yarn_truncate"},
    {"attention.temperature_length"},
    {"attention.sliding_window_pattern", "gemma3"},
    {"expert_group_used_count"},
    {"attention.indexer.candidate_block_size", "deepseek41"},
    {"attention.indexer.candidate_top_k_blocks", "deepseek41"},

    // Copied from the configurations of models that have no RoPE.
    {"rope.dimension_count", "nemotron_h_moe"},
    {"rope.freq_base", "kimi-k3 nemotron_h_moe"},

    // Only for images. For text, the positions of all M-RoPE sections are the same.
    {"vision."},
    {"mm."},
    {"image_token_id"},
    {"ple.image_token_id"},
    {"vision_start_token_id"},
    {"vision_end_token_id"},
    {"deepstack_mapping"},
    {"n_deepstack_layers"},
    {"mrope_sections"},
    {"rope.dimension_sections"},
    {"rope.mrope_interleaved"},
    {"rope.mrope_section"},
    {"rope.section_order"},

    // Copied from a configuration, and read where a family has a LayerNorm.
    {"attention.layer_norm_epsilon"},
    // Notes on how the model was made.
    {"loop.varying"},  // whether training varied the passes; loop.count says how many are run
    {"rope.scaling.finetuned"},
    {"tensor_data_layout"},
    {"classifier.output_labels", "bert"},
});

// Harmless at the value that asks for what the family does anyway. A list must have that value throughout.
struct Neutral {
  std::string_view key;
  double value;
  bool zero_means_unset = false;
};

constexpr auto kNeutral = std::to_array<Neutral>({
    {"attention.causal", 1},
    {"attention.clamp_kqv", 0},
    {"attention.max_alibi_bias", 0},
    {"attention.rope_pattern", 1},
    {"attention.scale", 0},
    {"attention.sliding_window", 0},
    {"attention.temperature_scale", 0},
    {"attn_logit_softcapping", 0},
    {"classifier_free_guidance", 0},
    {.key = "embedding_scale", .value = 1, .zero_means_unset = true},
    {.key = "expert_gating_func", .value = 1, .zero_means_unset = true},
    {.key = "expert_group_count", .value = 1, .zero_means_unset = true},
    {"expert_shared_count", 0},
    {"expert_weights_norm", 1},
    {.key = "expert_weights_scale", .value = 1, .zero_means_unset = true},
    {"final_logit_softcapping", 0},
    {"hash_layer_count", 0},
    {.key = "logit_scale", .value = 1, .zero_means_unset = true},
    {"norm_top_k_prob", 1},
    {.key = "residual_scale", .value = 1, .zero_means_unset = true},
    {"rope.scaling.extrapolation_factor", 1},
    {.key = "rope.scaling.yarn_attn_factor", .value = 1, .zero_means_unset = true},
    {"rope.scaling.yarn_ext_factor", 1},
    {"rope.scaling.yarn_log_multiplier", 0},
    {"router_logit_softcapping", 0},
    {"swiglu_clamp", 0},
    {"swiglu_clamp_exp", 0},
    {"swiglu_clamp_shexp", 0},
    {"use_parallel_residual", 0},
});

// Harmless where it repeats a key that is read.
struct Repeat {
  std::string_view key;
  std::string_view original;
};

constexpr auto kRepeats = std::to_array<Repeat>({
    {"attention.head_dim", "attention.key_length"},
    {"attention.key_length_swa", "attention.key_length"},
    {"attention.value_length_swa", "attention.value_length"},
    {"rope.dimension_count_swa", "rope.dimension_count"},
    {"rope.freq_base_swa", "rope.freq_base"},
    {"rope.freq_base_swa", "rope.local.freq_base"},
    {"rope.freq_base_swa", "attention.compress_rope_freq_base"},  // as early DeepSeek V4 converters spell it
});

bool is_descriptive(std::string_view architecture, std::string_view key) {
  return std::ranges::any_of(kDescriptive, [&](const Descriptive& row) {
    const bool matches = row.key.ends_with('.') ? key.starts_with(row.key) : key == row.key;
    if (!matches) return false;
    return row.architectures.empty() || std::ranges::count(ascii::split(row.architectures, ' '), architecture) > 0;
  });
}

// A number or a boolean, or the one number that fills a list. Empty for anything else, and for null.
std::optional<double> number_in(const Metadata::Value* stored) {
  if (stored == nullptr) return std::nullopt;
  const auto number = []<class T>(const T& value) -> std::optional<double> {
    if constexpr (std::is_arithmetic_v<T>) {
      return static_cast<double>(value);
    } else if constexpr (std::is_same_v<T, std::vector<int64_t>> || std::is_same_v<T, std::vector<double>>) {
      if (value.empty() || std::ranges::count(value, value.front()) != std::ssize(value)) return std::nullopt;
      return static_cast<double>(value.front());
    } else {
      return std::nullopt;
    }
  };
  return std::visit(number, *stored);
}

}  // namespace

KeyVerdict judge_unread_key(const Metadata& metadata, std::string_view architecture, std::string_view key) {
  if (is_descriptive(architecture, key)) return {.harmless = true};
  const auto find = [&](std::string_view name) { return metadata.find_any(fmt::format("{}.{}", architecture, name)); };
  const std::optional<double> value = number_in(find(key));

  const bool is_window = key == "attention.sliding_window";
  if (is_window && value && value >= number_in(find("context_length"))) return {.harmless = true};  // It hides nothing.

  if (const auto* row = std::ranges::find(kNeutral, key, &Neutral::key); row != kNeutral.end()) {
    if (value == row->value || (row->zero_means_unset && value == 0)) return {.harmless = true};
    const bool is_flag = std::holds_alternative<bool>(*find(key));
    return {.expected = describe(is_flag ? Metadata::Value(row->value != 0) : Metadata::Value(row->value))};
  }

  KeyVerdict verdict;
  for (const Repeat& row : kRepeats) {
    const Metadata::Value* original = row.key == key ? find(row.original) : nullptr;
    if (original == nullptr) continue;
    if (value && value == number_in(original)) return {.harmless = true};
    verdict.expected = describe(*original);
  }
  return verdict;
}

}  // namespace moraine
