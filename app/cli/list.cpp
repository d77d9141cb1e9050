#include <iostream>

#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "app/cli/runnable.h"
#include "app/cli/table.h"
#include "app/timestamp.h"
#include "core/log.h"
#include "core/units.h"
#include "hub/stored/inventory.h"
#include "io/json.h"

namespace moraine::cli {
namespace {

Json inventory_as_json(const std::vector<hub::Holding>& holdings) {
  Json models = Json::array(), unusable = Json::array();
  for (const hub::Holding& holding : holdings) {
    const hub::StoredModel& model = holding.model;
    if (holding.is_ready()) {
      models.push_back({{"name", model.name},
                        {"reference", model.reference},
                        {"path", model.path.native()},
                        {"bytes", model.bytes},
                        {"modified", format_timestamp(model.modified)}});
    } else {
      unusable.push_back({{"name", model.name}, {"bytes", model.bytes}, {"reason", holding.fault}});
    }
  }
  return {{"models", models}, {"unusable", unusable}};
}

// A fault's gist, without the long path before it and the list of alternatives after it.
std::string gist_of(std::string fault) {
  if (const size_t end = fault.find("': "); fault.starts_with('\'') && end != std::string::npos)
    fault.erase(0, end + 3);
  return fault.substr(0, fault.find(" (supported: "));
}

}  // namespace

// Standard output has the models alone, so that a script can take the first column.
void list_command(const ListOptions& options) {
  log::set_level(log::Level::kError);  // A model's warnings are for when it is run.
  const std::vector<hub::Holding> holdings = hub::take_inventory(check_runnable);
  if (options.json) return print(to_text(inventory_as_json(holdings), 2) + "\n");

  std::vector<TableRow> models{{"NAME", "SIZE", "MODIFIED"}}, unusable;
  for (const hub::Holding& holding : holdings) {
    const hub::StoredModel& model = holding.model;
    if (holding.is_ready()) {
      const std::string time = format_timestamp(model.modified);
      models.push_back({model.name, format_bytes(model.bytes), time.substr(0, time.find('T'))});
    } else {
      unusable.push_back({model.name, format_bytes(model.bytes), gist_of(holding.fault)});
    }
  }
  print(as_columns(models));
  if (models.size() == 1) std::cerr << "There are no models yet. `moraine pull hf:ORG/REPO[:QUANT]` downloads one.\n";
  if (!unusable.empty()) {
    std::cerr << "\nThese are incomplete or cannot be run. `moraine remove NAME` frees their space.\n"
              << as_columns(unusable);
  }
}

}  // namespace moraine::cli
