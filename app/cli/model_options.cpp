#include "app/cli/model_options.h"

#include "core/error.h"
#include "core/log.h"
#include "engine/encode/encoder_hosting.h"
#include "engine/loading.h"
#include "engine/model_text.h"
#include "hub/model_source.h"
#include "io/config/config_file.h"

namespace moraine::cli {
namespace {

// Makes the checks that an Engine makes before it reads weights.
void require_loadable(const std::filesystem::path& headers, const Config& config) {
  try {
    if (is_encoder(headers)) {
      const EncoderHosting encoder(Config{.model = {.path = headers}});
      return;
    }
    const ModelFile file(headers);
    std::error_code ignored;
    const bool can_be_read_twice = std::filesystem::is_regular_file(config.model.chat_template, ignored);
    const ModelText text(file, can_be_read_twice ? config.model.chat_template : std::filesystem::path());
    Devices devices(config, scope_of(file, config));
    plan_here(outline_of(file), devices, config);
  } catch (const Error& error) {
    fail(error.fault(), "the weights were not downloaded (`moraine pull` gets them regardless): {}", error.what());
  }
}

}  // namespace

Config read_any_settings(const ModelOptions& options) {
  Config config = load_config(options.config_file, options.settings);
  if (!options.model.empty()) config.model.path = options.model;
  return config;
}

void require_model(const Config& config) {
  if (config.model.path.empty()) bad_input("no model: give MODEL, or set model.path");
}

Config read_settings(const ModelOptions& options) {
  Config config = read_any_settings(options);
  require_model(config);
  return config;
}

// A sidecar is no model, so a file is taken as it is.
void locate_drafter(Config& config, hub::HeaderOnlyFiles* header_only) {
  std::filesystem::path& path = config.speculation.model;
  std::error_code ignored;
  if (path.empty() || !config.speculation.may_use_model() || std::filesystem::is_regular_file(path, ignored)) return;
  try {
    path = locate_model(path, hub::Refresh::kNever, header_only);
  } catch (const Error& error) {
    fail(error.fault(), "speculation.model: {}", error.what());
  }
}

void locate_for_loading(Config& config) {
  locate_drafter(config, nullptr);
  config.model.path = locate_model(config.model.path, hub::Refresh::kNever, nullptr,
                                   [&](const std::filesystem::path& headers) { require_loadable(headers, config); });
}

void locate_further_models(Config& config) {
  for (Config::Further& further : config.models) {
    try {
      further.model.path = locate_model(further.model.path);
    } catch (const Error& error) {
      log::warning("models.{}.path: {}", further.key, error.what());
    }
  }
}

Config load(const ModelOptions& options) {
  Config config = read_settings(options);
  locate_for_loading(config);
  return config;
}

}  // namespace moraine::cli
