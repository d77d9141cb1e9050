#include "engine/plan/throughput.h"

namespace moraine {
namespace {

// Not measured, but from what other engines reach: the share of a GPU's peak that a prompt gets, and its empty layers a
// second.
constexpr double kTensorEfficiency = 0.3, kGpuLayers = 20e3;
// Measured on two threads: what a layer costs the CPU beyond its weights. The threads' barriers grow with their number.
constexpr double kCpuLayerSeconds = 3e-6, kBarrierSeconds = 1e-6;

// Measured at 3.5 GHz. AMX's figure has its gain over AVX-512 in a whole prefill, which is less than its kernel's gain.
// NEON is not measured, and is taken for AVX2.
Throughput core_throughput(std::string_view isa) {
  if (isa == "amx") return {16e9, 155e9};
  if (isa == "avx512") return {16e9, 110e9};
  return isa == "portable" ? Throughput{1e9, 4e9} : Throughput{14e9, 70e9};
}

}  // namespace

// For another number of threads than was measured, the nearest measurement is scaled, within RAM's bandwidth.
Throughput cpu_throughput(const Machine::Host& host, int threads, Reading reading) {
  const std::map<int, double>& rates =
      reading == Reading::kDense || host.expert_rates.empty() ? host.dense_rates : host.expert_rates;
  const Throughput core = core_throughput(host.isa);
  const int cores = std::min(threads, host.cores);
  const double most = kMemoryEfficiency * host.bandwidth.value;
  double bytes = std::min(cores * core.bytes, most);
  if (!rates.empty()) {
    auto nearest = rates.lower_bound(threads);
    if (nearest == rates.end()) --nearest;
    const auto [measured_threads, rate] = *nearest;
    bytes = std::min(rate * cores / std::min(measured_threads, host.cores), std::max(rate, most));
  }
  return {bytes, cores * core.products, 1 / (kCpuLayerSeconds + kBarrierSeconds * cores), !rates.empty()};
}

Throughput device_throughput(const Machine& machine, const Plan& plan, const Plan::Partition& partition,
                             Reading reading) {
  if (plan.imitates_gpu) {
    constexpr double kTimesTheCpu = 20;
    const Throughput cpu = cpu_throughput(machine.host, plan.threads, reading);
    return {kTimesTheCpu * cpu.bytes, kTimesTheCpu * cpu.products, INFINITY};
  }
  if (plan.choice.kind != DeviceKind::kCuda)
    return cpu_throughput(machine.host, plan.has_gpu() ? 1 : plan.threads, reading);
  const Machine::Gpu& gpu = plan.choice.gpus[partition.place];
  return {kMemoryEfficiency * gpu.bandwidth.value, kTensorEfficiency * gpu.flops.value / 2, kGpuLayers};
}

double link_throughput(const Machine& machine, const Plan& plan, const Plan::Partition& partition) {
  return kLinkEfficiency * std::min(plan.choice.gpus[partition.place].link.value, machine.host.bandwidth.value);
}

}  // namespace moraine
