#include "hub/stored/cache_walk.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

namespace moraine::hub {

namespace fs = std::filesystem;

Paths children_of(const fs::path& folder) {
  Paths children;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    children.push_back(entry->path());
  }
  std::ranges::sort(children);
  return children;
}

Paths files_below(const fs::path& folder) {
  Paths files;
  for (fs::path& child : children_of(folder)) {
    if (std::error_code error; fs::is_directory(fs::symlink_status(child, error))) {
      std::ranges::move(files_below(child), std::back_inserter(files));
    } else {
      files.push_back(std::move(child));
    }
  }
  return files;
}

fs::path place_of(const fs::path& path) {
  std::error_code error;
  const fs::path folder = fs::weakly_canonical(fs::absolute(path, error).parent_path(), error);
  return error ? path : folder / path.filename();
}

Paths chain_of(const fs::path& path) {
  constexpr size_t kMostLinks = 40;  // as in Linux, which ends a loop
  Paths chain{place_of(path)};
  while (chain.size() <= kMostLinks) {
    std::error_code no_link;
    const fs::path target = fs::read_symlink(chain.back(), no_link);
    if (no_link) break;
    chain.push_back(place_of(chain.back().parent_path() / target));
  }
  return chain;
}

bool is_below(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != ".." && relative != ".";
}

uint64_t bytes_behind(const Paths& paths) {
  std::set<std::pair<dev_t, ino_t>> seen;
  uint64_t bytes = 0;
  for (const fs::path& path : paths) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    if (seen.emplace(status.st_dev, status.st_ino).second) bytes += status.st_size;
  }
  return bytes;
}

}  // namespace moraine::hub
