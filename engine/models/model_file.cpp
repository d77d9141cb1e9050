#include "engine/models/model_file.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "engine/encode/encoder_model.h"
#include "engine/models/families.h"
#include "engine/models/ollama_layout.h"
#include "engine/models/unread_keys.h"

namespace moraine {
namespace {

struct Family {
  std::string_view architecture;
  std::unique_ptr<Model> (*make)(ModelBuilder&);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"deepseek2", make_deepseek2},   {"deepseek32", make_deepseek32},
    {"deepseek4", make_deepseek4},   {"deepseek41", make_deepseek41},
    {"gemma3", make_gemma3},         {"gemma4", make_gemma4},
    {"glm-dsa", make_glm_dsa},       {"glm4moe", make_glm4},
    {"glm5-next", make_glm5_next},   {"gpt-oss", make_gpt_oss},
    {"granite", make_granite},       {"granitemoe", make_granite},
    {"inkling2", make_inkling2},     {"inkling2_loop", make_inkling2},
    {"kimi-k3", make_kimi_k3},       {"llama", make_llama},
    {"mimo2", make_mimo2},           {"minimax-m2", make_minimax_m2},
    {"minimax-m3", make_minimax_m3}, {"nemotron_h_moe", make_nemotron_h},
    {"qwen2", make_qwen2},           {"qwen3", make_qwen3},
    {"qwen35", make_qwen35},         {"qwen35moe", make_qwen35},
    {"qwen3moe", make_qwen3},        {"qwen3next", make_qwen3_next},
    {"qwen4exp", make_qwen4exp},     {"step35", make_step35},
});

std::string mtp_tensor_of(const Model& trunk) {
  return fmt::format("blk.{}.nextn.eh_proj.weight", trunk.shape().layers);
}

}  // namespace

ModelFile::ModelFile(const std::filesystem::path& path)
    : files(path), architecture(files.metadata().get<std::string>("general.architecture")), weights(files) {
  refuse_ollama_layout(files, architecture);
  if (is_encoder(files.metadata())) {
    bad_input("{} is an encoder, which embeds or ranks texts and writes none: `moraine serve` serves it",
              quote(files.path().native()));
  }
  const auto* family = std::ranges::find(kFamilies, architecture, &Family::architecture);
  if (family == kFamilies.end()) {
    std::string supported;
    for (const Family& known : kFamilies) supported.append(supported.empty() ? "" : ", ").append(known.architecture);
    bad_input("{}: the architecture {} is not supported (supported: {}, bert, nomic-bert)",
              quote(files.path().native()), quote(architecture), supported);
  }
  check_foreign_keys(files, architecture);
  const Hyperparameters keys(files.metadata(), architecture);
  ModelBuilder builder(keys, weights);
  model = family->make(builder);
  refuse_unread_keys(keys, architecture);
  weights.require_all_used();
}

// Unlike a model's, a block's keys and tensors need not all be used: a poor drafter changes no result.
ModelFile::ModelFile(const std::filesystem::path& path, const ModelFile& trunk)
    : files(path), architecture(files.metadata().get<std::string>("general.architecture")), weights(files) {
  const std::string name = quote(files.path().native());
  if (architecture != trunk.architecture) {
    bad_input("{} is for the architecture {}, and the model's is {}", name, quote(architecture),
              quote(trunk.architecture));
  }
  if (const std::string tensor = mtp_tensor_of(*trunk.model); !weights.has(tensor)) {
    bad_input("{} has no MTP block for this model: tensor {} is missing", name, quote(tensor));
  }
  const Hyperparameters keys(files.metadata(), architecture, /*extends_lists=*/true);
  ModelBuilder builder(keys, weights, trunk.model.get());
  const ModelShape& drafted = trunk.model->shape();
  keys.count("embedding_length", drafted.width, drafted.width);
  model = std::ranges::find(kFamilies, architecture, &Family::architecture)->make(builder);
  const ModelShape::FromTrunk& taken = model->shape().from_trunk;
  if (const int given = taken.is_residual ? drafted.residual_width() : drafted.width; taken.width != given) {
    bad_input("{} takes hidden states of {} values, and the model's have {}", name, taken.width, given);
  }
}

bool ModelFile::has_mtp_block() const { return weights.has(mtp_tensor_of(*model)); }

}  // namespace moraine
