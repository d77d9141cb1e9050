#pragma once

#include "engine/devices.h"
#include "engine/plan/plan.h"

namespace moraine {

// Thrown while loading when the disk tier cannot be opened.
class DiskUnusable : public Error {
 public:
  explicit DiskUnusable(const std::string& cause) : Error(Fault::kDoesNotFit, cause) {}
};

// One for each partition.
using KeptCopies = std::vector<KeptCopy>;

// A plan whose GPUs are all open, so that their free memory and their faults are known. A card that the plan does not
// need stays closed, unless the model fits only if that card is better than it seems. `open` works as Devices::open
// does on `machine`. Throws as make_plan does.
Plan plan_with_open_gpus(const ModelOutline& model, const Machine& machine, const Config& config,
                         const std::function<bool(int number)>& open);

// plan_with_open_gpus() for this machine and its real GPUs.
Plan plan_here(const ModelOutline& model, Devices& devices, const Config& config);

// Makes a plan, logs it and calls `load`, which leaves nothing behind if it throws. Free memory is a racy figure, so if
// a reservation fails this says so and starts again with a smaller plan; after DiskUnusable, with no disk tier. Throws
// DoesNotFit once no plan is left. Experts that `load` leaves in its KeptCopies are not read again for the next plan.
void plan_and_load(const ModelOutline& model, Devices& devices, Config config,
                   const std::function<void(const Plan&, KeptCopies&)>& load);

}  // namespace moraine
