#pragma once

#include "engine/plan/layouts.h"

namespace moraine::cli {

// A plan for a person to read: a table, a bar for each tier, the speeds and the notes.
std::string plan_table(const ModelFile& file, const PlanInputs& inputs, const Plan& plan);

}  // namespace moraine::cli
