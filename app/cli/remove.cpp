#include <fmt/format.h>

#include <algorithm>

#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "core/ascii.h"
#include "core/log.h"
#include "core/units.h"
#include "engine/kv_root.h"
#include "engine/models/model_file.h"
#include "engine/plan/placement.h"
#include "hub/stored/names.h"
#include "hub/stored/removal.h"
#include "io/config/config_file.h"
#include "io/config/model_reference.h"
#include "tiers/disk/disk_inspect.h"

namespace moraine::cli {
namespace {

namespace fs = std::filesystem;

const hub::Holding& holding_named(const std::vector<hub::Holding>& holdings, const std::string& name) {
  if (const hub::Holding* holding = hub::find_holding(holdings, name)) return *holding;
  if (name.starts_with(kOllamaScheme)) bad_input("{} is in Ollama's folder: `ollama rm` removes it", quote(name));
  const auto similar = std::ranges::find_if(holdings, [&](const hub::Holding& holding) {
    return ascii::lower(holding.model.name).find(ascii::lower(name)) != std::string::npos;
  });
  std::error_code error;
  bad_input("{} is not a model that `moraine list` shows{}", quote(name),
            fs::exists(name, error)     ? ", and your own files are never deleted"
            : similar != holdings.end() ? fmt::format("; did you mean {}?", quote(similar->model.name))
                                        : "");
}

// The KV of one copy of a model is known by its files' headers and inodes, so it is looked up before they go.
struct StoredKv {
  fs::path weights;             // with links resolved
  std::vector<BlockKey> roots;  // one for each kv.type
};

std::vector<BlockKey> kv_roots_of(const fs::path& path) {
  std::vector<BlockKey> roots;
  try {
    const ModelFile file(path);
    const ModelShape& shape = file.model->shape();
    for (const char* type : {"f16", "q8_0"}) {
      const BlockFormat format = format_for(shape, {.kv = {.type = type}});
      roots.push_back(kv_root(model_key(file.files), shape.kv_revision, format));
    }
  } catch (const Error&) {
    return roots;  // A model that cannot run, or not with that type, has no such KV.
  }
  return roots;
}

// Returns the bytes freed. Weights that are still there, under another name or outside the caches, keep their KV.
uint64_t remove_kv(const fs::path& folder, const std::vector<StoredKv>& stored) {
  std::vector<BlockKey> roots;
  for (const StoredKv& kv : stored) {
    if (std::error_code error; !fs::exists(kv.weights, error))
      roots.insert(roots.end(), kv.roots.begin(), kv.roots.end());
  }
  if (roots.empty()) return 0;
  uint64_t bytes = 0;
  try {
    bytes = disk::bytes_of_models(folder, roots);
    if (bytes > 0) disk::remove_models(folder, roots);
    return bytes;
  } catch (const Error& error) {
    log::warning("{} is left as it is, because {}",
                 bytes > 0 ? fmt::format("the model's KV ({})", format_bytes(bytes)) : "any KV of the model's",
                 error.what());
    return 0;
  }
}

void mention_partial_downloads(const std::vector<hub::Holding>& holdings,
                               const std::vector<const hub::Holding*>& gone) {
  for (const hub::Holding& holding : holdings) {
    if (!holding.is_partial() || std::ranges::count(gone, holding.repository, &hub::Holding::repository) == 0) continue;
    if (const uint64_t bytes = hub::bytes_behind(holding.files); bytes > 0) {
      log::info("a partial download of {} is left, since it may be of another quant: `moraine remove {}` frees it",
                format_bytes(bytes), holding.model.name);
    }
  }
}

}  // namespace

void remove_command(const RemoveOptions& options) {
  const fs::path kv_folder = load_config(options.config_file, options.settings).kv.dir;
  const std::vector<hub::Holding> holdings = hub::take_inventory();
  std::vector<const hub::Holding*> chosen;
  const auto choose = [&](const hub::Holding* holding) {
    if (std::ranges::count(chosen, holding) == 0) chosen.push_back(holding);
  };
  for (const std::string& name : options.models) {
    const hub::Holding& named = holding_named(holdings, name);
    choose(&named);
    // A name with no quant stands for the whole repository, and so for its partial downloads too.
    for (const hub::Holding& other : holdings) {
      const bool is_named = name == other.repository || name == std::string(kHubScheme) + other.repository;
      if (other.is_partial() && is_named) choose(&other);
    }
  }
  hub::Removal removal(holdings, chosen);

  log::set_level(log::Level::kError);  // A model's warnings are for when it is run.
  std::vector<StoredKv> stored;
  for (const hub::Holding* holding : chosen) {
    for (const fs::path& path : holding->revisions) stored.push_back({hub::chain_of(path).back(), kv_roots_of(path)});
  }
  log::set_level(log::Level::kInfo);

  const uint64_t file_bytes = removal.carry_out();
  const uint64_t kv_bytes = remove_kv(kv_folder, stored);
  for (const fs::path& path : removal.outside())
    log::info("{} is outside the caches, and is left", quote(path.native()));
  mention_partial_downloads(holdings, chosen);
  for (const hub::Holding* holding : chosen) print(fmt::format("removed {}\n", holding->model.name));
  print(fmt::format("freed {}{}\n", format_bytes(file_bytes + kv_bytes),
                    kv_bytes > 0 ? fmt::format(", of which {} was KV", format_bytes(kv_bytes)) : ""));
}

}  // namespace moraine::cli
