#include "cpu/kernels.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include "core/error.h"
#include "core/log.h"
#include "cpu/probe/amx_probe.h"

namespace moraine::cpu {

namespace generic {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
extern const Kernels kAmxKernels;
}  // namespace avx512
namespace neon {
extern const Kernels kKernels;
}

namespace {

#ifdef __x86_64__
bool amx_works() {
  if (!has_amx()) return false;
  if (!request_amx()) {
    log::warning("AMX is not used: the operating system does not grant it (Linux does from 5.16)");
    return false;
  }
  if (!multiply_alike(avx512::kAmxKernels, avx512::kKernels)) {
    log::warning("AMX is not used: in a check at start, its products differed from AVX-512's");
    return false;
  }
  return true;
}
#endif

std::vector<const Kernels*> find_kernels([[maybe_unused]] bool try_amx) {
  std::vector<const Kernels*> supported = {&generic::kKernels};
#ifdef __x86_64__
  // Every processor with both of these has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return supported;
  supported.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    supported.push_back(&avx512::kKernels);
    if (try_amx) {
      static const bool works = amx_works();
      if (works) supported.push_back(&avx512::kAmxKernels);
    }
  }
#elif defined(__aarch64__)
  // No processor has dot products without the rest of Armv8.2.
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) supported.push_back(&neon::kKernels);
#endif
  return supported;
}

// What an instruction set needs that its name does not say, for an error.
std::string_view needs_of(std::string_view isa) {
  if (isa == "avx512") return " (VNNI is needed)";
  return isa == "neon" ? " (aarch64 with dot products is needed)" : "";
}

}  // namespace

std::vector<const Kernels*> supported_kernels() { return find_kernels(true); }

const Kernels& select_kernels(std::string_view isa) {
  // Naming another instruction set keeps the process clear of AMX altogether.
  const auto supported = find_kernels(isa == "auto" || isa == "amx");
  if (isa == "auto") return *supported.back();
  for (const Kernels* kernels : supported) {
    if (kernels->isa == isa) return *kernels;
  }
  fail(Fault::kDoesNotFit, "cpu.isa is {}, which this {} lacks{}: its best is \"{}\"", quote(isa),
       isa == "amx" && has_amx() ? "system" : "processor", needs_of(isa), supported_kernels().back()->isa);
}

}  // namespace moraine::cpu
