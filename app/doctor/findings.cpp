#include "app/doctor/findings.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "core/units.h"
#include "engine/plan/machine.h"

namespace moraine::doctor {
namespace {

using enum Finding::Status;

// Errors that have a fix end with it, after a semicolon or else after a colon.
Finding from_error(std::string check, const std::string& error, std::string_view other_fix) {
  for (const char* separator : {"; ", ": "}) {
    const size_t at = error.rfind(separator);
    if (at == std::string::npos) continue;
    const std::string rest = error.substr(at + 2);
    for (const char* verb : {"build ", "change ", "check ", "install ", "see ", "stop ", "update "}) {
      if (rest.starts_with(verb)) return {std::move(check), kFault, error.substr(0, at), rest};
    }
  }
  return {std::move(check), kFault, error, std::string(other_fix)};
}

constexpr std::string_view kUseTheCpu = "check nvidia-smi and gpu.devices; to use the CPU alone, set gpu.devices=none";

Finding check_driver(const MachineView& view, const std::vector<int>& cards) {
  if (!view.wants_gpu) {
    return {"gpu", kOk,
            view.has_nvidia_hardware ? "not checked, since gpu.devices names no NVIDIA GPU"
                                     : "no NVIDIA GPU was found, so models run on the CPU"};
  }
  if (!view.cuda_fault.empty()) {
    Finding finding = from_error("driver", view.cuda_fault, kUseTheCpu);
    if (view.has_nvidia_hardware || !view.gpus.empty()) return finding;
    finding.detail = "gpu.devices asks for a GPU, but no NVIDIA card was found; " + finding.detail;
    if (finding.fix != kUseTheCpu) finding.fix += "; to use the CPU alone, set gpu.devices=none";
    return finding;
  }
  std::string detail = "works with this build, and shows " + format_count(std::ssize(view.gpus), "GPU");
  if (view.gpus.size() > 1 && !cards.empty()) detail += fmt::format("; GPU {} is the primary one", cards.front());
  return {"driver", kOk, detail};
}

Finding check_gpu(const MachineView::Gpu& gpu, size_t ordinal) {
  const std::string check = fmt::format("gpu {}", ordinal);
  if (!gpu.fault.empty()) return from_error(check, gpu.fault, kUseTheCpu);
  const std::string memory = fmt::format("{}{}, {} of {} free", gpu.name, gpu.has_display ? " with a display" : "",
                                         format_bytes(gpu.free), format_bytes(gpu.total));
  // A desktop and Moraine's own context take a little of any card.
  constexpr uint64_t kOrdinary = 2 * kGiB;
  const uint64_t taken = gpu.total - std::min(gpu.total, gpu.free);
  const bool full = gpu.free < gpu.total / 8;
  if (!full && taken <= std::max(kOrdinary, gpu.total / 4)) return {check, kOk, memory};
  return {check, full ? kFault : kWarning,
          fmt::format("{}: another process {}", memory, full ? "has filled it" : "holds much of it"),
          "find it with nvidia-smi and stop it, or choose another card with gpu.devices"};
}

Finding check_kernels(const MachineView::Gpu& gpu, size_t ordinal) {
  const std::string check = fmt::format("kernels {}", ordinal);
  if (!gpu.fallback.empty()) {
    return {check, kFault, gpu.fallback,
            fmt::format("update the NVIDIA driver, or accept that with {}", gpu.accepted_by)};
  }
  return {check, kOk,
          fmt::format("every op and type agrees with the CPU, tested in {:.2f} s; {}", gpu.self_test_seconds,
                      describe(gpu.launch))};
}

bool is_chosen(size_t ordinal, const Config& config) {
  return !config.gpu.devices || std::ranges::count(*config.gpu.devices, static_cast<int>(ordinal)) > 0;
}

// What is wrong with a card that the settings leave out stops nothing.
Finding left_out(Finding finding) { return {std::move(finding.check), kOk, "not in gpu.devices; " + finding.detail}; }

// The usable cards that the settings choose, in the order that a plan gives them: the primary GPU first.
std::vector<int> cards_in_use(const MachineView& view, const Config& config) {
  Machine machine;
  for (const MachineView::Gpu& gpu : view.gpus) {
    machine.gpus.push_back({.ordinal = static_cast<int>(machine.gpus.size()),
                            .name = gpu.name,
                            .memory = gpu.free,
                            .driver_reserve = late_reserve(gpu.has_display),
                            .fault = gpu.fault,
                            .pin_refusal = gpu.pin_refusal});
  }
  std::vector<int> ordinals = gpu_order(machine, config);
  std::erase_if(ordinals, [&](int ordinal) {
    return ordinal < 0 || ordinal >= std::ssize(view.gpus) || !view.gpus[ordinal].fault.empty();
  });
  return ordinals;
}

Finding check_pinning(const MachineView& view, const Config& config) {
  const MachineView::Gpu* worst = nullptr;
  for (const int ordinal : cards_in_use(view, config)) {
    const MachineView::Gpu& gpu = view.gpus[ordinal];
    if (worst == nullptr || (worst->pin_refusal.empty() && !gpu.pin_refusal.empty())) worst = &gpu;
  }
  if (worst == nullptr) return {"pinning", kOk, "not checked, with no GPU in use"};
  if (worst->pin_refusal.empty()) {
    return {"pinning", kOk,
            fmt::format("the GPU can read RAM in place; pinning {} took {} of VRAM", format_bytes(worst->pinned),
                        format_bytes(worst->pinning_cost))};
  }
  const std::string refusal = fmt::format("the driver refuses to pin RAM ({})", worst->pin_refusal);
  const std::string fix = "use Linux itself and not WSL, or another version of the NVIDIA driver";
  if (config.experts.mode == "mmap") {
    return {"pinning", kWarning, refusal + ", so copies to and from kv.host are slow", fix};
  }
  return {"pinning", kFault, refusal + ", so prompts are slower and the CPU computes every miss of a decode step",
          fix + "; or accept that with experts.mode=mmap"};
}

Finding check_isa(const MachineView& view) {
  if (!view.isa_fault.empty()) return {"isa", kFault, view.isa_fault, "set cpu.isa=auto"};
  if (view.best_isa != "portable") return {"isa", kOk, view.best_isa + " kernels"};
  return {"isa", kWarning,
          "the processor shows neither AVX2 nor NEON dot products, so the portable kernels run, which are many times "
          "slower",
          "in a virtual machine, pass the host's processor through (QEMU: -cpu host)"};
}

Finding check_cores(const MachineView& view) {
  const Processors& processors = view.processors;
  const int usable = usable_cores(processors, view.limits);
  const std::string found =
      fmt::format("{}: {}, {}", ascii::trim(processors.model), format_count(processors.cores, "physical core"),
                  format_count(processors.numa_nodes, "NUMA node"));
  if (usable == processors.cores) return {"cpu", kOk, found};
  return {"cpu", kWarning, fmt::format("{}, but a cgroup's quota allows only {}", found, usable),
          "for more speed, raise the quota (docker --cpus, or systemd's CPUQuota)"};
}

Finding check_memory(const HostLimits& limits) {
  const std::string found = format_bytes(limits.available_memory) + " available";
  if (!limits.memory_is_capped) return {"memory", kOk, found + ", reclaimable page cache included"};
  return {"memory", kWarning, found + " under a cgroup's limit, although the machine has more",
          "for larger models, raise the limit (docker --memory, or systemd's MemoryMax)"};
}

bool uses_disk(const Config& config) { return config.kv.disk.resolve(kGiB) != 0; }

Finding check_disk(const FolderSpace& folder, const Config& config) {
  if (!uses_disk(config)) return {"disk", kOk, "not used, since kv.disk is 0"};
  if (!folder.fault.empty()) return {"disk", kFault, folder.fault, "set kv.dir to a folder of yours, or kv.disk=0"};
  return {"disk", kOk,
          fmt::format("{} free for the KV cache at {}", format_bytes(folder.free), quote(config.kv.dir.native()))};
}

Finding check_io_uring(const std::string& fault, const Config& config) {
  if (fault.empty()) return {"io_uring", kOk, "allowed"};
  if (!uses_disk(config) || config.kv.io == "threads")
    return {"io_uring", kOk, fault + ", and these settings do not use it"};
  const char* effect = config.kv.io == "io_uring" ? ", and kv.io requires it, so the disk tier cannot open"
                                                  : ", so the disk tier would read through slower threads";
  return {"io_uring", kFault, fault + effect,
          "allow it (in Docker, with a seccomp profile that has the io_uring calls; else `sysctl "
          "kernel.io_uring_disabled=0`), or accept threads with kv.io=threads"};
}

Finding check_port(const std::string& fault, const Config::Server& server) {
  if (!fault.empty()) return from_error("port", fault, "set server.host and server.port to an address that is yours");
  return {"port", kOk, fmt::format("port {} of {} is free", server.port, server.host)};
}

}  // namespace

std::vector<Finding> diagnose(const MachineView& view, const Config& config) {
  std::vector<Finding> findings = {check_driver(view, cards_in_use(view, config))};
  for (size_t i = 0; i < view.gpus.size(); ++i) {
    const auto add = [&](const Finding& finding) {
      findings.push_back(is_chosen(i, config) ? finding : left_out(finding));
    };
    add(check_gpu(view.gpus[i], i));
    if (view.gpus[i].fault.empty()) add(check_kernels(view.gpus[i], i));
    if (!view.gpus[i].shortfall.empty())
      add(from_error(fmt::format("build {}", i), view.gpus[i].shortfall, kUseTheCpu));
  }
  findings.insert(findings.end(),
                  {check_pinning(view, config), check_cores(view), check_isa(view), check_memory(view.limits),
                   check_disk(view.kv_folder, config), check_io_uring(view.io_uring_fault, config),
                   check_port(view.port_fault, config.server)});
  return findings;
}

}  // namespace moraine::doctor
