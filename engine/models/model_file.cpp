#include "engine/models/model_file.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "engine/models/families.h"
#include "engine/models/ollama_layout.h"
#include "engine/models/unread_keys.h"

namespace moraine {
namespace {

struct Family {
  std::string_view architecture;
  std::unique_ptr<Model> (*make)(ModelBuilder&);
};

constexpr std::array kFamilies = {
    Family{"deepseek2", make_deepseek2}, Family{"deepseek4", make_deepseek4}, Family{"gemma3", make_gemma3},
    Family{"glm4moe", make_glm4},        Family{"gpt-oss", make_gpt_oss},     Family{"granite", make_granite},
    Family{"granitemoe", make_granite},  Family{"llama", make_llama},         Family{"qwen3", make_qwen3},
    Family{"qwen35moe", make_qwen35},    Family{"qwen3moe", make_qwen3},      Family{"qwen3next", make_qwen3_next},
};

}  // namespace

ModelFile::ModelFile(const std::filesystem::path& path)
    : files(path), architecture(files.metadata().get<std::string>("general.architecture")), weights(files) {
  refuse_ollama_layout(files, architecture);
  const auto* family = std::ranges::find(kFamilies, architecture, &Family::architecture);
  if (family == kFamilies.end()) {
    std::string supported;
    for (const Family& known : kFamilies) supported.append(supported.empty() ? "" : ", ").append(known.architecture);
    bad_input("{}: the architecture {} is not supported (supported: {})", quote(files.path().native()),
              quote(architecture), supported);
  }
  check_foreign_keys(files, architecture);
  const Hyperparameters keys(files.metadata(), architecture);
  ModelBuilder builder(keys, weights);
  model = family->make(builder);
  refuse_unread_keys(keys, architecture);
  weights.require_all_used();
}

}  // namespace moraine
