#pragma once

#include <string>
#include <vector>

#include "hub/huggingface/header_only_files.h"
#include "io/config/config.h"

namespace moraine::cli {

struct ConfigOptions {
  std::string config_file;
  std::vector<std::string> settings;
};

// What every command that takes a model takes.
struct ModelOptions : ConfigOptions {
  std::string model;
};

// The configuration, whose model.path is MODEL if that was given.
Config read_settings(const ModelOptions& options);
// The two halves of that: the second refuses an empty model.path.
Config read_any_settings(const ModelOptions& options);
void require_model(const Config& config);

// Makes speculation.model ready to open, if it is to be used. `header_only` is as for locate_model().
void locate_drafter(Config& config, hub::HeaderOnlyFiles* header_only);

// Makes that and model.path ready to open: the model is downloaded and imported if it has to be. One that would not
// load, or not fit this machine, is refused from its headers before its weights are downloaded.
void locate_for_loading(Config& config);

// Does that for each of [models]. One that cannot be had gets a warning, and then fails to open.
void locate_further_models(Config& config);

// read_settings(), and then locate_for_loading().
Config load(const ModelOptions& options);

}  // namespace moraine::cli
