#include "tiers/disk/cell_allocator.h"

#include <fcntl.h>

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"

namespace moraine::disk {

CellAllocator::CellAllocator(const DiskStore::Options& options, const Geometry& geometry,
                             const std::function<void(int, Entry)>& found)
    : path_(options.folder),
      header_{options.root, geometry, options.model_name},
      automatic_(options.automatic),
      shared_(options.shared ? options.shared : std::make_shared<SharedFolder>()),
      room_(options.capacity - std::min(options.capacity, Folder::kOverhead)),
      most_cells_(geometry.cells_in(room_)) {
  const std::lock_guard lock(shared_->mutex);
  if (shared_->open.contains(header_.id())) {
    fail(Fault::kInternal, "this model's KV in {} is in use under another of its names", quote(path_.native()));
  }
  take_folder();
  const bool has_index{folder_->open(file_name(header_.id(), Part::kIndex), O_RDWR)};
  const bool has_blocks{folder_->open(file_name(header_.id(), Part::kBlocks), O_RDWR)};
  if (has_index && has_blocks) {
    if (automatic_) add_reserve(options.most_slots);
    load(found);
  } else if (has_index || has_blocks) {
    log::warning("deleting this model's KV blocks from {}, since one of their files is missing", quote(path_.native()));
  }
  if (taken_.empty()) {  // The first write makes the files.
    block_file_.reset();
    folder_->remove(header_.id());
  }
  if (automatic_) room_ = std::max(room_, geometry.footprint(cells()) + other_models_->bytes());
  other_models_->shrink_to(room() - std::min(room(), geometry.footprint(cells())));
  announce();
  count_own_files();
  changes_seen_ = ++shared_->changes;
}

CellAllocator::~CellAllocator() {
  const std::lock_guard lock(shared_->mutex);
  shared_->open.erase(header_.id());
  ++shared_->changes;
  while (!taken_.empty() && !taken_.back()) taken_.pop_back();
  if (block_file_ && cells() < block_file_->cells()) block_file_->resize(cells());
}

void CellAllocator::take_folder() {
  Folder::create(path_);
  Folder folder(path_);
  folder.require_writable();
  if (!shared_->locked || !shared_->locked->is_in_place()) {
    Folder locked(path_);
    locked.lock();
    shared_->locked.emplace(std::move(locked));
  }
  other_models_.reset();
  folder_.emplace(std::move(folder));
  try {
    list_other_models();
  } catch (const Error&) {
    folder_.reset();
    throw;
  }
}

void CellAllocator::list_other_models() {
  const auto is_open = [this](const BlockKey& id) { return id == header_.id() || shared_->open.contains(id); };
  other_models_.emplace(*folder_, is_open, automatic_);
  changes_seen_ = shared_->changes;
}

// For this model's files and those of the models that are not open. An automatic capacity is each open store's own.
uint64_t CellAllocator::room() const {
  if (automatic_) return room_;
  uint64_t room = room_ * shared_->parts;
  for (const auto& [id, bytes] : shared_->open) room -= id == header_.id() ? 0 : std::min(room, bytes);
  return room;
}

void CellAllocator::count_own_files() { shared_->open[header_.id()] = header_.geometry.footprint(cells()); }

// Raises an automatic cap by this model's reserved cells, and at least to the cells that its files already hold.
void CellAllocator::add_reserve(int most_cells) {
  const BlockFile stored(*folder_, header_, BlockFile::Access::kRead);
  const int held = stored.whole_cells();
  if (held > most_cells) {
    fail(Fault::kDoesNotFit,
         "the {} blocks that this model has in {} are more than the free RAM can index; set kv.disk to cut them down",
         held, quote(path_.native()));
  }
  reserved_ = stored.reserved_cells();
  most_cells_ = std::max(held, std::min(most_cells_ + reserved_, most_cells));
  room_ = std::max(room_, header_.geometry.footprint(most_cells_));
}

void CellAllocator::announce() const {
  const std::vector<std::string>& names = other_models_->names();
  if (taken_.empty() && !names.empty()) {
    log::info(
        "the KV disk tier starts afresh: the folder has blocks of {}{}, but none of this model. A model file that was "
        "renamed, moved, copied or changed counts as a new one, and so does another kv.type",
        names.front(), names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "");
  }
  if (const uint64_t reserved = header_.geometry.footprint(reserved_) + other_models_->reserved_bytes(); reserved > 0) {
    log::info("{} of KV blocks that were stored under another kv.disk are kept, on top of the automatic size",
              format_bytes(reserved));
  }
}

void CellAllocator::open_block_file() {
  block_file_ = std::make_shared<const BlockFile>(*folder_, header_, BlockFile::Access::kWrite);
  block_file_->reserve(automatic_ ? std::optional(reserved_) : std::nullopt);
}

void CellAllocator::load(const std::function<void(int, Entry)>& found) {
  open_block_file();
  if (const int held = block_file_->whole_cells(); held > most_cells_) {
    log::warning("deleting {} of this model's {} of KV blocks from {}, to stay within kv.disk",
                 format_bytes((held - most_cells_) * header_.geometry.block_bytes()),
                 format_bytes(held * header_.geometry.block_bytes()), quote(path_.native()));
    Compactor(BlockFile(*folder_, header_, BlockFile::Access::kWrite)).shrink_to(most_cells_);
  }
  const int usable = std::min(block_file_->cells(), most_cells_);
  int lost = 0;
  block_file_->scan([&](int cell, std::optional<Entry> entry) {
    if (!entry || cell >= usable) {
      ++lost;
      return block_file_->retire(cell);
    }
    if (entry->record.is_transient()) {  // Its process was killed.
      block_file_->wipe(cell);
      return block_file_->retire(cell);
    }
    for (; cells() < cell; taken_.push_back(false)) empty_.push(cells());
    taken_.push_back(true);
    if (entry->stamp == 0) block_file_->restamp(cell, entry->stamp = 1);
    found(cell, std::move(*entry));
  });
  if (lost > 0) log::warning("dropped {} damaged KV blocks in {}", lost, quote(path_.native()));
  block_file_->resize(cells());
  if (reserved_ > cells()) block_file_->reserve(reserved_ = cells());
}

void CellAllocator::abandon() {
  log::warning("the KV disk tier's files in {} were removed or replaced while in use; starting new ones",
               quote(path_.native()));
  block_file_.reset();
  taken_.clear();
  empty_ = {};
  reserved_ = 0;
}

// The folder may have gone since it was last written, or have lost some of its files.
void CellAllocator::start_block_file() {
  if (folder_ && folder_->is_in_place()) {
    list_other_models();
  } else {
    // Finding the folder locked takes a while, and every write would try.
    if (Clock::now() < next_attempt_) throw Error(Fault::kInternal, "the folder is gone");
    next_attempt_ = Clock::now() + std::chrono::seconds(1);
    take_folder();
    next_attempt_ = {};
    log::warning("the KV folder {} was removed while in use, and has been made again", quote(path_.native()));
  }
  folder_->remove(header_.id());
  other_models_->shrink_to(room() - header_.geometry.footprint(1));
  open_block_file();
}

int CellAllocator::take(int expected) {
  if (empty_.empty()) grow(expected);
  const int cell = empty_.top();
  empty_.pop();
  taken_[cell] = true;
  return cell;
}

void CellAllocator::release(int cell) {
  block_file_->retire(cell);
  taken_[cell] = false;
  empty_.push(cell);
}

// The files grow ahead of the writes, because ext4 runs direct writes that extend a file one at a time. They grow in
// strides, because growing waits for the transfers in flight, but a stride takes only room that nobody is using.
void CellAllocator::grow(int expected) {
  constexpr uint64_t kLongestStride = 64 * kMiB;
  const Geometry& geometry = header_.geometry;
  const std::lock_guard lock(shared_->mutex);
  const int old_count = cells();
  if (room() < geometry.footprint(old_count + 1))
    throw Error(Fault::kInternal, "other loaded models have filled kv.disk");
  if (!block_file_) start_block_file();
  if (changes_seen_ != shared_->changes) list_other_models();
  other_models_->shrink_to(room() - geometry.footprint(old_count + 1));

  const int ahead = std::min(old_count / 8, static_cast<int>(kLongestStride / geometry.block_bytes()));
  const int most = std::min(most_cells_, geometry.cells_in(room() - other_models_->bytes()));
  int count = std::min(old_count + std::max({1, expected, ahead}), most);
  if (block_file_->resize(count) != 0) {
    count = old_count + 1;
    if (const int error = block_file_->resize(count)) throw Error(Fault::kInternal, system_message(error));
  }
  taken_.resize(count);
  count_own_files();
  for (int cell = old_count; cell < count; ++cell) empty_.push(cell);
}

}  // namespace moraine::disk
