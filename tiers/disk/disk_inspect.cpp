#include "tiers/disk/disk_inspect.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <latch>

#include "core/error.h"
#include "core/pages.h"
#include "core/units.h"
#include "tiers/disk/other_models.h"

namespace moraine::disk {
namespace {

// Reads blocks, many at a time, and counts those that are not what their records say.
class BlockChecker {
 public:
  BlockChecker(const BlockFile& block_file, IoQueue& queue)
      : block_file_(block_file),
        queue_(queue),
        batch_size_(1 + 64 * kMiB / block_file.geometry().block_bytes()),
        memory_(allocate_pages(batch_size_ * block_file.geometry().block_bytes())) {}

  void add(int cell, Entry entry) {
    batch_.emplace_back(cell, std::move(entry));
    if (batch_.size() == batch_size_) check_batch();
  }

  int finish() {
    check_batch();
    return bad_;
  }

 private:
  void check_batch() {
    const Geometry& geometry = block_file_.geometry();
    const auto pending = std::make_shared<std::latch>(batch_.size());
    for (size_t i = 0; i < batch_.size(); ++i) {
      const Entry& entry = batch_[i].second;
      const IoRequest request = block_file_.request(IoRequest::Kind::kRead, batch_[i].first, 0, geometry.layers(),
                                                    &memory_[i * geometry.block_bytes()]);
      transfer(queue_, request, [this, &geometry, &entry, request, pending](IoOutcome outcome) {
        const bool sound =
            outcome.bytes == request.size &&
            entry.checksums == slice_checksums(geometry, entry.record.key, 0, geometry.layers(), request.memory);
        if (!sound) ++bad_;
        pending->count_down();
      });
    }
    pending->wait();
    batch_.clear();
  }

  const BlockFile& block_file_;
  IoQueue& queue_;
  size_t batch_size_;
  Buffer memory_;
  std::vector<std::pair<int, Entry>> batch_;
  std::atomic<int> bad_ = 0;
};

// Blocks are read only if there is a queue.
void read_block_file(const BlockFile& block_file, IoQueue* queue, const BlockKey& id, ModelSummary& summary) {
  constexpr uint64_t kStampsPerSecond = 1'000'000'000;
  std::optional<BlockChecker> checker;
  if (queue != nullptr) checker.emplace(block_file, *queue);
  const int cells = block_file.cells();
  int bad_records = 0, bad_stamps = 0, missing = 0;
  block_file.scan([&](int cell, std::optional<Entry> entry) {
    if (!entry || cell >= cells) {
      ++(entry ? missing : bad_records);
      return;
    }
    ++summary.blocks;
    if (entry->record.tokens.front() >= 0) summary.tokens += entry->record.tokens.size();
    summary.last_used = std::max(summary.last_used, static_cast<int64_t>(entry->stamp / kStampsPerSecond));
    if (entry->stamp == 0) ++bad_stamps;
    if (checker) checker->add(cell, std::move(*entry));
  });
  const int bad_blocks = checker ? checker->finish() : 0;
  summary.damaged_blocks = bad_records + missing + bad_blocks;

  const auto report = [&](int count, Part part, std::string_view what) {
    if (count > 0) summary.damage.push_back(fmt::format("{}: {}: {}", file_name(id, part), what, count));
  };
  report(bad_records, Part::kIndex, "damaged records");
  report(bad_stamps, Part::kIndex, "damaged times of use");
  report(cells - block_file.indexed_cells(), Part::kIndex, "records cut off or deleted");
  report(missing, Part::kBlocks, "blocks cut off or deleted");
  report(bad_blocks, Part::kBlocks, "damaged blocks");
}

ModelSummary summarize(const Folder& folder, const BlockKey& id, IoQueue* queue) {
  ModelSummary summary{.file = file_name(id, Part::kIndex), .bytes = folder.bytes_of(id)};
  for (const Part part : {Part::kIndex, Part::kBlocks}) {
    // A file is empty between being created and getting its header.
    if (folder.open(file_name(id, part), O_RDONLY).size() > 0 && !read_header(folder, id, part)) {
      summary.damage.push_back(fmt::format("{}: damaged header", file_name(id, part)));
    }
  }
  if (const std::optional<Header> header = read_header(folder, id)) {
    summary.name = header->model_name;
    read_block_file(BlockFile(folder, *header, BlockFile::Access::kRead), queue, id, summary);
  }
  return summary;
}

FolderSummary summarize(const Folder& folder, IoQueue* queue) {
  FolderSummary summary;
  for (const BlockKey& id : folder.models()) summary.models.push_back(summarize(folder, id, queue));
  std::ranges::sort(summary.models, std::greater(),
                    [](const ModelSummary& model) { return std::tie(model.last_used, model.file); });
  return summary;
}

std::vector<BlockKey> models_with_roots(const Folder& folder, std::span<const BlockKey> roots) {
  std::vector<BlockKey> ids = folder.models();
  std::erase_if(ids, [&](const BlockKey& id) {
    const std::optional<Header> header = folder.is_off_limits(id) ? std::nullopt : read_header(folder, id);
    return !header || std::ranges::count(roots, header->root) == 0;
  });
  return ids;
}

bool is_absent(const std::filesystem::path& path) {
  std::error_code error;
  return !std::filesystem::exists(path, error) && !error;
}

}  // namespace

FolderSummary list_folder(const std::filesystem::path& path) {
  if (is_absent(path)) return {};
  const Folder folder(path);
  FolderSummary summary = summarize(folder, nullptr);
  summary.holder = folder.holder();
  return summary;
}

FolderSpace probe_tier(const std::filesystem::path& path, bool automatic) {
  FolderSpace space = probe_folder(path);
  if (!space.fault.empty() || is_absent(path)) return space;
  try {
    const Folder folder(path);
    space.free += OtherModels(folder, [](const BlockKey&) { return false; }, automatic).bytes();
  } catch (const Error& error) {
    space.fault = error.what();
  }
  return space;
}

FolderSummary verify_folder(const std::filesystem::path& path, std::string_view io) {
  if (is_absent(path)) return {};
  Folder folder(path);
  folder.lock();
  return summarize(folder, make_io_queue(io).get());
}

FolderSummary clear_folder(const std::filesystem::path& path) {
  if (is_absent(path)) return {};
  Folder folder(path);
  folder.lock();
  FolderSummary summary = summarize(folder, nullptr);
  for (const BlockKey& id : folder.models()) folder.remove(id);
  return summary;
}

uint64_t bytes_of_models(const std::filesystem::path& path, std::span<const BlockKey> roots) {
  if (is_absent(path)) return 0;
  const Folder folder(path);
  uint64_t bytes = 0;
  for (const BlockKey& id : models_with_roots(folder, roots)) bytes += folder.bytes_of(id);
  return bytes;
}

void remove_models(const std::filesystem::path& path, std::span<const BlockKey> roots) {
  const Folder folder(path);
  for (const BlockKey& id : models_with_roots(folder, roots)) folder.remove(id);
}

}  // namespace moraine::disk
