#include "hub/stored_models.h"

#include "hub/stored/inventory.h"

namespace moraine::hub {

std::vector<StoredModel> stored_models(const RunCheck& check) {
  std::vector<StoredModel> models;
  for (Holding& holding : take_inventory(check)) {
    if (holding.is_ready()) models.push_back(std::move(holding.model));
  }
  return models;
}

}  // namespace moraine::hub
