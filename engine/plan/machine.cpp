#include "engine/plan/machine.h"

#include <algorithm>

#include "core/error.h"
#include "core/units.h"
#include "cpu/cpu_backend.h"
#include "cuda/footprint.h"

namespace moraine {
namespace {

Rate given_or(std::optional<double> given, Rate otherwise) {
  return given ? Rate{*given, Rate::Source::kGiven} : otherwise;
}

Machine::Gpu emulated_gpu(const Machine& machine, const Config& config) {
  return {.ordinal = Config::Gpu::kEmulated,
          .name = "emulated device",
          .memory = emulated_size(config, machine.host.memory),
          .link = assumed_host_bandwidth(1),
          .workspace_bytes = [](const OpLimits& limits) { return cpu::workspace_bytes(limits, 1); }};
}

Machine::Gpu find_gpu(const Machine& machine, int ordinal) {
  const auto found = std::ranges::find(machine.gpus, ordinal, &Machine::Gpu::ordinal);
  if (found == machine.gpus.end()) {
    fail(Fault::kDoesNotFit, "there is no GPU {}: gpu.devices counts from 0, and this machine has {}", ordinal,
         machine.gpus.size());
  }
  return *found;
}

// The driver's share comes first from the memory that a limit leaves aside.
void limit_memory(Machine::Gpu& gpu, uint64_t limit) {
  const uint64_t aside = gpu.memory - std::min(gpu.memory, limit);
  gpu.memory -= aside;
  gpu.driver_reserve -= std::min(gpu.driver_reserve, aside);
}

}  // namespace

Rate assumed_host_bandwidth(int cores) { return {std::clamp(6e9 * cores, 12e9, 200e9)}; }

uint64_t late_reserve(bool has_display) { return has_display ? cuda::kDisplayBytes : cuda::kLateDriverBytes; }

Machine::Gpu idle_gpu(int ordinal, uint64_t memory, bool has_display) {
  return {.ordinal = ordinal,
          .memory = memory,
          .driver_reserve = cuda::kContextBytes + late_reserve(has_display),
          .workspace_bytes = cuda::workspace_bound};
}

Machine machine_from(const MachineFile& file, const Config& config) {
  Machine machine;
  machine.host = {.memory = file.memory,
                  .cores = file.cores,
                  .bandwidth = given_or(file.bandwidth, assumed_host_bandwidth(file.cores))};
  if (config.cpu.isa != "auto") machine.host.isa = config.cpu.isa;
  for (const MachineFile::Gpu& gpu : file.gpus) {
    machine.gpus.push_back(idle_gpu(static_cast<int>(machine.gpus.size()), gpu.memory, gpu.display));
    machine.gpus.back().link = given_or(gpu.link, {Machine::kAssumedLink});
  }
  machine.disk = {file.disk_free, given_or(file.disk_bandwidth, {Machine::kAssumedDisk})};
  return machine;
}

uint64_t emulated_size(const Config& config, uint64_t host_memory) {
  return config.gpu.memory.resolve(host_memory).value_or(kGiB);
}

DeviceChoice choose_device(const Machine& machine, const Config& config) {
  const auto& asked = config.gpu.devices;
  if (asked && asked->empty()) return {};
  DeviceChoice choice;
  if (config.gpu.is_emulated()) {
    choice = {DeviceKind::kEmulated, std::vector(asked.value().size(), emulated_gpu(machine, config))};
  } else {
    if (!machine.gpu_fault.empty()) throw Error(Fault::kDoesNotFit, machine.gpu_fault);
    if (!asked && machine.gpus.empty()) return {};
    choice = {DeviceKind::kCuda, asked ? std::vector<Machine::Gpu>() : machine.gpus};
    for (const int ordinal : asked.value_or(std::vector<int>())) choice.gpus.push_back(find_gpu(machine, ordinal));
    for (Machine::Gpu& gpu : choice.gpus) limit_memory(gpu, config.gpu.memory.resolve(gpu.memory).value_or(gpu.memory));
  }
  for (size_t i = 0; i < choice.gpus.size(); ++i) {
    Machine::Gpu& gpu = choice.gpus[i];
    if (!gpu.fault.empty() && (i == 0 || asked)) throw Error(Fault::kDoesNotFit, gpu.fault);
    if (!gpu.fault.empty()) gpu.memory = 0;
    if (i < machine.device_ceilings.size()) gpu.memory = std::min(gpu.memory, machine.device_ceilings[i]);
    gpu.link = given_or(config.gpu.link, gpu.link);
  }
  return choice;
}

}  // namespace moraine
