#include "cuda/card.h"

#include <array>
#include <cstdlib>

#include "core/ascii.h"
#include "core/error.h"
#include "cuda/pinning.h"

namespace moraine::cuda {
namespace {

std::filesystem::path pci_folder(int ordinal) {
  std::array<char, 32> address{};
  check(cudaDeviceGetPCIBusId(address.data(), address.size(), ordinal), "describe the GPU");
  return "/sys/bus/pci/devices/" + ascii::lower(address.data());
}

// For the tests and benchmarks, which have no settings.
bool is_overlap_forbidden() {
  const char* wanted = std::getenv("MORAINE_CUDA_OVERLAP");
  return wanted != nullptr && std::string_view(wanted) == "0";
}

}  // namespace

bool prefers_int8(int ordinal) {
  if (const char* wanted = std::getenv("MORAINE_CUDA_INT8")) return std::string_view(wanted) == "1";
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU");
  return properties.major >= 8 && std::string_view(properties.name).find("GeForce") != std::string_view::npos;
}

DeviceInfo describe_card(int ordinal) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU");
  int watchdog = 0;
  check(cudaDeviceGetAttribute(&watchdog, cudaDevAttrKernelExecTimeout, ordinal), "describe the GPU");
  // PTX for an older card, which the driver has JIT-compiled for this one, uses only the older card's instructions.
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, all_kernels().front()), "describe a kernel");

  DeviceInfo card{.kind = DeviceKind::kCuda,
                  .name = properties.name,
                  .launch = code.ptxVersion >= 90 && !is_overlap_forbidden() ? Launch::kOverlapped : Launch::kGraph,
                  .has_display = watchdog != 0 || has_monitor(pci_folder(ordinal)),
                  .has_watchdog = watchdog != 0,
                  .pin_refusal = find_pin_refusal(ordinal)};
  // Ampere brought cp.async, and Hopper programmatic dependent launch. No kernel uses anything later.
  if (code.ptxVersion / 10 < std::min(properties.major, 9)) {
    card.shortfall = fmt::format(
        "this build has no kernels of its own for {}, so it is falling back to slower ones for sm_{}; build with "
        "-DCMAKE_CUDA_ARCHITECTURES={}{}",
        card.name, code.ptxVersion, properties.major, properties.minor);
  }
  return card;
}

}  // namespace moraine::cuda
