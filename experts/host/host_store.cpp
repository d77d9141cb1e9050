#include "experts/host/host_store.h"

#include <fcntl.h>

#include "core/log.h"
#include "core/pinned_pages.h"
#include "core/units.h"
#include "experts/host/bulk_copy.h"
#include "experts/host/host_cache.h"
#include "io/file/file_change.h"

namespace moraine {

uint64_t HostStore::least_cache_bytes(std::span<const ExpertLayer> layers) {
  return HostCacheLayout(layers, 0).bytes();
}

uint64_t HostStore::cached_expert_bytes(std::span<const ExpertLayer> layers, uint64_t cache_bytes) {
  const HostCacheLayout layout(layers, cache_bytes);
  uint64_t total = 0;
  for (size_t l = 0; l < layers.size(); ++l) total += layout.kept[l].count * layers[l].expert_bytes();
  return total;
}

HostStore::HostStore(std::span<const ExpertLayer> layers, HostMode mode, Backend& backend, HostCacheBudget budget,
                     const cpu::Topology* topology, KeptCopy* kept, const OmittedExperts& omitted)
    : mode_(mode), layers_(layers.begin(), layers.end()) {
  for (ExpertLayer& layer : layers_) {
    layer.shape = layer.table_with(extras_.emplace_back(layer.read_extras()).data());
  }
  if (is_copy(mode_)) {
    if (kept != nullptr && *kept && (*kept)->omitted() != omitted) kept->reset();
    copy_ = kept != nullptr && *kept ? *kept : std::make_shared<const ExpertCopy>(layers_, topology, omitted);
    if (kept != nullptr) *kept = copy_;
    addresses_ = copy_->addresses();
  }
  // Pinning is far quicker once the pages have been touched, so it follows the reads.
  if (mode_ == HostMode::kPinned) pin(backend);
  if (mode_ == HostMode::kMmap || (mode_ == HostMode::kCached && budget.paged_share > 0)) map_all();
  if (mode_ == HostMode::kCached) {
    cache_ = std::make_unique<HostCache>(layers_, budget, make_io_queue("auto"), addresses_);
    for (const ExpertLayer& layer : layers_) {
      for (const ExpertLayer::Stack& stack : layer.stacks) {
        for (const GgufTensor* tensor : stack) cached_files_.insert(tensor->file);
      }
    }
  }
}

HostStore::~HostStore() = default;

void HostStore::with_experts(int layer, std::span<const int32_t> routes,
                             const std::function<void(const ExpertAddress*)>& use, ExpertOrder order) {
  if (cache_) return cache_->with_experts(layer, routes, use, order);
  use(addresses_[layer].data());
}

void HostStore::Copy::add_to(std::vector<ByteCopy>& matrices, const ExpertLayer& layer,
                             const ExpertAddress& from) const {
  const std::array sources{from.gate, from.up, from.down};
  const auto extents = layer.extents(expert);
  for (size_t m = 0; m < sources.size(); ++m) matrices.push_back({to[m], sources[m], extents[m].bytes});
}

void HostStore::copy_out(int layer, std::span<const Copy> copies, int threads) {
  if (cache_) return cache_->copy_out(layer, copies, threads);
  if (mode_ == HostMode::kMmap) {  // Without read-ahead, page faults would read one matrix after another.
    for (const Copy& copy : copies) {
      for (const auto& [tensor, within, bytes] : layers_[layer].extents(copy.expert)) {
        if (bytes > 0) posix_fadvise(tensor->file->descriptor(), tensor->offset + within, bytes, POSIX_FADV_WILLNEED);
      }
    }
  }
  std::vector<ByteCopy> matrices;
  for (const Copy& copy : copies) copy.add_to(matrices, layers_[layer], addresses_[layer][copy.expert]);
  copy_all(matrices, threads);
}

void HostStore::expect_uses(std::span<const ExpertId> experts) {
  if (cache_) cache_->expect_uses(experts);
}

void HostStore::expect_copies(std::span<const ExpertId> experts) {
  if (cache_) cache_->expect_copies(experts);
}

void HostStore::expect_nothing() {
  if (cache_) cache_->expect_nothing();
}

void HostStore::check_files() const {
  for (const auto& [file, mapping] : mappings_) mapping.check();
  for (const File* file : cached_files_) check_unchanged(*file);
}

uint64_t HostStore::disk_reads() const { return cache_ ? cache_->disk_reads() : 0; }

void HostStore::pin(Backend& backend) {
  Pinning pinning = pin_with_progress(backend, copy_->memory(), "experts");
  registration_ = std::move(pinning.registration);
  if (registration_) return;
  log::warning("the device refused to pin {} of experts ({}): {}", format_bytes(copy_->memory().size()),
               pinning.refusal, kWithoutPinning);
  mode_ = HostMode::kUnpinned;
}

void HostStore::map_all() {
  addresses_ = address_tables(layers_, [&](const ExpertLayer::Extent& extent) {
    const File& file = *extent.tensor->file;
    return mappings_.try_emplace(&file, file).first->second.data() + extent.tensor->offset + extent.offset;
  });
}

}  // namespace moraine
