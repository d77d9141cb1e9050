#include "engine/advice/step_estimate.h"

#include <cmath>

#include "engine/plan/prediction.h"

namespace moraine {
namespace {

// The chance of `count` successes in `trials`.
double binomial(int trials, int count, double chance) {
  if (chance <= 0 || chance >= 1) return static_cast<double>(count == (chance <= 0 ? 0 : trials));
  double log_chance = count * std::log(chance) + (trials - count) * std::log1p(-chance);
  for (int i = 0; i < count; ++i) log_chance += std::log(static_cast<double>(trials - i) / (i + 1));
  return std::exp(log_chance);
}

}  // namespace

StepEstimate::StepEstimate(const Profile& profile, PaceProbe probe)
    : profile_(profile),
      measured_(profile.capture.decode.balance),
      probe_(std::move(probe)),
      sequences_(static_cast<double>(measured_.tokens) / static_cast<double>(measured_.steps)),
      kv_(profile) {}

// The fixed part of a step is what is left of the measured one once the changeable parts are priced under the profile's
// own settings. It is at least the measured time between steps.
double StepEstimate::speed(const Config& config, const Plan& plan) {
  const double step = measured_.wall / static_cast<double>(measured_.steps);
  const double fixed = std::max(step - changeable_seconds(profile_.config, profile_.plan), per_step(kHostShare));
  return sequences_ / (fixed + changeable_seconds(config, plan));
}

double StepEstimate::changeable_seconds(const Config& config, const Plan& plan) {
  double seconds = dense_seconds(config, plan) + expert_disk_seconds(plan);
  seconds += kv_.seconds(plan, plan.has_gpu() ? link(profile_.config) / link(config) : 1);
  if (plan.has_gpu()) seconds += per_step(kLinkStepShare) * link(profile_.config) / link(config);
  for (size_t layer = 0; layer < profile_.model.layers.size(); ++layer) seconds += expert_seconds(config, plan, layer);
  return seconds;
}

double StepEstimate::probed(int threads, const std::string& isa) {
  const auto [at, fresh] = paces_.try_emplace({threads, isa});
  if (fresh) at->second = probe_(threads, isa);
  return at->second;
}

// The pace that the run measured is the better figure, so probes only scale it to other threads and kernels.
double StepEstimate::cpu_seconds_per_byte(const Config& config, const Plan& plan) {
  if (measured_.bytes[kCpuExpertBytes] == 0) return probed(plan.threads, config.cpu.isa);
  const double pace = (measured_.shares[kCpuExpertShare] + measured_.overlap() - measured_.attention_overlap) /
                      static_cast<double>(measured_.bytes[kCpuExpertBytes]);
  if (plan.threads == profile_.plan.threads && config.cpu.isa == profile_.config.cpu.isa) return pace;
  return pace * probed(plan.threads, config.cpu.isa) / probed(profile_.plan.threads, profile_.config.cpu.isa);
}

double StepEstimate::device_seconds_per_byte(const Config& config) {
  if (profile_.plan.choice.kind == DeviceKind::kEmulated) return probed(1, config.cpu.isa);
  return 1 / device_read_rate(profile_.machine, profile_.plan);
}

double StepEstimate::link(const Config& config) const {
  return choose_device(profile_.machine, config).gpus.front().link.value;
}

double StepEstimate::dense_seconds(const Config& config, const Plan& plan) {
  if (!plan.has_gpu()) {
    return (per_step(kCpuDenseShare) - kv_.compute_delay()) * cpu_seconds_per_byte(config, plan) /
           cpu_seconds_per_byte(profile_.config, profile_.plan);
  }
  double seconds = 0;
  for (const Plan::Partition& partition : plan.partitions) {
    const Plan::Partition::DenseWork& dense = partition.dense;
    const double by_cpu = partition.host_weights.uses_cpu() ? dense.feed_forward_bytes : 0;
    const double in_ram = dense.feed_forward_bytes + dense.other_bytes;
    seconds += device_seconds_per_byte(config) * (dense.bytes - in_ram) + (in_ram - by_cpu) / link(config);
    if (by_cpu > 0) seconds += by_cpu * cpu_seconds_per_byte(config, plan);
  }
  return seconds;
}

double StepEstimate::hit_rate(const Plan& plan, size_t layer) const {
  const ExpertCounts& counts = measured_.experts;
  if (plan.held_experts() == profile_.plan.held_experts() && counts.uses() > 0) {
    return static_cast<double>(counts.vram_hits()) / static_cast<double>(counts.uses());
  }
  return profile_.hit_rates[layer][plan.held_experts()[layer]];
}

double StepEstimate::hit_rate(const Plan& plan) const {
  const size_t layers = profile_.model.layers.size();
  double rate = 0;
  for (size_t layer = 0; layer < layers; ++layer) rate += hit_rate(plan, layer) / static_cast<double>(layers);
  return rate;
}

// The expected time of one MoE layer's routed experts. With a GPU, the number of misses is binomial in the hit rate.
// For each number, whole experts are split between the CPU and PCIe, as DispatchExperts splits them, and the best split
// counts. The CPU and the GPU work at once, so a split takes as long as its slower side.
double StepEstimate::expert_seconds(const Config& config, const Plan& plan, size_t layer) {
  const ExpertLayer& experts = profile_.model.layers[layer];
  const auto bytes = static_cast<double>(experts.expert_bytes());
  const double count = experts.shape.count;
  const double touched = count * experts.touched_share(profile_.model.shape.experts_per_token, sequences_);
  if (!plan.has_gpu()) return touched * bytes * cpu_seconds_per_byte(config, plan);

  const auto uses = static_cast<int>(std::lround(touched));
  const double device = bytes * device_seconds_per_byte(config);
  const double hits = hit_rate(plan, layer);
  if (hits >= 1) return uses * device;
  const double cpu = bytes * cpu_seconds_per_byte(config, plan);
  const double fetch = bytes / link(config);
  const double handoff = per_step(kHandoffShare) / static_cast<double>(profile_.model.layers.size());
  const auto fetchable =
      plan.host_mode() == HostMode::kPinned
          ? static_cast<int>(2 * (plan.partitions.back().experts.piece_bytes / experts.expert_bytes()))
          : 0;
  double seconds = 0;
  for (int misses = 0; misses <= uses; ++misses) {
    double best = INFINITY;
    for (int fetched = 0; fetched <= std::min(misses, fetchable); ++fetched) {
      const int left = misses - fetched;
      best = std::min(best, std::max(left > 0 ? handoff + left * cpu : 0, (uses - left) * device + fetched * fetch));
    }
    seconds += binomial(uses, misses, 1 - hits) * best;
  }
  return seconds;
}

// The share of expert uses that neither VRAM nor RAM serves. Both keep the hottest experts, so the larger of the two
// decides.
double StepEstimate::disk_rate(const Plan& plan) const {
  if (plan.experts_on_disk == 0) return 0;
  const auto& layers = profile_.model.layers;
  const double kept = static_cast<double>(std::max(plan.host.experts + plan.paged_experts, plan.experts_in_vram())) /
                      static_cast<double>(profile_.model.expert_bytes());
  double missed = 0;
  for (size_t l = 0; l < layers.size(); ++l) {
    missed += 1 - profile_.hit_rates[l][static_cast<size_t>(std::min(kept, 1.0) * layers[l].shape.count)];
  }
  return missed / static_cast<double>(layers.size());
}

double StepEstimate::expert_disk_seconds(const Plan& plan) const {
  const double missed = disk_rate(profile_.plan);
  if (missed > 0) return per_step(kDiskExpertShare) * disk_rate(plan) / missed;
  const ModelShape& shape = profile_.model.shape;
  const double used = std::min(1.0, sequences_ * shape.experts_per_token / std::max(shape.experts, 1));
  return disk_rate(plan) * used * static_cast<double>(profile_.model.expert_bytes()) /
         profile_.machine.disk.bandwidth.value;
}

}  // namespace moraine
