#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/backend.h"
#include "engine/plan/company.h"
#include "io/config/config.h"
#include "io/config/machine_file.h"

namespace moraine {

// Bytes a second, and how far to trust that.
struct Rate {
  enum class Source { kAssumed, kGiven, kMeasured, kPublished };  // the last is a card's, by its name or its driver
  double value = 0;
  Source source = Source::kAssumed;
};

constexpr const char* name(Rate::Source source) {
  return std::array{"assumed", "given", "measured", "published"}[static_cast<size_t>(source)];
}

// The hardware that a plan may use, as plain data: probed by Devices, or described in a MachineFile. Sizes are bytes.
struct Machine {
  struct Host {
    uint64_t memory = 0;  // available to this process
    int cores = 1;        // physical ones, within the affinity mask and the quota
    int numa_nodes = 1;
    std::string isa = "avx2";
    Rate bandwidth;
    bool is_unified = false;  // VRAM and RAM are one pool, of `memory` bytes
    // The bytes of one model's experts, and of its dense weights, that a decode step gets through in a second, by the
    // number of threads. Where none were measured, they follow from `isa` and `bandwidth`.
    std::map<int, double> expert_rates, dense_rates;
  };
  struct Gpu {
    int ordinal = 0;
    std::string name;
    uint64_t memory = 0;              // free
    uint64_t driver_reserve = 0;      // of that, what the driver is still to take
    Rate link = {kAssumedLink};       // PCIe, from host to device
    Rate bandwidth = {kAssumedVram};  // the peak of its memory
    Rate flops = {kAssumedFlops};     // the peak of its tensor cores, in f16
    std::function<size_t(const OpLimits&)> workspace_bytes;
    std::string fault;        // why it cannot be used
    std::string pin_refusal;  // why it can pin no host memory
  };
  struct Disk {
    uint64_t free = 0;  // with what the KV folder's own files take
    Rate bandwidth = {kAssumedDisk};
    std::string fault;  // why the KV folder cannot be used
  };

  static constexpr double kAssumedLink = 25e9;
  static constexpr double kAssumedVram = 1000e9, kAssumedFlops = 165e12;  // a large GeForce
  static constexpr double kAssumedDisk = 2e9;

  Host host;
  std::vector<Gpu> gpus;  // CUDA's, by ordinal; an emulated device is made from the settings
  std::string gpu_fault;  // why none can be listed, although there is hardware or one was asked for
  Disk disk;

  // What failed reservations have taught: the most that a GPU holds, by DeviceChoice::number, and that an automatic
  // host KV tier takes.
  std::map<int, uint64_t> device_ceilings;
  uint64_t host_kv_ceiling = UINT64_MAX;
  Company company;  // see in_company()
};

// The machine as one of several models finds it. gpu.memory limits them all together.
Machine in_company(Machine machine, const Company& company);

// A guess for a host whose memory was not measured.
Rate assumed_host_bandwidth(int cores);

// The VRAM that an open card must have free once a model is loaded.
uint64_t late_reserve(bool has_display);

// A card of this size that nothing has opened.
Machine::Gpu idle_gpu(int ordinal, uint64_t memory, bool has_display = false);

// As idle_gpu(), for a card of this machine, whose free memory will be known once it is opened. The estimate is a
// little low, so that opening one idle card does not make its unopened twin look better.
Machine::Gpu unopened_gpu(int ordinal, uint64_t memory);

// Sets a card's name and its rates. `bandwidth` is its memory's if that is known, and otherwise the name may tell.
void name_gpu(Machine::Gpu& gpu, std::string name, std::optional<Rate> bandwidth);
// Makes the machine's only GPU share the host's memory.
void unify_memory(Machine& machine);

Machine machine_from(const MachineFile& file, const Config& config);

// The ordinals of the cards that the settings choose, the best first. A list in gpu.devices is returned as it
// is. Otherwise the cards are ranked by what they offer, and the driver's order decides only between equals.
std::vector<int> gpu_order(const Machine& machine, const Config& config);

// The device that the settings choose on a machine. A GPU's `place` is its index in `gpus`.
struct DeviceChoice {
  DeviceKind kind = DeviceKind::kCpu;
  // In a plan, the first is the primary GPU, and those that run layers come before the others. See Plan::Partition.
  // `memory` is as gpu.memory and the ceilings leave it, and 0 for an unusable one that was not asked for by number.
  std::vector<Machine::Gpu> gpus;

  // What tells a GPU from the others in every plan: a card's ordinal, or an emulated device's place.
  int number(int place) const { return kind == DeviceKind::kCuda ? gpus.at(place).ordinal : place; }
  // A GPU's index in reports, which list the chosen ones in the machine's order.
  int report_index(int place) const;
  // For messages, such as "GPU 1".
  std::string label(int place) const;
};

// Throws Fault::kDoesNotFit if the GPU asked for is absent or unusable: it never falls back to the CPU.
DeviceChoice choose_device(const Machine& machine, const Config& config);

// gpu.memory, for an emulated device.
uint64_t emulated_size(const Config& config, uint64_t host_memory);

}  // namespace moraine
