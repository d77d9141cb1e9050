// Looking at folders that other programs share and change. What cannot be read counts as absent, and nothing throws.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace moraine::hub {

using Paths = std::vector<std::filesystem::path>;

// Sorted.
Paths children_of(const std::filesystem::path& folder);

// All below `folder` that is not a folder itself, sorted. A link is listed, even a broken one, and is not entered.
Paths files_below(const std::filesystem::path& folder);

// A *place* is the one spelling of a folder's entry: its folder is resolved, and its own name is not.
std::filesystem::path place_of(const std::filesystem::path& path);

// The places that opening `path` goes through: its own, and then the target of each link in turn.
Paths chain_of(const std::filesystem::path& path);

// By their spelling alone.
bool is_below(const std::filesystem::path& path, const std::filesystem::path& folder);

// The sizes of the files that `paths` lead to, each counted once.
uint64_t bytes_behind(const Paths& paths);

}  // namespace moraine::hub
