#include "experts/host_store.h"

#include <fcntl.h>
#include <oneapi/tbb/parallel_for.h>

#include <cstring>
#include <deque>

#include "core/log.h"
#include "core/pages.h"
#include "core/progress.h"
#include "core/units.h"
#include "cpu/numa.h"
#include "experts/bulk_copy.h"
#include "experts/host_cache.h"
#include "io/file_change.h"
#include "io/pending_read.h"

namespace moraine {
namespace {

// A tensor in pinned memory. It is read with the rest of the sectors that it lies in, as direct reads require, and in
// the rare file that leaves its matrices unaligned they are moved apart afterwards.
struct PinnedTensor {
  static constexpr uint64_t kAlignment = 16;

  const GgufTensor* tensor;
  uint64_t matrices;
  std::byte* sectors = nullptr;

  uint64_t matrix_bytes() const { return tensor->bytes / matrices; }
  uint64_t as_read(uint64_t matrix) const { return PendingRead::lead(tensor->offset) + matrix * matrix_bytes(); }
  uint64_t aligned(uint64_t matrix) const {
    return round_up(as_read(0), kAlignment) + matrix * round_up(matrix_bytes(), kAlignment);
  }
  uint64_t room() const { return PendingRead::room(0, aligned(matrices)); }

  void align() const {
    for (uint64_t m = matrices; m-- > 0;) {
      if (aligned(m) != as_read(m)) std::memmove(sectors + aligned(m), sectors + as_read(m), matrix_bytes());
    }
  }
};

template <class Visitor>
void for_each_tensor(std::span<const ExpertLayer> layers, Visitor visit) {
  for (const ExpertLayer& layer : layers) {
    for (const ExpertLayer::Stack& stack : layer.stacks) {
      for (const GgufTensor* tensor : stack) visit(PinnedTensor{tensor, layer.shape.count / stack.size()});
    }
  }
}

template <class Locator>
std::vector<std::vector<ExpertAddress>> address_tables(std::span<const ExpertLayer> layers, Locator locate) {
  std::vector<std::vector<ExpertAddress>> tables;
  for (const ExpertLayer& layer : layers) {
    auto& table = tables.emplace_back();
    for (int expert = 0; expert < layer.shape.count; ++expert) {
      const auto [gate, up, down] = layer.extents(expert);
      table.push_back({locate(gate), locate(up), locate(down)});
    }
  }
  return tables;
}

std::vector<Matrix> matrices_of(std::span<const ExpertLayer> layers,
                                std::span<const std::vector<ExpertAddress>> tables) {
  std::vector<Matrix> matrices;
  for (size_t l = 0; l < layers.size(); ++l) {
    const ExpertTable& shape = layers[l].shape;
    for (const auto& [gate, up, down] : tables[l]) {
      matrices.push_back({gate, shape.gate_type, shape.hidden, shape.width});
      matrices.push_back({up, shape.up_type, shape.hidden, shape.width});
      matrices.push_back({down, shape.down_type, shape.width, shape.hidden});
    }
  }
  return matrices;
}

struct Piece {
  const File* file;
  uint64_t offset;
  uint64_t bytes;
  std::byte* sectors;
  bool cached;
};

void cut(const PinnedTensor& pinned, std::vector<Piece>& pieces) {
  constexpr uint64_t kPieceBytes = 4 * kMiB;
  const GgufTensor& tensor = *pinned.tensor;
  std::byte* sectors = pinned.sectors;
  for (uint64_t offset = tensor.offset, end = offset + tensor.bytes; offset < end; sectors += kPieceBytes) {
    const uint64_t bytes = std::min(end - offset, kPieceBytes - PendingRead::lead(offset));
    pieces.push_back({tensor.file, offset, bytes, sectors, tensor.file->seems_cached(offset, bytes)});
    offset += bytes;
  }
}

// Every core takes part, since copying from the page cache and clearing fresh pages are slower than a fast disk on one.
void read_pieces(std::span<const Piece> pieces) {
  constexpr int kDepth = 32;
  const int workers = tbb::this_task_arena::max_concurrency();
  const size_t depth_each = std::max(kDepth / workers, 1);
  const auto queue = make_io_queue("auto");
  std::atomic<size_t> next = 0;
  tbb::parallel_for(0, workers, [&](int) {
    std::deque<PendingRead> reads;
    const auto drain_to = [&](size_t depth) {
      for (; reads.size() > depth; reads.pop_front()) LoadProgress::advance(reads.front().get().size());
    };
    for (size_t p = next++; p < pieces.size() && !tbb::is_current_task_group_canceling(); p = next++) {
      const auto [file, offset, bytes, sectors, cached] = pieces[p];
      if (cached) {
        file->read(offset, {sectors + PendingRead::lead(offset), bytes});
        LoadProgress::advance(bytes);
      } else {
        // Otherwise the queue's one thread would take the page faults.
        for (uint64_t at = 0; at < bytes; at += File::kDirectAlignment) sectors[at] = {};
        reads.emplace_back(*queue, *file, offset, bytes, sectors);
        drain_to(depth_each);
      }
    }
    drain_to(0);
  });
}

}  // namespace

uint64_t HostStore::pinned_bytes(std::span<const ExpertLayer> layers) {
  uint64_t total = 0;
  for_each_tensor(layers, [&](const PinnedTensor& pinned) { total += pinned.room(); });
  return total;
}

uint64_t HostStore::least_cache_bytes(std::span<const ExpertLayer> layers) {
  return HostCacheLayout(layers, 0).bytes();
}

uint64_t HostStore::cached_expert_bytes(std::span<const ExpertLayer> layers, uint64_t cache_bytes) {
  const HostCacheLayout layout(layers, cache_bytes);
  uint64_t total = 0;
  for (size_t l = 0; l < layers.size(); ++l) total += layout.kept[l].count * layers[l].expert_bytes();
  return total;
}

HostStore::HostStore(std::span<const ExpertLayer> layers, HostMode mode, Backend& backend, uint64_t cache_bytes,
                     const cpu::Topology* topology)
    : mode_(mode), layers_(layers.begin(), layers.end()) {
  for (ExpertLayer& layer : layers_) {
    if (layer.bias_count() > 0) layer.shape.biases = biases_.emplace_back(layer.read_biases()).data();
  }
  if (mode_ == HostMode::kPinned) {
    // Pinning is far quicker once the pages have been touched, so it follows the reads.
    read_all(topology);
    registration_ = backend.pin(memory_.get(), pinned_bytes(layers));
    if (!registration_) {
      log::warning("the device refused to pin {} of experts, so they are mapped from the file instead",
                   format_bytes(pinned_bytes(layers)));
      memory_.reset();
      mode_ = HostMode::kMmap;
    }
  }
  if (mode_ == HostMode::kMmap) map_all();
  if (mode_ == HostMode::kCached) {
    cache_ = std::make_unique<HostCache>(layers_, cache_bytes, make_io_queue("auto"));
    for_each_tensor(layers_, [&](const PinnedTensor& each) { cached_files_.insert(each.tensor->file); });
  }
}

HostStore::~HostStore() = default;

void HostStore::with_experts(int layer, std::span<const int32_t> routes,
                             const std::function<void(const ExpertAddress*)>& use,
                             const std::function<void()>& progress) {
  if (cache_) return cache_->with_experts(layer, routes, use, progress);
  use(addresses_[layer].data());
}

void HostStore::copy_out(int layer, std::span<const Copy> copies, int threads) {
  if (cache_) return cache_->copy_out(layer, copies, threads);
  if (mode_ == HostMode::kMmap) {  // Page faults would read one matrix after another.
    for (const Copy& copy : copies) {
      for (const auto& [tensor, within, bytes] : layers_[layer].extents(copy.expert)) {
        posix_fadvise(tensor->file->descriptor(), tensor->offset + within, bytes, POSIX_FADV_WILLNEED);
      }
    }
  }
  std::vector<ByteCopy> matrices;
  for (const Copy& copy : copies) {
    const auto [gate, up, down] = addresses_[layer][copy.expert];
    const std::array from{gate, up, down};
    const auto extents = layers_[layer].extents(copy.expert);
    for (size_t m = 0; m < from.size(); ++m) matrices.push_back({copy.to[m], from[m], extents[m].bytes});
  }
  copy_all(matrices, threads);
}

void HostStore::check_files() const {
  for (const auto& [file, mapping] : mappings_) mapping.check();
  for (const File* file : cached_files_) check_unchanged(*file);
}

uint64_t HostStore::disk_reads() const { return cache_ ? cache_->disk_reads() : 0; }

void HostStore::read_all(const cpu::Topology* topology) {
  memory_ = allocate_pages(pinned_bytes(layers_));
  std::map<const GgufTensor*, PinnedTensor> tensors;
  std::vector<Piece> pieces;
  for_each_tensor(layers_, [&, next = memory_.get()](PinnedTensor pinned) mutable {
    pinned.sectors = std::exchange(next, next + pinned.room());
    tensors.emplace(pinned.tensor, pinned);
    cut(pinned, pieces);
  });
  addresses_ = address_tables(layers_, [&](const ExpertLayer::Extent& extent) {
    const PinnedTensor& pinned = tensors.at(extent.tensor);
    return pinned.sectors + pinned.aligned(extent.offset / extent.bytes);
  });
  if (topology != nullptr) {
    cpu::spread_rows(*topology, {memory_.get(), pinned_bytes(layers_)}, matrices_of(layers_, addresses_));
  }
  read_pieces(pieces);
  for (const auto& [tensor, pinned] : tensors) {
    pinned.align();
    LoadProgress::advance(pinned.room() - tensor->bytes);
  }
}

void HostStore::map_all() {
  addresses_ = address_tables(layers_, [&](const ExpertLayer::Extent& extent) {
    const File& file = *extent.tensor->file;
    return mappings_.try_emplace(&file, file).first->second.data() + extent.tensor->offset + extent.offset;
  });
}

}  // namespace moraine
