#include "app/doctor/machine_view.h"

#include "app/http/socket.h"
#include "core/error.h"
#include "core/pages.h"
#include "core/units.h"
#include "cpu/kernels.h"
#include "cuda/loader.h"
#include "engine/self_test/tested_gpu.h"
#include "io/async/async_uring.h"
#include "tiers/disk/disk_inspect.h"

namespace moraine::doctor {
namespace {

std::string fault_of(const std::function<void()>& trial) {
  try {
    trial();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

// More than the 2 GB that some drivers take in one call, if the machine can spare it.
void try_pinning(Backend& backend, MachineView::Gpu& gpu, uint64_t available) {
  const size_t bytes = round_up(std::min(available / 4, 2 * kGiB + 64 * kMiB), 2 * kMiB);
  const Buffer memory = allocate_pages(bytes);
  const Pinning pinning = backend.pin({memory.get(), bytes}, {});
  gpu.pin_refusal = pinning.refusal;
  if (!pinning.registration) return;
  gpu.pinned = bytes;
  gpu.pinning_cost = gpu.free - std::min<uint64_t>(gpu.free, backend.info().free_bytes);
}

MachineView::Gpu examine_gpu(int ordinal, const CudaGpu& listed, const Config& config, const HostLimits& limits) {
  MachineView::Gpu gpu{listed.name, listed.total_bytes};
  gpu.fault = fault_of([&] {
    const TestedGpu tested = open_tested_gpu(ordinal, config.gpu, whole_scope(config));
    const DeviceInfo info = tested.backend->info();
    gpu.free = info.free_bytes;
    gpu.launch = info.launch;
    gpu.self_test_seconds = tested.seconds;
    gpu.fallback = tested.fallback;
    gpu.accepted_by = tested.accepted_by;
    gpu.shortfall = info.shortfall;
    gpu.has_display = info.has_display;
    try_pinning(*tested.backend, gpu, limits.available_memory);
  });
  return gpu;
}

}  // namespace

MachineView examine(const Config& config) {
  const auto& asked = config.gpu.devices;
  MachineView view{.has_nvidia_hardware = has_nvidia_hardware(),
                   .processors = probe_processors(),
                   .limits = probe_host_limits(),
                   .best_isa = std::string(cpu::select_kernels("auto").isa),
                   .kv_folder = disk::probe_tier(config.kv.dir, config.kv.disk.kind == Size::Kind::kAuto),
                   .io_uring_fault = fault_of([] { make_uring_queue(); })};
  view.wants_gpu = asked ? !asked->empty() && !config.gpu.is_emulated() : view.has_nvidia_hardware;
  if (view.wants_gpu) {
    view.cuda_fault = fault_of([&] {
      for (const CudaGpu& gpu : list_cuda_gpus())
        view.gpus.push_back(examine_gpu(static_cast<int>(view.gpus.size()), gpu, config, view.limits));
      // Opening one that is not listed tells why it is not.
      for (const int ordinal : asked.value_or(std::vector<int>())) {
        if (ordinal >= std::ssize(view.gpus)) open_cuda_backend(ordinal);
      }
    });
  }
  view.isa_fault = fault_of([&] { cpu::select_kernels(config.cpu.isa); });
  view.port_fault = fault_of([&] { http::listen_on(config.server.host, config.server.port); });
  return view;
}

}  // namespace moraine::doctor
