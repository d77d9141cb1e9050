#include "engine/plan/machine.h"

#include <algorithm>
#include <tuple>

#include "core/error.h"
#include "core/units.h"
#include "cpu/cpu_backend.h"
#include "cuda/footprint.h"
#include "engine/plan/known_gpus.h"

namespace moraine {
namespace {

Rate given_or(std::optional<double> given, Rate otherwise) {
  return given ? Rate{*given, Rate::Source::kGiven} : otherwise;
}

bool names_unified_gpu(const MachineFile::Gpu& gpu) {
  const KnownGpu* known = find_known_gpu(gpu.name);
  return known != nullptr && known->gibibytes == KnownGpu::kUnified;
}

Machine::Gpu described_gpu(const MachineFile& file, int ordinal) {
  const MachineFile::Gpu& given = file.gpus[ordinal];
  if (names_unified_gpu(given) && file.gpus.size() > 1) {
    bad_input("the machine file's GPU {} shares the host's memory, so there can be no other", quote(given.name));
  }
  const bool is_unusable = names_unusable_gpu(given.name);
  std::optional<uint64_t> memory = given.memory;
  if (!memory) memory = is_unusable ? 0 : names_unified_gpu(given) ? file.memory : memory_named(given.name);
  if (!memory) {
    bad_input(
        R"(the machine file's GPU {} is no name from which Moraine can tell the size of one card: give each card a )"
        R"([[gpu]] with its memory, such as memory = "16GiB")",
        quote(given.name));
  }
  Machine::Gpu gpu = idle_gpu(ordinal, *memory, given.display);
  gpu.link = given_or(given.link, {Machine::kAssumedLink});
  name_gpu(gpu, given.name,
           given.bandwidth ? std::optional(Rate{*given.bandwidth, Rate::Source::kGiven}) : std::nullopt);
  if (is_unusable) {
    gpu.fault = fmt::format("Moraine cannot use {}: it needs an NVIDIA card of the Turing generation (RTX 20) or later",
                            quote(given.name));
  }
  return gpu;
}

Machine::Gpu emulated_gpu(const Machine& machine, const Config& config) {
  return {.ordinal = Config::Gpu::kEmulated,
          .name = "emulated device",
          .memory = emulated_size(config, machine.host.memory + machine.company.taken.host),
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
Machine::Gpu within_limit(Machine::Gpu gpu, const Machine& machine, const Config& config) {
  const uint64_t limit = config.gpu.memory.resolve(gpu.memory).value_or(gpu.memory);
  const uint64_t aside = gpu.memory - std::min(gpu.memory, limit);
  gpu.memory -= aside;
  gpu.driver_reserve -= std::min(gpu.driver_reserve, aside);
  gpu.memory -= std::min(gpu.memory, machine.company.taken.on_gpu(gpu.ordinal));
  return gpu;
}

// Negative on a card that is too full even for the driver.
int64_t room_on(const Machine::Gpu& gpu) { return static_cast<int64_t>(gpu.memory - gpu.driver_reserve); }

// The order from which the planner starts. A measured PCIe rate does not count: only the cards that run layers are ever
// measured, so the choice would change from run to run.
auto merit(const Machine::Gpu& gpu, const Machine& machine, const Config& config) {
  const bool usable = gpu.fault.empty();
  const bool pins = gpu.pin_refusal.empty();
  const double link = gpu.link.source == Rate::Source::kGiven ? gpu.link.value : Machine::kAssumedLink;
  return std::tuple(usable, room_on(within_limit(gpu, machine, config)), pins, gpu.bandwidth.value, link, room_on(gpu),
                    gpu.memory, gpu.name, -gpu.ordinal);
}

}  // namespace

Machine in_company(Machine machine, const Company& company) {
  const uint64_t ram = company.taken.host + (machine.host.is_unified ? company.taken.vram() : 0);
  machine.host.memory -= std::min(machine.host.memory, ram);
  machine.company = company;
  return machine;
}

Rate assumed_host_bandwidth(int cores) { return {std::clamp(6e9 * cores, 12e9, 200e9)}; }

uint64_t late_reserve(bool has_display) { return has_display ? cuda::kDisplayBytes : cuda::kLateDriverBytes; }

Machine::Gpu idle_gpu(int ordinal, uint64_t memory, bool has_display) {
  return {.ordinal = ordinal,
          .memory = memory,
          .driver_reserve = cuda::kContextBytes + late_reserve(has_display),
          .workspace_bytes = cuda::workspace_bound};
}

Machine::Gpu unopened_gpu(int ordinal, uint64_t memory) {
  constexpr uint64_t kLargestContext = kGiB;
  Machine::Gpu gpu = idle_gpu(ordinal, memory);
  gpu.driver_reserve += kLargestContext - cuda::kContextBytes;
  return gpu;
}

// A card that is known only by its bandwidth is taken to compute in proportion.
void name_gpu(Machine::Gpu& gpu, std::string name, std::optional<Rate> bandwidth) {
  gpu.name = std::move(name);
  const KnownGpu* known = find_known_gpu(gpu.name, gpu.memory);
  if (known != nullptr) gpu.bandwidth = {1e9 * known->gigabytes_a_second, Rate::Source::kPublished};
  gpu.bandwidth = bandwidth.value_or(gpu.bandwidth);
  gpu.flops = known != nullptr ? Rate{1e12 * known->teraflops, Rate::Source::kPublished}
                               : Rate{gpu.bandwidth.value / Machine::kAssumedVram * Machine::kAssumedFlops};
}

// The host's figure for the memory serves for a GPU that has none. A copy both reads and writes it.
void unify_memory(Machine& machine) {
  Machine::Host& host = machine.host;
  Machine::Gpu& gpu = machine.gpus.front();
  host.is_unified = true;
  if (gpu.bandwidth.source == Rate::Source::kAssumed) name_gpu(gpu, gpu.name, host.bandwidth);
  if (gpu.link.source == Rate::Source::kAssumed) gpu.link = {gpu.bandwidth.value / 2};
}

Machine machine_from(const MachineFile& file, const Config& config) {
  Machine machine;
  machine.host = {.memory = file.memory,
                  .cores = file.cores,
                  .isa = config.cpu.isa != "auto" ? config.cpu.isa : file.isa,
                  .bandwidth = given_or(file.bandwidth, assumed_host_bandwidth(file.cores))};
  for (int ordinal = 0; ordinal < std::ssize(file.gpus); ++ordinal)
    machine.gpus.push_back(described_gpu(file, ordinal));
  if (file.is_unified || std::ranges::any_of(file.gpus, names_unified_gpu)) unify_memory(machine);
  machine.disk = {file.disk_free, given_or(file.disk_bandwidth, {Machine::kAssumedDisk})};
  return machine;
}

uint64_t emulated_size(const Config& config, uint64_t host_memory) {
  return config.gpu.memory.resolve(host_memory).value_or(kGiB);
}

std::vector<int> gpu_order(const Machine& machine, const Config& config) {
  if (config.gpu.devices) return *config.gpu.devices;
  std::vector<Machine::Gpu> ranked = machine.gpus;
  std::ranges::sort(ranked, std::greater(), [&](const Machine::Gpu& gpu) { return merit(gpu, machine, config); });
  std::vector<int> ordinals(ranked.size());
  std::ranges::transform(ranked, ordinals.begin(), &Machine::Gpu::ordinal);
  return ordinals;
}

int DeviceChoice::report_index(int place) const {
  int before = 0;
  for (int other = 0; other < std::ssize(gpus); ++other) before += number(other) < number(place) ? 1 : 0;
  return before;
}

std::string DeviceChoice::label(int place) const {
  if (kind == DeviceKind::kCuda) return fmt::format("GPU {}", number(place));
  return place == 0 ? "device" : fmt::format("device {}", place + 1);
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
    choice.kind = DeviceKind::kCuda;
    for (const int ordinal : gpu_order(machine, config)) {
      choice.gpus.push_back(within_limit(find_gpu(machine, ordinal), machine, config));
    }
  }
  for (int place = 0; place < std::ssize(choice.gpus); ++place) {
    Machine::Gpu& gpu = choice.gpus[place];
    if (!gpu.fault.empty() && (place == 0 || asked)) throw Error(Fault::kDoesNotFit, gpu.fault);
    if (!gpu.fault.empty()) gpu.memory = 0;
    if (choice.kind == DeviceKind::kEmulated) gpu.memory -= std::min(gpu.memory, machine.company.taken.on_gpu(place));
    const auto ceiling = machine.device_ceilings.find(choice.number(place));
    if (ceiling != machine.device_ceilings.end()) gpu.memory = std::min(gpu.memory, ceiling->second);
    gpu.link = given_or(config.gpu.link, gpu.link);
  }
  return choice;
}

}  // namespace moraine
