#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/probe/disk_probe.h"
#include "tiers/format/block_key.h"

// The disk tier's folder, seen without a model. A folder that does not exist is empty, and is not created. A file of an
// unknown version is an Error.
namespace moraine::disk {

struct ModelSummary {
  std::string file;  // the name of the model's index file
  std::string name;  // the model's; empty if both headers are damaged
  int blocks = 0;    // whose records are sound
  uint64_t tokens = 0;
  uint64_t bytes = 0;
  int64_t last_used = 0;  // seconds since 1970; 0 if unknown
  int damaged_blocks = 0;
  std::vector<std::string> damage;  // a line for each kind found
};

struct FolderSummary {
  std::optional<std::string> holder;
  std::vector<ModelSummary> models;  // the last used first
};

// Reads the indexes only, even while another process holds the folder.
FolderSummary list_folder(const std::filesystem::path& path);

// The room for a disk tier, with what its files take and a cap may reuse, or else why it could not be opened there. A
// folder that is only in use has no fault. An `automatic` cap reuses no reserved cells.
FolderSpace probe_tier(const std::filesystem::path& path, bool automatic);

// verify_folder() and clear_folder() lock the folder. Verifying reads and checks every block, and repairs nothing.
FolderSummary verify_folder(const std::filesystem::path& path, std::string_view io);
// Deletes every model's files, and returns what was there.
FolderSummary clear_folder(const std::filesystem::path& path);

// The bytes of the models whose blocks descend from one of `roots`. It works while another process holds the folder.
uint64_t bytes_of_models(const std::filesystem::path& path, std::span<const BlockKey> roots);
// Deletes those models' files. That needs no lock either, since a store outlives the loss of any file.
void remove_models(const std::filesystem::path& path, std::span<const BlockKey> roots);

}  // namespace moraine::disk
