#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "tiers/disk/disk_folder.h"

namespace moraine::disk {

// What the stores that one process has open in a folder have in common: the folder's lock, which is kept between them,
// and the knowledge of whose files are in use. Each CellAllocator holds `mutex` while it uses the rest, or changes the
// size of any model's files.
struct SharedFolder {
  // An explicit capacity is one of so many equal parts of the folder's cap.
  int parts = 1;

  std::mutex mutex;
  std::optional<Folder> locked;
  std::map<BlockKey, uint64_t> open;  // the bytes of each open store's files, by the id in their names
  uint64_t changes = 0;               // to the set of open stores
};

}  // namespace moraine::disk
