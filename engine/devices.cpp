#include "engine/devices.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"
#include "cpu/cpu_backend.h"
#include "cpu/emulated/emulated_backend.h"
#include "cpu/probe/bandwidth.h"
#include "cpu/probe/expert_probe.h"
#include "cuda/loader.h"
#include "engine/self_test/tested_gpu.h"
#include "io/probe/disk_probe.h"
#include "tiers/disk/disk_inspect.h"

namespace moraine {
namespace {

Machine probe_host(const Config& config, const Runtime& runtime) {
  const int cores = runtime.cores();
  const FolderSpace folder = disk::probe_tier(config.kv.dir, config.kv.disk.kind == Size::Kind::kAuto);
  return {.host = {0, cores, runtime.processors().numa_nodes, std::string(runtime.kernels().isa),
                   assumed_host_bandwidth(cores)},
          .disk = {.free = folder.free, .fault = folder.fault}};
}

// The first shard may hold only metadata.
const File& largest_file(const ModelFiles& model) {
  return *std::ranges::max_element(model.shards(), {}, [](const Gguf& shard) { return shard.file->size(); })->file;
}

std::string disk_key(const ModelFiles& model) { return "file system " + file_system_of(largest_file(model)); }

}  // namespace

Devices::Devices(const Config& config, SelfTestScope scope, EmulatorFactory emulator, std::shared_ptr<Runtime> runtime)
    : config_(config),
      scope_(std::move(scope)),
      emulator_(std::move(emulator)),
      runtime_(runtime ? std::move(runtime) : std::make_shared<Runtime>(config)),
      processors_(runtime_->processors()),
      kernels_(runtime_->kernels()),
      machine_(probe_host(config, *runtime_)),
      team_(runtime_->team()) {
  recall(machine_.host.bandwidth, host_key());
  reopen();
}

void Devices::join(const Company& company) { machine_ = in_company(machine_, company); }

void Devices::reopen() {
  backends_.clear();
  const auto& asked = config_.gpu.devices;
  const bool has_gpu = asked ? !asked->empty() : has_nvidia_hardware();
  if (has_gpu && !config_.gpu.is_emulated()) list_gpus();
  machine_.host.memory = runtime_->whole_ram(probe_host_limits().available_memory, machine_.host.is_unified);
  if (!has_gpu) backends_[0] = cpu::make_backend(team_, kernels_);
  if (config_.gpu.is_emulated()) open(0);
  join(machine_.company);
}

void Devices::list_gpus() {
  machine_.gpus.clear();
  try {
    for (const CudaGpu& gpu : list_cuda_gpus()) {
      machine_.gpus.push_back(unopened_gpu(static_cast<int>(machine_.gpus.size()), gpu.total_bytes));
      const Rate bandwidth{gpu.bandwidth, Rate::Source::kPublished};
      name_gpu(machine_.gpus.back(), gpu.name, gpu.bandwidth > 0 ? std::optional(bandwidth) : std::nullopt);
      runtime_->recall(machine_.gpus.back());
      if (gpu.is_integrated && machine_.gpus.size() == 1) unify_memory(machine_);
    }
  } catch (const Error& error) {
    machine_.gpu_fault = has_nvidia_hardware() ? "" : "gpu.devices asks for a GPU, but no NVIDIA card was found; ";
    machine_.gpu_fault += error.what();
  }
}

bool Devices::open(int number) {
  if (backends_.contains(number)) return false;
  std::unique_ptr<Backend>& backend = backends_[number];
  if (config_.gpu.is_emulated()) {
    backend = emulator_ ? emulator_(kernels_)
                        : cpu::make_emulated_backend(kernels_,
                                                     {emulated_size(config_, machine_.host.memory), config_.gpu.link});
    return false;
  }
  Machine::Gpu* gpu = gpu_at(number);
  if (gpu == nullptr) return false;
  try {
    TestedGpu tested = open_tested_gpu(gpu->ordinal, config_.gpu, scope_);
    backend = std::move(tested.backend);
    const DeviceInfo info = backend->info();
    for (const std::string& warning : {tested.fallback, info.shortfall}) {
      if (!warning.empty()) log::warning("GPU {}: {}", gpu->ordinal, warning);
    }
    // An integrated GPU calls the page cache taken, though it would be given up.
    const uint64_t pool = machine_.host.memory + machine_.company.taken.vram();
    gpu->memory = machine_.host.is_unified ? pool : info.free_bytes;
    gpu->driver_reserve = late_reserve(info.has_display);
    runtime_->find_whole(*gpu);
    gpu->pin_refusal = info.pin_refusal;
    gpu->workspace_bytes = [opened = backend.get()](const OpLimits& limits) { return opened->workspace_bytes(limits); };
    recall(gpu->link, link_key(*gpu));
  } catch (const Error& error) {
    gpu->fault = error.what();
  }
  return true;
}

Machine::Gpu* Devices::gpu_at(int number) {
  return number < std::ssize(machine_.gpus) ? &machine_.gpus[number] : nullptr;
}

void Devices::recall(Rate& rate, const std::string& key) const {
  if (const auto known = rates_.recall(key)) rate = {*known, Rate::Source::kMeasured};
}

std::string Devices::host_key() const {
  return fmt::format("{}, {} cores, {} NUMA nodes, {} {} threads", processors_.model, processors_.cores,
                     processors_.numa_nodes, team_.size(), kernels_.isa);
}

std::string Devices::link_key(const Machine::Gpu& gpu) const {
  return fmt::format("{} to GPU {}, {}", processors_.model, gpu.ordinal, gpu.name);
}

void Devices::recall_disk_rate(const ModelFiles& model) { recall(machine_.disk.bandwidth, disk_key(model)); }

double Devices::measure_host_rate(uint64_t bytes) {
  bytes = std::clamp(probe_host_limits().available_memory / 4, 16 * kMiB, bytes);
  const double rate = cpu::measure_read_bandwidth(team_, kernels_, bytes);
  machine_.host.bandwidth = {rates_.remember(host_key(), rate), Rate::Source::kMeasured};
  return rate;
}

double Devices::measure_host_rate() { return measure_host_rate(2 * kGiB); }

// Several times the last-level cache that the team's cores have, so that RAM is what is measured.
uint64_t Devices::sample_bytes() const {
  return std::clamp(64 * kMiB * std::min(team_.size(), machine_.host.cores), 256 * kMiB, 2 * kGiB);
}

double Devices::sample_host_rate() { return measure_host_rate(sample_bytes()); }

void Devices::learn_host_rate() {
  if (machine_.host.bandwidth.source != Rate::Source::kAssumed) return;
  try {
    runtime_->steps().run_between_steps([&] { sample_host_rate(); });
  } catch (const Error& error) {
    log::warning("the bandwidth of RAM is assumed: {}", error.what());
  }
}

void Devices::learn_disk_rate(const ModelFiles& model) {
  recall_disk_rate(model);
  if (machine_.disk.bandwidth.source != Rate::Source::kAssumed) return;
  if (const auto rate = measure_read_rate(largest_file(model))) {
    machine_.disk.bandwidth = {rates_.remember(disk_key(model), *rate), Rate::Source::kMeasured};
  }
}

void Devices::learn_link_rate(int number, const std::function<double()>& measure) {
  Machine::Gpu* gpu = gpu_at(number);
  if (gpu == nullptr || gpu->link.source != Rate::Source::kAssumed) return;
  gpu->link = {rates_.remember(link_key(*gpu), measure()), Rate::Source::kMeasured};
}

double Devices::link_rate(int number) const {
  const DeviceChoice choice = choose_device(machine_, config_);
  int place = 0;
  while (choice.number(place) != number) ++place;
  return choice.gpus.at(place).link.value;
}

// The sample is as large as the model, up to several times the last-level cache, so that caches help as much as they
// will. An emulated device has one thread.
void Devices::learn_decode_rate(const ModelOutline& model) {
  const uint64_t bytes = std::min(
      {model.dense_bytes_a_step() + model.expert_bytes(), sample_bytes(), probe_host_limits().available_memory / 4});
  const auto length = std::chrono::microseconds(std::clamp<uint64_t>(bytes / 1000, 4000, 120'000));
  const auto rate_of = [&](cpu::Team& team, const ExpertTable& matrices, int at_once) {
    const std::string key = fmt::format("{}; {} of them decode 2^{} bytes of {} and {}, {} at once of {} by {}",
                                        host_key(), team.size(), std::bit_width(bytes), info(matrices.gate_type).name,
                                        info(matrices.down_type).name, at_once, matrices.width, matrices.hidden);
    if (const std::optional<double> known = rates_.recall(key)) return *known;
    return rates_.remember(key, 1 / cpu::measure_expert_pace(team, kernels_, matrices, at_once, bytes, length));
  };
  const auto learn = [&](cpu::Team& team) {
    machine_.host.dense_rates[team.size()] = rate_of(team, model.typical_dense(), 1);
    if (model.layers.empty()) return;
    machine_.host.expert_rates[team.size()] = rate_of(team, model.typical_matrices(), model.shape.experts_per_token);
  };
  try {
    runtime_->steps().run_between_steps([&] { learn(team_); });
    if (config_.gpu.is_emulated() && team_.size() > 1) {
      cpu::Team one(1);
      learn(one);
    }
  } catch (const Error& error) {
    log::warning("the CPU's speed is assumed: {}", error.what());
  }
}

}  // namespace moraine
