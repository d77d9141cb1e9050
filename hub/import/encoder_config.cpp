#include "hub/import/encoder_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/check.h"
#include "hub/import/checkpoint_config.h"

namespace moraine {
namespace {

struct EncoderType {
  std::string_view model_type;
  std::string_view class_prefix;
  EncoderConfig::Family family;
};

constexpr auto kEncoderTypes = std::to_array<EncoderType>({
    {"bert", "Bert", EncoderConfig::Family::kBert},
    {"nomic_bert", "NomicBert", EncoderConfig::Family::kNomic},
    {"xlm-roberta", "XLMRoberta", EncoderConfig::Family::kXlmRoberta},
});

const EncoderType* find_encoder_type(const Field& config) {
  const auto* type = std::ranges::find(kEncoderTypes, config["model_type"].text_or(""), &EncoderType::model_type);
  return type == kEncoderTypes.end() ? nullptr : type;
}

// A head for training is left out of the import, and one for any other task is refused.
bool has_classifier(const Field& config, const EncoderType& type) {
  const auto named = [&](std::string_view head) { return fmt::format("{}{}", type.class_prefix, head); };
  const std::string classifier = named("ForSequenceClassification");
  std::vector<std::string> known = {named("Model"), named("ForMaskedLM"), named("ForPreTraining")};
  if (type.family != EncoderConfig::Family::kNomic) known.push_back(classifier);
  bool found = false;
  for (const Field& name : config["architectures"].items_or_none()) {
    if (std::ranges::count(known, name.text()) == 0) {
      name.refuse(fmt::format("only {} can be imported", fmt::join(known, ", ")));
    }
    found |= name.is(classifier);
  }
  return found;
}

std::string only_label(const Field& config) {
  constexpr int64_t kDefaultLabels = 2;  // transformers'
  const Field names = config["id2label"];
  const int64_t labels =
      names ? std::ssize(names.object()) : config["num_labels"].integer64(0, INT32_MAX, kDefaultLabels);
  if (labels != 1) {
    names.or_else(config["num_labels"])
        .refuse(fmt::format("a classifier with {} labels cannot be imported, only a reranker with one", labels));
  }
  return names["0"].text_or("LABEL_0");
}

void require_flag(const Field& flag, bool wanted) {
  if (flag.boolean_or(wanted) != wanted) flag.refuse(fmt::format("only {} can be imported", wanted));
}

// The first of `names` is the default.
void require_one_of(const Field& field, std::initializer_list<std::string_view> names) {
  if (std::ranges::count(names, field.text_or(*names.begin())) == 0) {
    field.refuse(fmt::format("only {} can be imported", fmt::join(names, ", ")));
  }
}

void refuse_bert_variants(const Field& config) {
  require_one_of(config["position_embedding_type"], {"absolute"});
  require_one_of(config["hidden_act"], {"gelu", "gelu_new", "gelu_pytorch_tanh"});
  if (const Field code =
          config["auto_map"]["AutoModel"].or_else(config["auto_map"]["AutoModelForSequenceClassification"])) {
    code.refuse("a model that brings its own code cannot be imported");
  }
}

// Nomic's own code and transformers' have different names for most keys, and a file may have either set or both.
void refuse_nomic_variants(const Field& config) {
  if (const Field every = config["moe_every_n_layers"]; every.integer64(0, INT64_MAX, 0) > 0) {
    every.refuse("a Nomic BERT with a mixture of experts cannot be imported, only a dense one");
  }
  require_one_of(config["activation_function"], {"swiglu"});
  require_one_of(config["hidden_act"], {"silu", "swish"});
  for (const char* key : {"causal", "prenorm", "parallel_block", "use_rms_norm", "qkv_proj_bias", "mlp_fc1_bias",
                          "mlp_fc2_bias", "rotary_emb_interleaved"}) {
    require_flag(config[key], false);
  }
  if (const Field part = config["rotary_emb_fraction"]; part.positive(1) != 1) part.refuse("only 1 can be imported");
  if (const Field base = config["rotary_emb_scale_base"]) base.refuse("xPos cannot be imported");
  // Dynamic scaling starts beyond the trained length, where the imported context ends.
  require_one_of(config["rope_parameters"]["rope_type"], {"default", "dynamic"});
}

int64_t nomic_context(const Field& config) {
  constexpr int64_t kUsual = 2048;
  const int64_t positions =
      config["max_position_embeddings"].or_else(config["n_positions"]).integer64(2, INT32_MAX, kUsual);
  return std::min(positions,
                  config["max_trained_positions"].integer64(2, INT32_MAX, config["n_positions"] ? kUsual : positions));
}

}  // namespace

std::string EncoderConfig::model_types() {
  std::string names;
  for (const EncoderType& type : kEncoderTypes) names.append(names.empty() ? "" : ", ").append(type.model_type);
  return names;
}

bool EncoderConfig::is_encoder(const Field& config) { return find_encoder_type(config) != nullptr; }

EncoderConfig::EncoderConfig(const Field& config) {
  const EncoderType* type = find_encoder_type(config);
  MORAINE_CHECK(type != nullptr, "config.json is not an encoder's");
  family = type->family;
  refuse_quantised(config);
  require_flag(config["is_decoder"], false);
  if (family == Family::kNomic) {
    refuse_nomic_variants(config);
  } else {
    refuse_bert_variants(config);
  }
  if (has_classifier(config, *type)) label = only_label(config);

  const auto either = [&](const char* usual, const char* nomic) { return config[usual].or_else(config[nomic]); };
  const Field head_count = either("num_attention_heads", "n_head");
  layers = either("num_hidden_layers", "n_layer").integer64(1, kMostCount);
  width = either("hidden_size", "n_embd").integer64(1, kWidest);
  heads = head_count.integer64(1, kMostCount);
  if (width % heads != 0) head_count.refuse(fmt::format("expected a divisor of {}", width));
  hidden = either("intermediate_size", "n_inner").integer64(1, kWidest);
  vocabulary = config["vocab_size"].integer64(1, kMostTokens);
  token_types = config["type_vocab_size"].integer64(1, kMostCount, 2);
  epsilon = either("layer_norm_eps", "layer_norm_epsilon").positive(1e-12);
  if (family == Family::kNomic) {
    if (width / heads % 2 != 0) head_count.refuse(fmt::format("heads of {} have no RoPE", width / heads));
    context = nomic_context(config);
    rope_base = config["rope_parameters"]["rope_theta"].or_else(either("rope_theta", "rotary_emb_base")).positive(1000);
    return;
  }
  // RoBERTa numbers its positions from the one after the padding token's id.
  if (family == Family::kXlmRoberta) first_position = config["pad_token_id"].integer64(0, vocabulary - 1, 1) + 1;
  context = config["max_position_embeddings"].integer64(first_position + 2, INT32_MAX) - first_position;
}

void EncoderConfig::describe(GgufHeader& header) const {
  const std::string prefix = fmt::format("{}.", architecture());
  header.add_count(prefix + "block_count", layers);
  header.add_count(prefix + "context_length", context);
  header.add_count(prefix + "embedding_length", width);
  header.add_count(prefix + "feed_forward_length", hidden);
  header.add_count(prefix + "attention.head_count", heads);
  header.add_real(prefix + "attention.layer_norm_epsilon", epsilon);
  header.add_flag(prefix + "attention.causal", false);
  if (family == Family::kNomic) header.add_real(prefix + "rope.freq_base", rope_base);
  if (label) header.add_list(prefix + "classifier.output_labels", std::vector{*label});
}

}  // namespace moraine
