#pragma once

#include "engine/plan/plan.h"
#include "engine/profile/capture.h"

namespace moraine {

// The result of `moraine profile`: a Capture of some steps, the machine's limits, and the advice and the verdict that
// follow from them. It refers to the engine's model, machine, settings and plan, and must not outlive the engine.
struct Profile {
  // Bytes a second, as measured on this machine.
  struct Limits {
    double ram = 0;
    std::optional<double> link;  // PCIe; none without a GPU
    std::optional<double> disk;  // none if no file was large enough to tell
  };
  struct Advice {
    std::string setting;  // "KEY=VALUE"
    double decode = 0;    // the tokens a second that are expected with it
    std::string reason;
  };
  struct Verdict {
    std::string resource;    // a ShareInfo::resource
    std::string bottleneck;  // a phrase that names the bottleneck and its causes
    std::vector<std::string> findings;
  };

  const ModelOutline& model;
  const Machine& machine;
  const Config& config;
  const Plan& plan;
  Capture capture;
  Limits limits;
  uint64_t faulted_bytes = 0;                  // that the kernel read from disk for mapped experts
  Balance unspilled_step;                      // if KV spilled: the longest step, without experts, timed as if none had
  std::vector<std::vector<double>> hit_rates;  // by MoE layer, then by cache size; see hit_curve()
  std::vector<Advice> advice;                  // the best first
  Verdict verdict;

  // The tokens of KV that the longest decode step read, over all of its sequences.
  double kv_tokens() const {
    return static_cast<double>(capture.decode.most_kv_bytes) / static_cast<double>(plan.kv_bytes_per_token());
  }

  // The bytes that a phase read from RAM: by the CPU, and by the GPU over PCIe.
  uint64_t ram_bytes(const Balance& phase) const {
    if (plan.has_gpu()) return phase.bytes[kCpuExpertBytes] + phase.bytes[kCpuKvBytes] + phase.link_bytes();
    return phase.bytes[kCpuExpertBytes] + phase.bytes[kPrimaryKvBytes] + phase.bytes[kStreamedKvBytes] +
           phase.steps * model.dense_bytes_a_step();
  }
};

}  // namespace moraine
