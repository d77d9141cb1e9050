#pragma once

#include <optional>
#include <vector>

#include "core/pinned_pages.h"
#include "engine/models/layer_run.h"
#include "engine/models/weights.h"

namespace moraine {

// A model's dense weights, loaded: a buffer on each device that runs layers, and one in pinned RAM for the pieces that
// no device has room for. The matrices' `data` is good for as long as this lives.
//
// A few matrices have a copy for each device, so the step thread calls bind() before it enqueues a device's layers.
class DenseMemory {
 public:
  struct Device {
    Backend* backend;
    LayerRun layers;
  };
  // The pieces that stay in RAM, by their index in Weights::pieces(), and the CPU's back end to load them with.
  struct InRam {
    std::vector<bool> pieces;
    Backend* cpu;
  };

  // All on one device.
  DenseMemory(Weights& weights, Backend& backend) : DenseMemory(weights, {{&backend, {}}}, {{}, nullptr}) {}
  // The devices are in the order in which they run, and the last is bound.
  DenseMemory(Weights& weights, const std::vector<Device>& devices, const InRam& in_ram);

  void bind(int device) const;
  std::span<const std::byte> in_ram() const { return ram_; }

 private:
  using Entries = std::vector<Weights::Entry*>;
  struct Binding {
    Matrix* matrix;
    const std::byte* data;
  };

  static size_t bytes_of(const Entries& entries);
  static void fill(const Entries& entries, Backend& backend, std::byte* memory);
  void allocate_ram(Backend& backend, size_t bytes);

  std::vector<Buffer> buffers_;
  std::optional<PinnedPages> pinned_;
  std::span<std::byte> ram_;
  std::vector<std::vector<Binding>> bindings_;  // by device
};

}  // namespace moraine
