#pragma once

#include <filesystem>
#include <fstream>

#include "core/backend.h"

namespace moraine::cuda {

// What the driver tells of the selected GPU, whose kernels must be loaded. `launch` is the fastest mode that it
// supports.
DeviceInfo describe_card(int ordinal);

// Whether many rows are multiplied faster in int8 than in f16. A GeForce's tensor cores sum f16 products in f32 at a
// quarter of their int8 rate, and other cards' at half, which applying the weights' scales would eat up; so it would
// on Turing, with its fewer float units. $MORAINE_CUDA_INT8, 0 or 1, overrides this, to try either on any card.
bool prefers_int8(int ordinal);

// Whether a monitor is plugged into the card that has this folder in /sys/bus/pci/devices.
inline bool has_monitor(const std::filesystem::path& device) {
  std::error_code error;
  for (const auto& card : std::filesystem::directory_iterator(device / "drm", error)) {
    for (const auto& connector : std::filesystem::directory_iterator(card, error)) {
      std::string status;
      if (std::ifstream(connector.path() / "status") >> status && status == "connected") return true;
    }
  }
  return false;
}

}  // namespace moraine::cuda
