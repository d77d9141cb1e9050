#include "app/doctor/machine_view.h"

#include "app/http/socket.h"
#include "core/error.h"
#include "core/pages.h"
#include "core/units.h"
#include "cpu/kernels.h"
#include "cuda/loader.h"
#include "io/async_uring.h"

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

MachineView::Gpu examine_gpu(int ordinal, const CudaGpu& listed) {
  MachineView::Gpu gpu{listed.name, listed.total_bytes};
  gpu.fault = fault_of([&] {
    constexpr size_t kTrial = 64 * kMiB;  // above the usual limit on locked memory
    const auto backend = open_cuda_backend(ordinal);
    gpu.free = backend->info().free_bytes;
    const Buffer memory = allocate_pages(kTrial);
    gpu.pins = backend->pin(memory.get(), kTrial) != nullptr;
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
                   .kv_folder = probe_folder(config.kv.dir),
                   .io_uring_fault = fault_of([] { make_uring_queue(); })};
  view.wants_gpu = asked ? !asked->empty() && !config.gpu.is_emulated() : view.has_nvidia_hardware;
  if (view.wants_gpu) {
    view.cuda_fault = fault_of([&] {
      for (const CudaGpu& gpu : list_cuda_gpus())
        view.gpus.push_back(examine_gpu(static_cast<int>(view.gpus.size()), gpu));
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
