#pragma once

#include <deque>

#include "engine/plan/machine.h"
#include "hub/huggingface/header_only_files.h"
#include "io/json.h"

namespace moraine::cli {

// What the further models of [models] mean for the main model's plan, as `serve` would find it.
struct PlannedCompany {
  // `config` becomes the main model's. `machine` is none for this one.
  PlannedCompany(Config& config, const std::optional<Machine>& machine);

  Company company;
  Json models = Json::array();  // for --json
  std::string text;

 private:
  std::deque<hub::HeaderOnlyFiles> headers_;
};

}  // namespace moraine::cli
