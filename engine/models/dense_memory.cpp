#include "engine/models/dense_memory.h"

#include "core/carver.h"
#include "core/progress.h"
#include "io/async/uploader.h"

namespace moraine {

// A tied table is the last device's LM head. The first device, if it is another, looks tokens up in a copy in RAM.
DenseMemory::DenseMemory(Weights& weights, const std::vector<Device>& devices, const InRam& in_ram)
    : bindings_(devices.size()) {
  Entries on_host;
  std::vector<Entries> on_devices(devices.size());
  for (Weights::Entry& entry : weights.entries_) {
    const DensePiece& piece = weights.pieces_[entry.piece];
    const bool is_in_ram = !in_ram.pieces.empty() && in_ram.pieces[entry.piece];
    if (is_in_ram || (piece.is_tied && devices.size() > 1)) on_host.push_back(&entry);
    for (size_t i = 0; i < devices.size() && !is_in_ram; ++i) {
      if (piece.layer == DensePiece::kAllLayers || devices[i].layers.has(piece.layer)) on_devices[i].push_back(&entry);
    }
  }

  // All memory is taken before any weight is read.
  for (size_t i = 0; i < devices.size(); ++i) buffers_.push_back(devices[i].backend->allocate(bytes_of(on_devices[i])));
  if (!on_host.empty()) {
    allocate_ram(*devices.back().backend, bytes_of(on_host));
    fill(on_host, *in_ram.cpu, ram_.data());
  }
  for (size_t i = 0; i < devices.size(); ++i) {
    fill(on_devices[i], *devices[i].backend, buffers_[i].get());
    for (Weights::Entry& entry : weights.entries_) {
      const DensePiece& piece = weights.pieces_[entry.piece];
      const bool has_copies = devices.size() > 1 && (piece.is_tied || piece.layer == DensePiece::kAllLayers);
      if (has_copies) bindings_[i].push_back({&entry.matrix, entry.matrix.data});
    }
  }
}

void DenseMemory::bind(int device) const {
  for (const auto& [matrix, data] : bindings_[device]) matrix->data = data;
}

size_t DenseMemory::bytes_of(const Entries& entries) {
  Carver sizes(nullptr, DensePiece::kAlignment);
  for (const Weights::Entry* entry : entries) sizes.take<std::byte>(entry->matrix.bytes());
  return sizes.used();
}

// Huge pages are faster for the CPU. A driver that cannot pin them, as under WSL, still has mapped memory of its own.
void DenseMemory::allocate_ram(Backend& backend, size_t bytes) {
  if (pinned_.emplace(backend, bytes, "dense weights").pinned()) {
    ram_ = {pinned_->data(), bytes};
    return;
  }
  pinned_.reset();
  ram_ = {buffers_.emplace_back(backend.allocate_mapped(bytes)).get(), bytes};
}

void DenseMemory::fill(const Entries& entries, Backend& backend, std::byte* memory) {
  Carver carver(memory, DensePiece::kAlignment);
  Uploader uploader(backend);
  for (Weights::Entry* entry : entries) {
    auto* address = carver.take<std::byte>(entry->matrix.bytes());
    entry->matrix.data = address;
    if (entry->compute) {
      std::vector<std::byte> computed(entry->matrix.bytes());
      entry->compute(computed.data());
      backend.upload(address, computed.data(), computed.size());
      backend.synchronize();
      LoadProgress::advance(computed.size());
    }
    const GgufTensor* tensor = entry->tensor;
    const size_t row_bytes = entry->matrix.row_bytes();
    for (const RowRuns& runs : entry->picks) {
      for (uint64_t at = runs.first * row_bytes; at < tensor->bytes; at += runs.period * row_bytes) {
        uploader.copy(address, *tensor->file, tensor->offset + at, runs.count * row_bytes);
        address += runs.count * row_bytes;
      }
    }
  }
  uploader.finish();
}

}  // namespace moraine
