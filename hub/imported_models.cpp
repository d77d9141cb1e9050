#include "hub/imported_models.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "core/log.h"
#include "hub/import/importer.h"
#include "io/file/cache_files.h"
#include "io/file/file.h"
#include "io/file/user_folders.h"
#include "io/gguf/sidecars.h"

namespace moraine {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> entries(fs::directory_iterator(folder, error), fs::directory_iterator{});
  std::ranges::sort(entries);
  return entries;
}

std::vector<fs::path> sources_in(const fs::path& folder) {
  std::vector<fs::path> files = entries_of(folder);
  std::erase_if(files, [](const fs::path& file) { return !is_needed_for_import(file.filename().native()); });
  for (const fs::path& entry : entries_of(folder)) {
    const fs::path pooling = entry.filename() / "config.json";
    if (std::error_code error; is_needed_for_import(pooling.native()) && fs::exists(folder / pooling, error)) {
      files.push_back(folder / pooling);
    }
  }
  return files;
}

// A snapshot in the hub's cache is named by its commit, and the folder two above it by the model.
std::string name_of(const fs::path& folder) {
  const std::string above = folder.parent_path().parent_path().filename();
  const bool snapshot = folder.parent_path().filename() == "snapshots" && above.starts_with("models--");
  return snapshot ? above.substr(above.rfind("--") + 2) : folder.filename().native();
}

// A user's own checkpoint may be closed to others, and then its copy must be too. A failure shows in the import.
void make_private(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  fs::permissions(folder, fs::perms::owner_all, error);
}

}  // namespace

fs::path imports_root() { return cache_folder() / "imported"; }

std::string origin_of_folder(const fs::path& folder) {
  return std::string(kFolderOrigin) + hashed_name(folder.native());
}

ImportedModel::ImportedModel(const std::string& origin, const std::string& version, std::string name)
    : name_(std::move(name)), folder_(imports_root() / origin / version) {}

fs::path ImportedModel::path_at(DType type) const {
  return folder_ / fmt::format("{}-{}.gguf", name_, info(type).name);
}

DType ImportedModel::type() const {
  std::error_code error;
  return fs::is_regular_file(path_at(DType::kF16), error) ? DType::kF16 : DType::kQ8_0;
}

bool ImportedModel::exists() const {
  std::error_code error;
  return fs::is_regular_file(path(), error);
}

SpaceNeed ImportedModel::space_for(uint64_t safetensors_bytes) const {
  return {cache_folder(), exists() ? 0 : imported_size_bound(safetensors_bytes), "set XDG_CACHE_HOME"};
}

fs::path ImportedModel::make_from(const fs::path& folder) const {
  if (exists()) {
    bring_up_to_date(folder);
    return path();
  }
  check_importable(folder / "config.json");
  const OpenFile lock = lock_file(folder_ / "lock", "importing " + quote(name_));
  if (!exists()) import_from(folder);
  return path();
}

// An empty file, which says that the import is what this importer would write.
fs::path ImportedModel::stamp() const { return folder_ / fmt::format("revision-{}", kImporterRevision); }

void ImportedModel::import_from(const fs::path& folder) const {
  uint64_t bytes = 0;
  for (const fs::path& file : sources_in(folder)) bytes += is_safetensors(file) ? File(file).size() : 0;
  require_space({space_for(bytes)});
  const DType type = default_import_type(folder);
  log::info("importing {} at {}, once, to {}", quote(name_), info(type).name, quote(path_at(type).native()));
  import_to_gguf(folder, path_at(type), name_);
  try_replace_text(stamp(), "");
}

void ImportedModel::bring_up_to_date(const fs::path& folder) const {
  std::error_code error;
  if (fs::exists(stamp(), error) || !is_checkpoint(folder)) return;
  try {
    const OpenFile lock = lock_file(folder_ / "lock", "importing " + quote(name_));
    if (has_current_header(folder, path(), name_)) {
      try_replace_text(stamp(), "");
      return;
    }
    log::info("the import of {} by an older Moraine lacks some of the checkpoint's settings", quote(name_));
    import_from(folder);
  } catch (const Error& failure) {
    log::warning("using the import of {} by an older Moraine, which may lack some of the checkpoint's settings: {}",
                 quote(name_), failure.what());
  }
}

bool is_safetensors(const fs::path& file) { return file.extension() == ".safetensors"; }

bool is_checkpoint(const fs::path& folder) {
  const std::vector<fs::path> files = entries_of(folder);
  const auto is_gguf_model = [](const fs::path& file) {
    if (ascii::lower(file.extension().native()) != ".gguf") return false;
    const auto hint = hint_in_name(file.filename());
    return !hint || (!hint->is_certain && kind_of_file(file).value_or(GgufKind::kModel) == GgufKind::kModel);
  };
  return std::ranges::count(files, folder / "config.json") > 0 && std::ranges::any_of(files, is_safetensors) &&
         std::ranges::none_of(files, is_gguf_model);
}

fs::path import_local(const fs::path& folder) {
  const fs::path real = fs::canonical(folder);
  std::string state;
  for (const fs::path& file : sources_in(real)) {
    state += fmt::format("{} {}\n", file.filename().native(), fmt::join(File(file).identity(), " "));
  }
  const ImportedModel model(origin_of_folder(real), hashed_name(state), name_of(real));
  if (!model.exists()) make_private(model.path().parent_path().parent_path());
  const fs::path version = model.make_from(real).parent_path();
  for (const fs::path& other : entries_of(version.parent_path())) {
    if (std::error_code ignored; other != version) fs::remove_all(other, ignored);
  }
  return model.path();
}

}  // namespace moraine
