#include "app/cli/plan_company.h"

#include "app/cli/wrap.h"
#include "app/serving/lineup.h"
#include "core/units.h"
#include "engine/devices.h"
#include "hub/model_source.h"

namespace moraine::cli {

PlannedCompany::PlannedCompany(Config& config, const std::optional<Machine>& machine) {
  if (config.models.empty()) return;
  for (Config::Further& further : config.models) {
    try {
      further.model.path = locate_model(further.model.path, hub::Refresh::kNever, &headers_.emplace_back());
    } catch (const Error& error) {
      fail(error.fault(), "models.{}.path: {}", further.key, error.what());
    }
  }
  const auto runtime = std::make_shared<Runtime>(config);
  serving::Lineup lineup(config, runtime, {});
  const Machine whole = machine ? *machine : Devices(config, {}, {}, runtime).machine();
  lineup.plan_together(whole);

  for (serving::ServedModel* model : lineup.all()) {
    if (model == lineup.main()) continue;
    const Footprint room = model->room.value_or(Footprint());
    const bool fits = model->room || serving::fitter_for(model->open()->engine, whole, model->most_kv_tokens)({});
    company.taken += room;
    models.push_back({{"name", model->name()},
                      {"fits", fits},
                      {"stays_loaded", model->room.has_value()},
                      {"ram", room.host},
                      {"vram", room.vram()}});
    const std::string vram = room.vram() > 0 ? format_bytes(room.vram()) + " of VRAM and " : "";
    const char* where = vram.empty() && !whole.gpus.empty() ? " on the CPU" : "";
    text += wrap("Beside   ",
                 quote(model->name()) + (model->room ? fmt::format(" stays loaded{}, in a further {}{} of RAM", where,
                                                                   vram, format_bytes(room.host))
                                         : fits      ? " is loaded when it is asked for, and others then give way"
                                                : " does not fit even alone: `moraine plan` with its file says why"));
  }
  config = lineup.main()->config();
}

}  // namespace moraine::cli
