#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "core/error.h"
#include "hub/model_source.h"
#include "hub/stored/names.h"
#include "io/config/model_reference.h"

namespace moraine::cli {

void pull_command(const PullOptions& options) {
  const std::filesystem::path model = read_settings(options).model.path;
  std::error_code error;
  const bool is_known = is_model_reference(model.native()) || std::filesystem::exists(model, error) ||
                        hub::find_holding(hub::take_inventory(), model.native()) != nullptr;
  if (!is_known) {
    const std::string advice = hub::advice_for_name(model.native());
    bad_input("{} is not of the form hf:ORG/REPO[:QUANT]{}{}", quote(model.native()), advice.empty() ? "" : "; ",
              advice);
  }
  print(locate_model(model, options.verify ? hub::Refresh::kVerify : hub::Refresh::kIfChanged).native() + "\n");
}

}  // namespace moraine::cli
