#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <queue>
#include <vector>

#include "core/clock.h"
#include "tiers/disk/disk_store.h"
#include "tiers/disk/other_models.h"

namespace moraine::disk {

// Hands out the cells of one model's block file, and keeps the tier's files within their cap as the block file grows,
// by shrinking other models' files. Files that are not the tier's do not count. Calls wait for the disk, so once it is
// open only DiskStore's keeper thread changes it.
class CellAllocator {
 public:
  // Locks the folder, and brings it within the cap if that is explicit. `found` gets each sound record.
  CellAllocator(const DiskStore::Options& options, const Geometry& geometry,
                const std::function<void(int cell, Entry entry)>& found);
  // Gives back the empty cells at the end.
  ~CellAllocator();

  int most_cells() const { return most_cells_; }
  // Null until a cell has been found or taken.
  const std::shared_ptr<const BlockFile>& block_file() const { return block_file_; }

  // Takes the lowest empty cell. The caller holds at most most_cells() at a time. `expected` says how many are about to
  // be asked for, so that the files can grow in one step. Throws an Error if the disk has no room.
  int take(int expected);
  void release(int cell);

  // Whether someone has removed or replaced the block file's files, or the folder.
  bool is_lost() const { return block_file_ && !block_file_->is_in_place(); }
  // Lets go of a lost block file and all its cells. The next take() starts a new one, and makes the folder if need be.
  void abandon();

 private:
  int cells() const { return static_cast<int>(taken_.size()); }
  void take_folder();
  void list_other_models();
  uint64_t room() const;
  void count_own_files();
  void add_reserve(int most_cells);
  void load(const std::function<void(int, Entry)>& found);
  void open_block_file();
  void start_block_file();
  void grow(int expected);
  void announce() const;

  const std::filesystem::path path_;
  const Header header_;
  const bool automatic_;
  const std::shared_ptr<SharedFolder> shared_;
  uint64_t changes_seen_ = 0;  // see SharedFolder::changes
  std::optional<Folder> folder_;
  std::optional<OtherModels> other_models_;
  uint64_t room_;  // bytes for this model's files, and for what counts of the other models'
  int most_cells_;
  int reserved_ = 0;  // see BlockFile::reserved_cells
  std::shared_ptr<const BlockFile> block_file_;
  std::vector<bool> taken_;  // by cell
  std::priority_queue<int, std::vector<int>, std::greater<>> empty_;
  Clock::time_point next_attempt_;  // the earliest time to try again to take a folder that was lost
};

}  // namespace moraine::disk
