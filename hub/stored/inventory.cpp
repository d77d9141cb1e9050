#include "hub/stored/inventory.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <regex>
#include <set>

#include "core/ascii.h"
#include "core/error.h"
#include "hub/huggingface/cache.h"
#include "hub/huggingface/catalog.h"
#include "hub/huggingface/settings.h"
#include "hub/import/importer.h"
#include "hub/imported_models.h"
#include "io/config/model_reference.h"
#include "io/gguf/model_files.h"

namespace moraine::hub {
namespace {

namespace fs = std::filesystem;

void append(Paths& paths, const Paths& more) { paths.insert(paths.end(), more.begin(), more.end()); }

// Moves the first item that `is_wanted` to the front, and keeps the order of the others.
void bring_to_front(auto& items, const auto& is_wanted) {
  const auto found = std::ranges::find_if(items, is_wanted);
  if (found != items.end()) std::rotate(items.begin(), found, found + 1);
}

std::time_t time_of(const fs::path& file) {
  struct stat status{};
  return stat(file.c_str(), &status) == 0 ? status.st_mtime : 0;
}

// The message of the Error that `attempt` throws; empty if it throws none.
std::string fault_in(const std::function<void()>& attempt) {
  try {
    attempt();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

// Makes the first of the holding's revisions its model, if the headers allow. Returns false for a GGUF file that is no
// language model, and so is another program's.
bool open_model(Holding& holding, const RunCheck& check) {
  const fs::path& path = holding.revisions.front();
  bool is_language_model = true;
  holding.fault = fault_in([&] {
    const ModelFiles files(path);
    is_language_model = files.metadata().find_any("tokenizer.ggml.model") != nullptr;
    if (!is_language_model) bad_input("{} has no vocabulary", quote(path.native()));
    for (const Gguf& shard : files.shards()) holding.files.push_back(shard.file->path());  // with any lookup table
    if (check) check(path);
  });
  if (holding.is_ready()) {
    holding.model.path = path;
    holding.model.reference = path;
  }
  return is_language_model;
}

// Adds every version of the import in `origin`. Returns whether there is any, finished or not.
bool add_imports(Holding& holding, const fs::path& origin) {
  const Paths files = files_below(origin);
  for (const fs::path& file : files) {
    if (file.native().ends_with("-Q8_0.gguf") || file.native().ends_with("-F16.gguf"))
      holding.revisions.push_back(file);
    if (file.filename() == "lock") holding.locks.push_back(file);
  }
  append(holding.files, files);
  std::ranges::sort(holding.revisions, std::greater(), time_of);
  return !files.empty();
}

void open_import(Holding& holding, const RunCheck& check) {
  holding.fault = "its download or its import was cut short";
  if (!holding.revisions.empty()) open_model(holding, check);
}

std::string start_of(const fs::path& file) {
  std::string start(512, '\0');
  if (std::error_code error; fs::is_regular_file(file, error))
    std::ifstream(file).read(start.data(), std::ssize(start));
  return start;
}

// Whether the snapshot has a config.json that can be imported, but not yet all of the safetensors.
bool is_checkpoint_under_way(const fs::path& snapshot) {
  static const std::regex kShard(R"(.*-of-(\d{1,6})\.safetensors)");
  int found = 0, expected = 1;
  for (const fs::path& file : children_of(snapshot)) {
    const std::string name = file.filename();
    if (!is_safetensors(name) || !is_needed_for_import(name)) continue;
    ++found;
    if (std::smatch match; std::regex_match(name, match, kShard)) expected = std::stoi(match[1]);
  }
  return found < expected && fault_in([&] { check_importable(snapshot / "config.json"); }).empty();
}

// Sorts one repository's files into holdings.
class RepositoryScan {
 public:
  // Removes from `origins` the folders of imports that were made from this repository.
  RepositoryScan(const std::string& repository, std::set<fs::path>& origins, const RunCheck& check)
      : repository_(repository), cache_(cache_root(), repository), check_(check) {
    fault_in([&] { current_ = cache_.commit_of(std::string(Reference::kMain)); });
    commits_ = cache_.commits();
    bring_to_front(commits_, [&](const std::string& commit) { return commit == current_; });
    add_quants();
    find_loose_blobs();
    add_import(origins);
    add_partial_downloads();
  }

  std::vector<Holding> take() { return std::move(holdings_); }

 private:
  // The GGUF files of one stem, in all snapshots.
  struct Group {
    std::optional<Variant> variant;  // of the newest snapshot; empty for a sidecar
    Paths files, revisions;
  };

  Holding new_holding(const std::string& quant) const {
    return {.model = {.name = quant.empty() ? repository_ : repository_ + ":" + quant}, .repository = repository_};
  }

  void group_snapshot(const fs::path& snapshot, std::map<std::string, Group>& groups) const {
    std::vector<RepositoryFile> files;
    for (const fs::path& path : files_below(snapshot)) {
      const RepositoryFile file{.path = path.lexically_relative(snapshot), .size = bytes_behind({path})};
      const std::vector<Variant> alone = variants_in({file});
      if (alone.empty() || !is_safe_path(file.path)) continue;
      groups[alone.front().stem].files.push_back(path);
      files.push_back(file);
    }
    for (const Variant& variant : Catalog::on_disk(snapshot, files).models()) {
      Group& group = groups[variant.stem];
      if (!group.variant) group.variant = variant;
      const bool is_joined = std::ranges::all_of(variant.files, [](const auto& file) { return file.parts.empty(); });
      if (variant.missing.empty() && is_joined) group.revisions.push_back(snapshot / variant.path);
    }
  }

  void add_quants() {
    std::map<std::string, Group> groups;
    for (const std::string& commit : commits_) fault_in([&] { group_snapshot(cache_.snapshot(commit), groups); });
    std::map<std::string, int> uses_of_label;
    Paths sidecars;
    for (const auto& [stem, group] : groups) {
      if (group.variant) {
        ++uses_of_label[group.variant->label()];
      } else {
        append(sidecars, group.files);
      }
    }
    for (const auto& [stem, group] : groups) {
      if (!group.variant) continue;
      const std::string label = group.variant->label();
      add_quant(group, uses_of_label[label] == 1 ? label : group.variant->path);
    }
    for (const Holding& holding : holdings_) {
      std::erase_if(sidecars, [&](const fs::path& file) { return std::ranges::count(holding.files, file) > 0; });
    }
    for (Holding& holding : holdings_) holding.shared = sidecars;
    has_gguf_ = !uses_of_label.empty();
  }

  void add_quant(const Group& group, const std::string& quant) {
    const Variant& variant = *group.variant;
    Holding holding = new_holding(quant);
    holding.quants = {ascii::lower(variant.label()), ascii::lower(variant.path)};
    holding.files = group.files;
    holding.revisions = group.revisions;
    if (group.revisions.empty()) {
      holding.fault = variant.missing.empty() ? "its parts are not joined" : "it lacks " + quote(variant.missing);
    } else if (!open_model(holding, check_)) {
      return;
    }
    if (holding.is_ready() && !current_.empty() && is_below(holding.model.path, cache_.snapshot(current_))) {
      holding.model.reference = std::string(kHubScheme) + holding.model.name;
    }
    holdings_.push_back(std::move(holding));
  }

  // The blobs that no snapshot shows: partial downloads, and what a process left that ended before it made its link.
  void find_loose_blobs() {
    std::set<fs::path> shown;
    for (const fs::path& file : files_below(cache_.folder() / "snapshots")) {
      for (fs::path& place : chain_of(file)) shown.insert(std::move(place));
    }
    loose_ = files_below(cache_.folder() / "blobs");
    std::erase_if(loose_, [&](const fs::path& blob) { return shown.contains(place_of(blob)); });
  }

  void add_import(std::set<fs::path>& origins) {
    Holding holding = new_holding("");
    holding.quants = {"q8_0"};
    const fs::path origin = imports_root() / cache_.folder_name();
    origins.erase(origin);
    bool is_wanted = add_imports(holding, origin);
    const bool has_partial = std::ranges::any_of(loose_, is_partial_download);
    for (const std::string& commit : commits_) {
      const fs::path snapshot = cache_.snapshot(commit);
      std::error_code error;
      // A snapshot that was named by its path was imported as any folder is.
      const fs::path as_folder = imports_root() / origin_of_folder(place_of(snapshot));
      const bool is_source = (origins.erase(as_folder) > 0 && add_imports(holding, as_folder)) ||
                             fs::exists(origin / commit, error) || (has_partial && is_checkpoint_under_way(snapshot));
      if (!is_source) continue;
      is_wanted = true;
      for (const fs::path& file : children_of(snapshot)) {
        if (is_needed_for_import(file.filename().native())) holding.files.push_back(file);
      }
    }
    if (!is_wanted) return;

    const auto is_current = [&](const fs::path& file) { return file.parent_path() == origin / current_; };
    bring_to_front(holding.revisions, is_current);
    open_import(holding, check_);
    if (holding.is_ready() && is_current(holding.model.path) && !has_gguf_) {
      holding.model.reference = std::string(kHubScheme) + repository_;
    }
    std::erase_if(loose_, [&](const fs::path& blob) {
      const bool is_for_import = is_partial_download(blob) && !start_of(blob).starts_with("GGUF");
      if (is_for_import) add_blob(holding, holding.files, blob);
      return is_for_import;
    });
    holdings_.push_back(std::move(holding));
  }

  // A partial GGUF file may be of a quant that the user still wants, so it has a name of its own.
  void add_partial_downloads() {
    Holding partial = new_holding(std::string(kPartialQuant));
    partial.quants = {std::string(kPartialQuant)};
    partial.fault = "a download is under way, or was cut short";
    for (const fs::path& blob : loose_) {
      const std::string start = start_of(blob);
      const bool is_gguf = start.starts_with("GGUF");
      if (!is_gguf && (holdings_.empty() || !is_partial_download(blob))) continue;
      // The header of any shard but the first has only the keys that number it.
      const bool is_later_shard = is_gguf && start.find("split.no") != std::string::npos;
      bool is_claimed = false;
      for (Holding& holding : holdings_) {
        const bool awaits_it = is_later_shard && holding.revisions.empty();
        if (awaits_it || !is_gguf) add_blob(holding, holding.shared, blob);
        is_claimed = is_claimed || awaits_it;
      }
      if (!is_claimed) add_blob(partial, partial.files, blob);
    }
    if (!partial.files.empty()) holdings_.push_back(std::move(partial));
  }

  static bool is_partial_download(const fs::path& blob) { return blob.extension() == ".incomplete"; }

  void add_blob(Holding& holding, Paths& files, const fs::path& blob) const {
    const std::string name = blob.filename();
    files.push_back(blob);
    holding.locks.push_back(cache_.lock_of(name.substr(0, name.find('.'))));
  }

  std::string repository_;
  Cache cache_;
  const RunCheck& check_;
  std::string current_;               // the commit of the main branch; may be empty
  std::vector<std::string> commits_;  // the current one, and then the newest first
  bool has_gguf_ = false;
  Paths loose_;  // blobs that no holding has yet
  std::vector<Holding> holdings_;
};

// From models--ORG--REPO to ORG/REPO; empty for any other name.
std::string repository_of(const fs::path& folder) {
  static const std::regex kName(R"(models--([\w.-]+?)--([\w.-]+))");
  const std::string name = folder.filename();
  std::smatch match;
  return std::regex_match(name, match, kName) ? match.format("$1/$2") : "";
}

std::optional<Holding> import_of_folder(const fs::path& origin, const RunCheck& check) {
  Holding holding{.model = {.name = origin.filename()}};
  if (!holding.model.name.starts_with(kFolderOrigin) || !add_imports(holding, origin)) return std::nullopt;
  if (!holding.revisions.empty()) {
    std::string name = holding.revisions.front().filename();
    name.erase(name.rfind('-'));
    if (is_safe_path(name)) holding.model.name = name;
  }
  open_import(holding, check);
  return holding;
}

// Folders often have the same name, such as "final". Each namesake gets a mark that stays the same from run to run.
void make_names_unique(std::vector<Holding>& holdings) {
  constexpr size_t kMarkDigits = 6;
  std::map<std::string, int> uses;
  for (const Holding& holding : holdings) ++uses[ascii::lower(holding.model.name)];
  for (Holding& holding : holdings) {
    if (uses[ascii::lower(holding.model.name)] == 1) continue;
    const fs::path origin = holding.files.empty() ? fs::path() : holding.files.front().parent_path().parent_path();
    holding.model.name += "~" + hashed_name(origin.native()).substr(0, kMarkDigits);
  }
}

}  // namespace

std::vector<Holding> take_inventory(const RunCheck& check) {
  const Paths imports = children_of(imports_root());
  Paths folders = children_of(cache_root());
  append(folders, imports);  // An import outlives its repository's folder.
  std::set<std::string> repositories;
  for (const fs::path& folder : folders) repositories.insert(repository_of(folder));
  repositories.erase("");

  std::vector<Holding> holdings;
  std::set<fs::path> origins(imports.begin(), imports.end());
  for (const std::string& repository : repositories) {
    std::ranges::move(RepositoryScan(repository, origins, check).take(), std::back_inserter(holdings));
  }
  for (const fs::path& origin : origins) {
    if (std::optional<Holding> holding = import_of_folder(origin, check)) holdings.push_back(std::move(*holding));
  }
  for (Holding& holding : holdings) {
    Paths all = holding.files;
    append(all, holding.shared);
    holding.model.bytes = bytes_behind(all);
    if (holding.is_ready()) holding.model.modified = time_of(holding.model.path);
  }
  make_names_unique(holdings);
  std::ranges::sort(holdings, {}, [](const Holding& holding) { return holding.model.name; });
  return holdings;
}

}  // namespace moraine::hub
