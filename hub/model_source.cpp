#include "hub/model_source.h"

#include "core/error.h"
#include "hub/imported_models.h"
#include "hub/local_model.h"
#include "hub/ollama_store.h"
#include "hub/stored/names.h"
#include "io/config/model_reference.h"

namespace moraine {
namespace {

// For a MODEL that is no file: what it stands for as a stored model's name. Empty if it was meant as a path, whose
// opening then says what is wrong.
std::string reference_for_name(const std::filesystem::path& name, hub::Refresh refresh) {
  if (name.is_absolute()) return {};
  const std::vector<hub::Holding> holdings = hub::take_inventory();
  if (const hub::Holding* holding = hub::find_holding(holdings, name.native())) {
    const bool asks_the_hub = refresh != hub::Refresh::kNever && !holding->repository.empty() && !holding->is_partial();
    if (asks_the_hub) return std::string(kHubScheme) + holding->model.name;
    if (holding->is_ready()) return holding->model.reference;
    if (!holding->is_partial()) bad_input("{} cannot be used: {}", quote(holding->model.name), holding->fault);
  }
  std::error_code error;
  const bool is_in_a_folder = name.has_parent_path() && std::filesystem::is_directory(name.parent_path(), error);
  const std::string advice = is_in_a_folder ? "" : hub::advice_for_name(name.native());
  if (advice.empty()) return {};
  bad_input("there is no file {}, and `moraine list` has no such model; {}", quote(name.native()), advice);
}

}  // namespace

std::filesystem::path locate_model(const std::filesystem::path& model, hub::Refresh refresh,
                                   hub::HeaderOnlyFiles* header_only, const hub::HeaderCheck& check) {
  const std::string_view text = model.native();
  if (text.starts_with(kHubScheme))
    return hub::pull(hub::Reference::parse(text.substr(kHubScheme.size())), refresh, header_only, check);
  if (text.starts_with(kOllamaScheme)) return find_ollama_model(text.substr(kOllamaScheme.size()));
  if (std::error_code error; !std::filesystem::exists(std::filesystem::symlink_status(model, error))) {
    const std::string reference = reference_for_name(model, refresh);
    if (!reference.empty() && reference != text) return locate_model(reference, refresh, header_only, check);
  }
  return is_checkpoint(model) ? import_local(model) : find_local_model(model);
}

}  // namespace moraine
