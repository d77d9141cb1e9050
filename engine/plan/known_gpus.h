#pragma once

#include <string_view>

namespace moraine {

// A card's peak figures.
struct KnownGpu {
  std::string_view name;
  double gigabytes_a_second;  // of its memory
  double teraflops;           // dense, in f16 with f32 sums
  int gibibytes = 0;          // rounded down, with ECC as it is shipped; 0 if it is sold in several sizes
};

// The card that a name stands for, as a user or the driver writes it: "4090", "rtx4090" or "NVIDIA GeForce RTX 4090".
// Null if it is none of those listed.
const KnownGpu* find_known_gpu(std::string_view name);

}  // namespace moraine
