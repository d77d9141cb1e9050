#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace moraine {

// A machine that is described instead of probed. Rates are bytes a second.
struct MachineFile {
  struct Gpu {
    std::optional<uint64_t> memory;  // none only if it has a name
    std::optional<double> link;
    bool display = false;
    std::optional<double> bandwidth;  // of its memory
    std::string name;
  };

  uint64_t memory = 0;
  int cores = 8;
  std::optional<double> bandwidth;
  std::vector<Gpu> gpus;
  uint64_t disk_free = 0;
  std::optional<double> disk_bandwidth;
  std::string isa = "avx2";
  bool is_unified = false;  // the GPU's memory is the host's
};

// Throws Fault::kBadInput with the line and the key at fault.
MachineFile read_machine_file(const std::filesystem::path& file);

}  // namespace moraine
