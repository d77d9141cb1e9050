#include "hub/import/sentence_modules.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"
#include "io/file/file.h"
#include "io/json_field.h"

namespace moraine {
namespace {

constexpr std::string_view kModulesName = "modules.json", kTransformerName = "sentence_bert_config.json",
                           kPromptsName = "config_sentence_transformers.json";

struct PoolingMode {
  std::string_view name;  // as the value of `pooling_mode`
  std::string_view flag;  // in older files
  SentenceModules::Pooling pooling;
};

constexpr auto kPoolingModes = std::to_array<PoolingMode>({
    {"mean", "pooling_mode_mean_tokens", SentenceModules::kMean},
    {"cls", "pooling_mode_cls_token", SentenceModules::kCls},
    {"lasttoken", "pooling_mode_lasttoken", SentenceModules::kLast},
});

// Such as 1_Pooling/config.json.
bool is_pooling_config(std::string_view file) {
  return file.ends_with("_Pooling/config.json") && std::ranges::count(file, '/') == 1;
}

// The file is a bare list, and Field reads only objects.
std::vector<Field> read_module_list(const std::filesystem::path& file) {
  if (std::error_code error; !exists(symlink_status(file, error))) return {};
  const std::string wrapped = R"({"modules":)" + read_text(file, kMiB) + "}";
  return Field::parse(wrapped, quote(file.native()))["modules"].items_or_none();
}

SentenceModules::Pooling read_pooling(const Field& config) {
  std::optional<SentenceModules::Pooling> chosen;
  const auto choose = [&](const Field& field, const PoolingMode* mode) {
    if (mode == kPoolingModes.end()) field.refuse("only mean, cls and lasttoken pooling can be imported");
    if (chosen) field.refuse("several poolings, joined end to end, cannot be imported");
    chosen = mode->pooling;
  };
  if (const Field modes = config["pooling_mode"]) {
    for (const Field& mode : modes.is_list() ? modes.items_or_none() : std::vector{modes}) {
      choose(mode, std::ranges::find(kPoolingModes, mode.text(), &PoolingMode::name));
    }
  } else {
    config.each_member([&](const std::string& key, const Field& flag) {
      if (!key.starts_with("pooling_mode_") || !flag.boolean_or(false)) return;
      choose(flag, std::ranges::find(kPoolingModes, key, &PoolingMode::flag));
    });
  }
  return chosen.value_or(SentenceModules::kMean);
}

}  // namespace

SentenceModules SentenceModules::read(const std::filesystem::path& folder) {
  SentenceModules modules;
  for (const Field& module : read_module_list(folder / kModulesName)) {
    const std::string& type = module["type"].text();
    const bool is_standard = type.starts_with("sentence_transformers.");
    if (is_standard && type.ends_with(".Pooling")) {
      const std::string file = module["path"].text() + "/config.json";
      if (!is_pooling_config(file)) module["path"].refuse("expected a folder such as 1_Pooling");
      modules.pooling = read_pooling(Field::read(folder / file));
    } else if (!is_standard || !(type.ends_with(".Transformer") || type.ends_with(".Normalize"))) {
      module["type"].refuse(
          "only Transformer, Pooling and Normalize can be imported, and without this module the vectors would differ");
    }
  }
  modules.lowers_case = Field::read_if_present(folder / kTransformerName)["do_lower_case"].boolean_or(false);
  const Field prompts = Field::read_if_present(folder / kPromptsName);
  if (const Field name = prompts["default_prompt_name"]) {
    if (const std::string prompt = prompts["prompts"][name.text()].text_or(""); !prompt.empty()) {
      log::warning("GGUF cannot record the default prompt {}: put it before each text yourself", quote(prompt));
    }
  }
  return modules;
}

bool SentenceModules::reads(std::string_view file) {
  return file == kModulesName || file == kTransformerName || file == kPromptsName || is_pooling_config(file);
}

}  // namespace moraine
