#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

// Names are as a user or the driver writes them: "4090", "rtx4090" or "NVIDIA GeForce RTX 4090".
namespace moraine {

// A card's peak figures. One that is sold in several sizes is listed for each.
struct KnownGpu {
  static constexpr int kUnified = -1;

  std::string_view name;
  double gigabytes_a_second;  // of its memory
  double teraflops;           // dense, in f16 with f32 sums
  int gibibytes;              // rounded down, with ECC as it is shipped; kUnified if it has only the host's memory
};

// The card that a name stands for, in the size nearest to `memory`. Null if it is none of those listed.
const KnownGpu* find_known_gpu(std::string_view name, uint64_t memory = 0);

// The memory that a name states or implies. None if the card has several sizes, or if any word might make it another.
std::optional<uint64_t> memory_named(std::string_view name);

// Whether it is of a card that the CUDA module cannot run on: one before Turing, or another maker's.
bool names_unusable_gpu(std::string_view name);

}  // namespace moraine
