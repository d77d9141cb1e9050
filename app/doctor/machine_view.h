#pragma once

#include <string>
#include <vector>

#include "io/config.h"
#include "io/disk_probe.h"
#include "io/processors.h"

namespace moraine::doctor {

// What trying each part of a machine showed. A fault is empty where the part works.
struct MachineView {
  struct Gpu {
    std::string name;
    uint64_t total = 0;
    uint64_t free = 0;
    bool pins = true;
    std::string fault;  // from opening it
  };

  bool wants_gpu = false;  // the settings name one, or leave it open on a machine with NVIDIA hardware
  bool has_nvidia_hardware = false;
  std::string cuda_fault;  // from listing the GPUs
  std::vector<Gpu> gpus;

  Processors processors;
  HostLimits limits;
  std::string best_isa;
  std::string isa_fault;  // of cpu.isa

  FolderSpace kv_folder;
  std::string io_uring_fault;
  std::string port_fault;
};

// Opens each GPU and listens on the server's port, for a moment each.
MachineView examine(const Config& config);

}  // namespace moraine::doctor
