#include "hub/stored/removal.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "core/ascii.h"
#include "core/check.h"
#include "core/units.h"
#include "hub/huggingface/cache.h"
#include "hub/huggingface/settings.h"
#include "hub/imported_models.h"
#include "io/file/file.h"

namespace moraine::hub {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot_remove(const fs::path& path, int error) {
  fail(Fault::kInternal, "cannot remove {}: {}", quote(path.native()), system_message(error));
}

// Returns the bytes that this frees, which is none for a link, or for a file that has another name.
uint64_t delete_entry(const fs::path& place) {
  struct stat status{};
  if (lstat(place.c_str(), &status) != 0 || S_ISDIR(status.st_mode)) return 0;
  if (unlink(place.c_str()) != 0 && errno != ENOENT) cannot_remove(place, errno);
  return S_ISREG(status.st_mode) && status.st_nlink == 1 ? status.st_size : 0;
}

void delete_empty_folders(const fs::path& place, const fs::path& root) {
  fs::path folder = place.parent_path();
  // huggingface_hub takes a repository without these two for a damaged one.
  const auto is_kept = [&] {
    return folder.parent_path().parent_path() == root &&
           (folder.filename() == "snapshots" || folder.filename() == "blobs");
  };
  while (is_below(folder, root) && !is_kept() && rmdir(folder.c_str()) == 0) folder = folder.parent_path();
}

fs::path resolved(const fs::path& folder) { return place_of(folder / "entry").parent_path(); }

bool is_real_folder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(fs::symlink_status(path, error));
}

}  // namespace

Removal::Removal(std::span<const Holding> all, std::span<const Holding* const> chosen)
    : hub_(resolved(cache_root())), imports_(resolved(imports_root())) {
  std::set<fs::path> still_shared;
  for (const Holding& holding : all) {
    if (std::ranges::count(chosen, &holding) == 0) still_shared.insert(holding.shared.begin(), holding.shared.end());
  }
  for (const Holding* holding : chosen) {
    for (const fs::path& file : holding->files) add_entry(*holding, file);
    for (const fs::path& file : holding->shared) {
      if (!still_shared.contains(file)) add_entry(*holding, file);
    }
    for (const fs::path& lock : holding->locks) take_lock(*holding, lock);
    if (!holding->repository.empty()) repositories_.push_back(holding->repository);
  }
  spare_what_others_use();
  for (const Paths* places : {&entries_, &blobs_}) {
    for (const fs::path& place : *places) {
      MORAINE_CHECK(is_below(place, hub_) || is_below(place, imports_), "{} is in no cache", quote(place.native()));
      if (access(place.parent_path().c_str(), W_OK) != 0 && errno != ENOENT) cannot_remove(place, errno);
    }
  }
}

void Removal::take_lock(const Holding& holding, const fs::path& lock) {
  if (std::ranges::count(locked_, lock) > 0) return;
  Descriptor file(open(lock.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (file && flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail(Fault::kInternal, "another process is downloading or importing {}, so nothing was removed; stop it first",
         quote(holding.model.name));
  }
  locked_.push_back(lock);
  locks_.push_back(std::move(file));
}

void Removal::add_entry(const Holding& holding, const fs::path& entry) {
  const bool is_import = is_below(entry, imports_root());
  const fs::path relative = entry.lexically_relative(is_import ? imports_root() : cache_root());
  const Paths chain = chain_of(entry);
  if (chain.front() != (is_import ? imports_ : hub_) / relative) {
    bad_input("{} is behind a link to another folder, so nothing was removed; its files are in {}",
              quote(holding.model.name), quote(chain.front().parent_path().native()));
  }
  entries_.push_back(chain.front());

  // A repository's blob may itself be a link to the store that huggingface_hub shares among repositories.
  const auto is_blob = [&](const fs::path& place) {
    return !is_import && (is_below(place, hub_ / *relative.begin() / "blobs") || is_below(place, hub_ / "blobs"));
  };
  const auto beyond = std::find_if_not(chain.begin() + 1, chain.end(), is_blob);
  blobs_.insert(blobs_.end(), chain.begin() + 1, beyond);
  const bool leads_out = beyond != chain.end() && !is_below(chain.back(), hub_);
  if (leads_out && std::ranges::count(outside_, chain.back()) == 0) outside_.push_back(chain.back());
}

// Datasets and other programs' models count as users too.
void Removal::spare_what_others_use() {
  const std::set<fs::path> entries(entries_.begin(), entries_.end()), blobs(blobs_.begin(), blobs_.end());
  std::set<fs::path> used;
  for (const fs::path& repository : children_of(hub_)) {
    for (const std::string_view part : {"snapshots", "blobs"}) {
      for (const fs::path& file : files_below(repository / part)) {
        const Paths chain = chain_of(file);
        if (!entries.contains(chain.front()) && !blobs.contains(chain.front())) used.insert(chain.begin(), chain.end());
      }
    }
  }
  std::erase_if(entries_, [&](const fs::path& place) { return used.contains(place); });
  std::erase_if(blobs_, [&](const fs::path& place) { return used.contains(place); });
}

// Blobs go first, the farthest first, so that none is ever left with no link to name it.
uint64_t Removal::carry_out() {
  uint64_t freed = 0;
  for (auto blob = blobs_.rbegin(); blob != blobs_.rend(); ++blob) {
    freed += delete_entry(*blob);
    if (is_below(*blob, hub_ / "blobs")) freed += delete_entry(blob->native() + ".refs");
  }
  for (const fs::path& entry : entries_) freed += delete_entry(entry);
  for (const fs::path& entry : entries_) delete_empty_folders(entry, is_below(entry, imports_) ? imports_ : hub_);
  for (const std::string& repository : repositories_) tidy(repository);
  return freed;
}

// Deletes the branches whose commits are gone, and the repository's folder once it has no file.
void Removal::tidy(const std::string& repository) const {
  const Cache cache(hub_, repository);
  const fs::path& folder = cache.folder();
  std::error_code error;
  if (!is_real_folder(folder)) return;
  for (const fs::path& ref : is_real_folder(folder / "refs") ? files_below(folder / "refs") : Paths()) {
    if (!fs::is_regular_file(ref, error) || fs::file_size(ref, error) > kKiB) continue;
    const std::string commit(ascii::trim(read_text(ref, kKiB)));
    const bool is_imported = fs::exists(imports_ / cache.folder_name() / commit, error);
    if (!is_imported && !fs::exists(cache.snapshot(commit), error)) delete_entry(ref);
  }
  const auto is_empty = [&](const char* part) { return files_below(folder / part).empty(); };
  if (!is_empty("snapshots") || !is_empty("blobs") || !is_empty("refs")) return;
  fs::remove_all(folder, error);
  if (is_real_folder(hub_ / ".locks")) fs::remove_all(cache.lock_of("").parent_path(), error);
}

}  // namespace moraine::hub
