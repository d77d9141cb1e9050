#include "experts/vram/gpu_slots.h"

#include <algorithm>

#include "core/carver.h"
#include "io/async/uploader.h"

namespace moraine {

std::vector<int> share_slots(std::span<const ExpertLayer> layers, uint64_t budget, std::span<const int> held) {
  std::vector<int> added(layers.size());
  std::vector<uint64_t> sizes(layers.size());
  std::ranges::transform(layers, sizes.begin(), &ExpertLayer::expert_bytes);
  // The planner asks thousands of times, so the rounds in which every layer gets a slot are taken at once.
  int level = 0;
  if (held.empty() && !layers.empty()) {
    const uint64_t round = std::reduce(sizes.begin(), sizes.end());
    uint64_t rounds = budget / round;
    for (const ExpertLayer& layer : layers) rounds = std::min<uint64_t>(rounds, layer.shape.count);
    level = static_cast<int>(rounds);
    std::ranges::fill(added, level);
    budget -= rounds * round;
  }
  for (; level < Routes::kMaxExperts; ++level) {
    bool open = false;
    for (size_t l = 0; l < layers.size(); ++l) {
      const int count = added[l] + (held.empty() ? 0 : held[l]);
      if (count == layers[l].shape.count || sizes[l] > budget) continue;
      open = true;
      if (count > level) continue;
      budget -= sizes[l];
      ++added[l];
    }
    if (!open) break;
  }
  return added;
}

uint64_t slot_bytes(std::span<const ExpertLayer> layers, std::span<const int> counts) {
  uint64_t total = 0;
  for (size_t l = 0; l < counts.size(); ++l) total += counts[l] * layers[l].expert_bytes();
  return total;
}

uint64_t largest_expert(std::span<const ExpertLayer> layers) {
  uint64_t largest = 0;
  for (const ExpertLayer& layer : layers) largest = std::max(largest, layer.expert_bytes());
  return largest;
}

ExpertSlots lay_out_slots(const ExpertLayer& layer, int count, std::byte* memory) {
  ExpertSlots slots;
  for (int part = 0; part < 3; ++part) {
    slots.bytes[part] = layer.matrix_bytes[part];
    slots.starts[part] = part == 0 ? memory : slots.matrix(count, part - 1);
  }
  return slots;
}

uint64_t GpuSlots::table_bytes(std::span<const ExpertLayer> layers) {
  Carver sizes(nullptr, ExpertSlots::kAlignment);
  for (const ExpertLayer& layer : layers) {
    sizes.take<ExpertAddress>(layer.shape.count);
    sizes.take<float>(layer.extra_count());
  }
  return sizes.used();
}

GpuSlots::GpuSlots(std::span<const ExpertLayer> layers, std::span<const int> counts, Backend& backend)
    : layers_(layers), backend_(&backend), memory_(backend.allocate(table_bytes(layers) + slot_bytes(layers, counts))) {
  Carver carver(memory_.get(), ExpertSlots::kAlignment);
  for (size_t l = 0; l < layers.size(); ++l) {
    const uint64_t expert = layers[l].expert_bytes();
    slots_.push_back(lay_out_slots(layers[l], 1, carver.take<std::byte>(counts[l] * expert)));
    slots_.back().pitch = expert;
  }
  for (size_t l = 0; l < layers.size(); ++l) {
    const int count = counts[l];
    std::vector<ExpertAddress> addresses(layers[l].shape.count);
    for (int slot = 0; slot < count; ++slot) addresses[slot] = slots_[l].at(slot);
    auto* on_device = carver.take<ExpertAddress>(addresses.size());
    backend.upload(on_device, addresses.data(), addresses.size() * sizeof(ExpertAddress));
    const std::vector<float> extras = layers[l].read_extras();
    auto* device_extras = carver.take<float>(extras.size());
    if (!extras.empty()) backend.upload(device_extras, extras.data(), extras.size() * sizeof(float));
    tables_.push_back(layers[l].table_with(device_extras));
    backend.synchronize();
    tables_[l].addresses = on_device;
    tables_[l].count = count;
  }
}

void GpuSlots::address_by_expert(int layer, std::span<const int> occupants) {
  std::vector<ExpertAddress> addresses(occupants.size());
  for (int slot = 0; slot < std::ssize(occupants); ++slot) addresses.at(occupants[slot]) = slots_[layer].at(slot);
  backend_->upload(const_cast<ExpertAddress*>(tables_[layer].addresses), addresses.data(),
                   addresses.size() * sizeof(ExpertAddress));
  backend_->synchronize();
}

// Reads all the gate matrices of a layer, then up, then down, which follows the file's tensors.
void GpuSlots::load(const std::vector<std::span<const int>>& occupants) {
  Uploader uploader(*backend_);
  for (size_t l = 0; l < layers_.size(); ++l) {
    for (int part = 0; part < 3; ++part) {
      for (int slot = 0; slot < std::ssize(occupants[l]); ++slot) {
        const auto [tensor, offset, bytes] = layers_[l].extents(occupants[l][slot])[part];
        if (bytes > 0) uploader.copy(slots_[l].matrix(slot, part), *tensor->file, tensor->offset + offset, bytes);
      }
    }
  }
  uploader.finish();
}

}  // namespace moraine
