#pragma once

#include <string>
#include <vector>

#include "core/backend.h"
#include "io/config/config.h"
#include "io/probe/disk_probe.h"
#include "io/probe/processors.h"

namespace moraine::doctor {

// What trying each part of a machine showed. A fault is empty where the part works.
struct MachineView {
  struct Gpu {
    std::string name;
    uint64_t total = 0;
    uint64_t free = 0;
    std::string fault;  // from opening it, or from its self-test
    Launch launch = Launch::kOverlapped;
    std::string accepted_by;  // see TestedGpu
    double self_test_seconds = 0;
    std::string fallback;   // as in TestedGpu
    std::string shortfall;  // these three as in DeviceInfo
    bool has_display = false;
    std::string pin_refusal;
    uint64_t pinned = 0;        // by the trial
    uint64_t pinning_cost = 0;  // the VRAM that pinning those bytes took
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

// Opens and tests each GPU, and listens on the server's port, for a moment each.
MachineView examine(const Config& config);

}  // namespace moraine::doctor
