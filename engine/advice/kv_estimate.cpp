#include "engine/advice/kv_estimate.h"

namespace moraine {

KvEstimate::KvEstimate(const Profile& profile) : profile_(profile) {
  const Capture::Phase& decode = profile.capture.decode;
  const ByTraffic& bytes = decode.balance.bytes;
  const auto steps = static_cast<double>(decode.balance.steps);
  measured_ = {static_cast<double>(spilled_kv_bytes(bytes)) / steps,
               static_cast<double>(bytes[kStreamedKvBytes]) / steps};
  long_steps_ = static_cast<double>(kv_bytes(bytes)) / (steps * static_cast<double>(decode.most_kv_bytes));
  if (measured_.all == 0) return;
  const Balance& unspilled = profile.unspilled_step;
  compute_delay_ = decode.balance.attention / steps - long_steps_ * unspilled.attention;
  // The disk's read-ahead and long waits take cores and cache from the dense layers too. That shows only where the
  // unspilled step has all the same work: one sequence, and no experts on the GPU.
  const ExpertCounts& experts = decode.balance.experts;
  if (decode.balance.tokens != decode.balance.steps || experts.vram_hits() + experts.link > 0) return;
  const auto rest = [](const Balance& of) { return of.gpu_busy() + of.shares[kCpuDenseShare] - of.attention; };
  compute_delay_ += std::max(0.0, rest(decode.balance) / steps - rest(unspilled));
}

// The spill that follows from a plan's tier sizes, for the profile's longest step. Once the primary tier overflows, it
// keeps all but its window of blocks for new tokens, and the rest go to RAM and then to disk. A GPU whose primary tier
// is in RAM reads all of its KV over PCIe.
KvEstimate::Spill KvEstimate::modelled(const Plan& plan) const {
  const KvSizes& kv = plan.kv;
  const double block = plan.format.tokens();
  const double all = profile_.kv_tokens();
  const double beyond =
      all <= kv.primary_blocks() * block ? 0 : all - (kv.primary_blocks() - kv.window_blocks(plan.format)) * block;
  const bool host_is_primary = kv.primary_tier() == kHostTier;
  const double tokens = host_is_primary && plan.has_gpu() ? all : beyond;
  const double on_disk = std::max(0.0, beyond - (host_is_primary ? 0 : kv.host_blocks * block));
  const double bytes = long_steps_ * static_cast<double>(plan.kv_bytes_per_token());
  return {tokens * bytes, on_disk * bytes};
}

// The measured spill, scaled by modelled(). Where spilling dominates a step, a small error in modelled() itself would
// swamp the rest of that step.
KvEstimate::Spill KvEstimate::spill(const Plan& plan) const {
  const Spill now = modelled(profile_.plan), then = modelled(plan);
  const auto scale = [&](double Spill::* part) {
    return now.*part > 0 ? then.*part * measured_.*part / now.*part : then.*part;
  };
  return {scale(&Spill::all), scale(&Spill::on_disk)};
}

// Each spilled byte is priced for the disk, for PCIe and for compute, where a *pace* is seconds a byte. If the profiled
// run spilled in the same way, with the disk or without, the paces are its own. Otherwise they come from the machine's
// bandwidths, and a GPU that spills only to RAM is credited with the attention that the transfer hides.
double KvEstimate::seconds(const Plan& plan, double link_delay) const {
  const auto [all, on_disk] = spill(plan);
  if (all == 0) return 0;
  const Balance& balance = profile_.capture.decode.balance;
  const auto per_step = [&](Share share) { return balance.shares[share] / static_cast<double>(balance.steps); };
  const double disk_pace =
      measured_.on_disk > 0 ? per_step(kDiskKvShare) / measured_.on_disk : 1 / profile_.machine.disk.bandwidth.value;
  double link_pace = profile_.limits.link ? 1 / *profile_.limits.link : 0;
  double compute_pace = 0;
  if (measured_.all > 0 && (on_disk > 0) == (measured_.on_disk > 0)) {
    link_pace = per_step(kLinkKvShare) / measured_.all;
    compute_pace = compute_delay_ / measured_.all;
  } else if (on_disk == 0 && plan.has_gpu()) {
    compute_pace = -profile_.unspilled_step.attention / static_cast<double>(profile_.capture.decode.most_kv_bytes);
  }
  return std::max(0.0, on_disk * disk_pace + all * (link_pace * link_delay + compute_pace));
}

}  // namespace moraine
