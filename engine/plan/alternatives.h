#pragma once

#include "engine/plan/plan.h"

namespace moraine {

// Adds the notes that offer another setting. Each is planned, so that the note can say what it gains and costs.
void offer_alternatives(Plan& plan, const ModelOutline& model, const Machine& machine, const Config& config);

}  // namespace moraine
