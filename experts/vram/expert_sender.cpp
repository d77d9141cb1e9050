#include "experts/vram/expert_sender.h"

#include <algorithm>

#include "core/units.h"
#include "experts/vram/gpu_slots.h"

namespace moraine {
namespace {

// The ring holds this many batches. It drains before it wraps, by when only the last is still on its way.
constexpr uint64_t kBatches = 4;

}  // namespace

uint64_t ExpertSender::ring_bytes(std::span<const ExpertLayer> layers) {
  const uint64_t expert = largest_expert(layers);
  return kBatches * expert * std::clamp<uint64_t>(16 * kMiB / expert, 1, 8);
}

ExpertSender::ExpertSender(std::span<const ExpertLayer> layers, HostStore& store, Backend& backend)
    : layers_(layers), store_(&store), side_(&backend.side()), ring_bytes_(ring_bytes(layers)) {
  if (store.mode() != HostMode::kPinned) ring_ = backend.allocate_mapped(ring_bytes_);
}

void ExpertSender::send(int layer, std::span<const int> experts, const ExpertSlots& slots, int first_slot,
                        int threads) {
  if (const ExpertAddress* sources = store_->pinned(layer)) return send_pinned(sources, experts, slots, first_slot);
  const size_t batch = ring_bytes_ / kBatches / layers_[layer].expert_bytes();
  for (size_t done = 0; done < experts.size(); done += batch) {
    send_through_ring(layer, experts.subspan(done, std::min(batch, experts.size() - done)), slots,
                      first_slot + static_cast<int>(done), threads);
  }
}

// Matrices that are adjacent on both sides go in one copy, since PCIe is fastest with long ones.
void ExpertSender::send_pinned(const ExpertAddress* sources, std::span<const int> experts, const ExpertSlots& slots,
                               int first_slot) {
  constexpr std::array kParts = {&ExpertAddress::gate, &ExpertAddress::up, &ExpertAddress::down};
  for (int part = 0; part < 3; ++part) {
    if (slots.bytes[part] == 0) continue;
    const auto from = [&](int i) { return sources[experts[i]].*kParts[part]; };
    const auto to = [&](int i) { return slots.matrix(first_slot + i, part); };
    for (int begin = 0, end = 0; begin < std::ssize(experts); begin = end) {
      size_t bytes = 0;
      for (; end < std::ssize(experts) && from(end) == from(begin) + bytes && to(end) == to(begin) + bytes; ++end) {
        bytes += slots.bytes[part];
      }
      side_->upload(to(begin), from(begin), bytes);
    }
  }
}

void ExpertSender::send_through_ring(int layer, std::span<const int> experts, const ExpertSlots& slots, int first_slot,
                                     int threads) {
  const auto count = static_cast<int>(experts.size());
  const uint64_t bytes = count * layers_[layer].expert_bytes();
  if (used_ + bytes > ring_bytes_) {
    side_->synchronize();
    used_ = 0;
  }
  // The batch is laid out as its slots are, so that it goes in one copy, or in one for each part.
  ExpertSlots batch = lay_out_slots(layers_[layer], slots.pitch > 0 ? 1 : count, &ring_[used_]);
  batch.pitch = slots.pitch;
  used_ += bytes;
  std::vector<HostStore::Copy> copies(count);
  for (int i = 0; i < count; ++i)
    copies[i] = {experts[i], {batch.matrix(i, 0), batch.matrix(i, 1), batch.matrix(i, 2)}};
  store_->copy_out(layer, copies, threads);
  if (slots.pitch > 0) return side_->upload(slots.matrix(first_slot, 0), batch.starts[0], bytes);
  for (int part = 0; part < 3; ++part) {
    if (slots.bytes[part] == 0) continue;
    side_->upload(slots.matrix(first_slot, part), batch.starts[part], batch.matrix(count, part) - batch.starts[part]);
  }
}

}  // namespace moraine
