#include "engine/advice/verdict.h"

#include "core/units.h"
#include "cuda/loader.h"

namespace moraine {
namespace {

constexpr double kNearLimit = 0.7;  // of a bus, which is about what real reads get

// The largest share of the resource that has the most time. Time in which the GPU and the CPU overlap goes to whichever
// of them computes alone for longer, since the other waits for that one.
Share largest_share(const Balance& phase) {
  Shares shares = phase.shares;
  shares[shares[kCpuExpertShare] > shares[kGpuShare] ? kCpuExpertShare : kGpuShare] +=
      phase.overlap() - phase.attention_overlap;
  shares[kCpuDenseShare] += phase.attention_overlap;
  shares[kOverlapShare] = 0;
  const auto weight = [&](int share) {
    double all = 0;
    for (int other = 0; other < kShareCount; ++other) {
      if (std::string_view(kShares[other].resource) == kShares[share].resource) all += shares[other];
    }
    return std::pair(all, shares[share]);
  };
  int largest = 0;
  for (int share = 1; share < kShareCount; ++share) largest = weight(share) > weight(largest) ? share : largest;
  return static_cast<Share>(largest);
}

std::vector<std::string> cpu_causes(const Profile& profile, const Balance& phase) {
  const Plan& plan = profile.plan;
  const int cores = profile.machine.host.cores;
  std::vector<std::string> causes;
  if (plan.threads != cores) {
    causes.push_back(fmt::format("{} on {} cores", format_count(plan.threads, "CPU thread"), cores));
  }
  if (profile.machine.host.isa == "portable") causes.emplace_back("kernels without vector instructions");
  if (!plan.has_gpu()) return causes;
  if (plan.dense_in_ram() > 0) causes.emplace_back("dense weights that VRAM has no room for");
  if (profile.model.layers.empty()) return causes;
  if (plan.experts_in_vram() == 0) causes.emplace_back("no expert cache in VRAM");
  if (plan.host_mode() != HostMode::kPinned) {
    causes.emplace_back("experts that are not pinned, so the link takes none of them");
  } else if (phase.experts.link == 0 && profile.limits.link.value() < 0.1 * profile.limits.ram) {
    causes.push_back(fmt::format("a link too slow to take any of them ({})", format_rate(*profile.limits.link)));
  }
  return causes;
}

std::string name_bottleneck(const Profile& profile, const Balance& phase, Share share) {
  const std::string link = fmt::format("the link to the GPU ({})", format_rate(profile.limits.link.value_or(0)));
  switch (share) {
    case kCpuExpertShare:
    case kCpuDenseShare: {
      if (share == kCpuDenseShare && profile.plan.has_gpu()) {
        return "the CPU and " + link + ", which share attention over KV that does not fit in VRAM";
      }
      std::string text = share != kCpuExpertShare       ? "the CPU, computing attention and dense layers"
                         : profile.model.layers.empty() ? "the CPU, computing feed-forward layers"
                                                        : "the CPU, computing experts";
      const std::vector<std::string> causes = cpu_causes(profile, phase);
      for (size_t i = 0; i < causes.size(); ++i)
        text += (i == 0 ? ", with " : i + 1 == causes.size() ? " and " : ", ") + causes[i];
      return text;
    }
    case kFurtherGpuShare:
      return "the further GPUs, computing experts";
    case kLinkExpertShare:
      return link + ", carrying experts";
    case kLinkKvShare:
      return link + ", carrying KV that does not fit in VRAM";
    case kLinkStepShare:
      return link + ", carrying each step's inputs and results";
    case kDiskExpertShare:
      return "the disk, reading experts that do not fit in RAM";
    case kDiskKvShare:
      return "the disk, reading KV that does not fit in memory";
    case kTableShare:
      return "looking up rows of the n-gram table";
    case kHandoffShare:
      return "waiting for threads to be scheduled, at each handoff from the GPU to the CPU";
    case kHostShare:
      return "waiting between steps, for sampling, scheduling and launches";
    default:
      return "the GPU, computing";
  }
}

// For a run that no setting would speed up.
std::string hardware_remedy(const Profile& profile, const Balance& phase, Share share) {
  const std::string_view resource = kShares[share].resource;
  if (resource == "waiting") {
    return "No setting would help. Either the model is too small to keep this machine busy, and more requests at once "
           "would use it better, or other programs are taking its cores.";
  }
  // An emulated device has a core of its own.
  const int spare = profile.machine.host.cores - profile.plan.threads -
                    (profile.plan.has_gpu() && profile.plan.choice.kind == DeviceKind::kEmulated ? 1 : 0);
  if (resource == "cpu" && spare > 0) {
    return "More threads were tried, and gained under 5%. Either other programs are taking the spare cores, or RAM is "
           "at its limit.";
  }
  std::string remedy = "a faster GPU";
  if (resource == "cpu") {
    const auto read = static_cast<double>(profile.ram_bytes(phase));
    remedy = read >= kNearLimit * profile.limits.ram * phase.cpu_busy() && profile.machine.host.cores > 4
                 ? "faster RAM or more channels of it"
                 : "more or faster cores";
    remedy += profile.plan.has_gpu() ? (share == kCpuDenseShare ? ", or more VRAM" : ", or more VRAM for experts")
                                     : ", or a GPU";
  } else if (resource == "link") {
    remedy = "more VRAM, or a faster PCIe slot";
  } else if (resource == "disk") {
    remedy = "more RAM, or a faster disk";
  }
  return fmt::format("This machine's limit is reached: no setting would gain 5%, and only hardware would help: {}.",
                     remedy);
}

}  // namespace

Profile::Verdict find_bottleneck(const Profile& profile) {
  const Balance& decode = profile.capture.decode.balance;
  const Balance& prefill = profile.capture.prefill.balance;
  const Balance& phase = decode.steps > 0 ? decode : prefill;
  const Share share = largest_share(phase);
  Profile::Verdict verdict{kShares[share].resource, name_bottleneck(profile, phase, share), {}};

  if (share == kCpuExpertShare && profile.plan.has_gpu() && phase.experts.cpu > 0) {
    verdict.findings.push_back(fmt::format(
        "A busy CPU beside a GPU that works {:.0f}% of the time is normal here: the CPU computes {:.0f}% of the expert "
        "uses, since those experts are not in VRAM, and each layer waits for them. The driver's utilisation figure "
        "counts that waiting as work.",
        100 * phase.gpu_busy() / phase.wall,
        100 * static_cast<double>(phase.experts.cpu) / static_cast<double>(phase.experts.uses())));
  }
  if (decode.steps > 0 && prefill.steps > 0) {
    verdict.findings.push_back(
        fmt::format("Prefill is held back by {}.", name_bottleneck(profile, prefill, largest_share(prefill))));
  }
  // Page faults on mapped experts and an unused GPU cannot be priced from this run, so they are findings, not advice.
  const bool faults =
      static_cast<double>(profile.faulted_bytes) > 0.05 * phase.wall * profile.machine.disk.bandwidth.value;
  const bool spurns_gpu = !profile.plan.has_gpu() && has_nvidia_hardware();
  if (spurns_gpu)
    verdict.findings.emplace_back("This machine has an NVIDIA GPU, which gpu.devices = \"auto\" would use.");
  if (faults) {
    verdict.findings.push_back(fmt::format(
        "The kernel read {} of mapped experts from disk, and that time counts as the CPU's. If it recurs, RAM "
        "is short: experts.mode = \"auto\" reads them faster, and shows it as the disk's.",
        format_bytes(profile.faulted_bytes)));
  }
  const bool fixes_drafts = profile.config.speculation.tokens && decode.speculation.drafted > 0;
  if (fixes_drafts) {
    verdict.findings.push_back(fmt::format(
        "speculation.tokens fixes the number of drafts, whether or not they pay: {} of {} were accepted, and drafting "
        "took {:.0f}% of decode. With \"auto\" they are made only where they do.",
        decode.speculation.accepted, decode.speculation.drafted, 100 * decode.speculation.draft_seconds / decode.wall));
  }
  if (decode.steps > 0 && profile.advice.empty() && !faults && !spurns_gpu && !fixes_drafts)
    verdict.findings.push_back(hardware_remedy(profile, phase, share));
  return verdict;
}

}  // namespace moraine
