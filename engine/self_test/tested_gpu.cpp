#include "engine/self_test/tested_gpu.h"

#include <cstdlib>

#include "core/clock.h"
#include "core/error.h"
#include "core/log.h"
#include "cuda/loader.h"
#include "engine/self_test/self_test.h"

namespace moraine {
namespace {

Launch fastest_allowed(const Config::Gpu& settings) {
  if (settings.graphs == "off") return Launch::kEager;
  return settings.graphs == "no-overlap" ? Launch::kGraph : Launch::kOverlapped;
}

// What failed, or nothing. A failure that wedged the GPU is not tried again after the restart.
std::optional<std::string> test_once(std::unique_ptr<Backend> backend, int ordinal, const SelfTestScope& scope,
                                     Tested tested) {
  const Launch launch = backend->info().launch;
  const std::string variable =
      fmt::format("MORAINE_GPU_{}_WEDGED_{}_{}", ordinal, static_cast<int>(launch), static_cast<int>(tested));
  if (const char* earlier = std::getenv(variable.c_str())) return earlier;
  std::optional<SelfTestFailure> failure;
  try {
    failure = run_self_test(std::move(backend), scope, tested);
  } catch (const Error& error) {
    fail(Fault::kDoesNotFit, "GPU {} cannot run its self-test ({}): see what else runs on it with nvidia-smi", ordinal,
         error.what());
  }
  if (!failure) return std::nullopt;
  if (!failure->wedged) return failure->what;
  if (setenv(variable.c_str(), failure->what.c_str(), 1) != 0) throw std::bad_alloc();
  throw RestartNeeded(fmt::format("GPU {}: in the self-test of {}, {}", ordinal, describe(launch), failure->what));
}

// The fastest way of launching in which the plain kernels pass. Tells `gpu` of any that failed.
Launch find_launch(int ordinal, const Config::Gpu& settings, const SelfTestScope& scope, TestedGpu& gpu) {
  for (Launch wanted = fastest_allowed(settings);;) {
    std::unique_ptr<Backend> backend = open_cuda_backend(ordinal, {.launch = wanted, .is_plain = true});
    const DeviceInfo card = backend->info();
    const auto start = Clock::now();
    const std::optional<std::string> failure = test_once(std::move(backend), ordinal, scope, Tested::kPlain);
    gpu.seconds = seconds_since(start);
    if (!failure) return card.launch;
    if (card.launch == Launch::kEager) {
      fail(Fault::kDoesNotFit,
           "GPU {} ({}) fails its self-test even without CUDA graphs, as {}; update the NVIDIA driver or build with "
           "another CUDA Toolkit, and report this with the output of `moraine doctor`",
           ordinal, card.name, *failure);
    }
    wanted = plainer(card.launch);
    gpu.fallback = fmt::format("it fails the self-test of {}, as {}: falling back to {}", describe(card.launch),
                               *failure, describe(wanted));
    gpu.accepted_by = wanted == Launch::kEager ? "gpu.graphs=off" : "gpu.graphs=no-overlap";
  }
}

}  // namespace

TestedGpu open_tested_gpu(int ordinal, const Config::Gpu& settings, const SelfTestScope& scope) {
  TestedGpu gpu;
  CudaOptions options{.launch = find_launch(ordinal, settings, scope, gpu), .is_plain = settings.kernels == "plain"};
  if (!options.is_plain) {
    const auto start = Clock::now();
    if (const auto failure = test_once(open_cuda_backend(ordinal, options), ordinal, scope, Tested::kTuned)) {
      options.is_plain = true;
      const bool is_second = !gpu.fallback.empty();
      gpu.fallback +=
          fmt::format("{}it fails the self-test of its tuned kernels, as {}: falling back to the plain ones",
                      is_second ? "; and " : "", *failure);
      gpu.accepted_by += is_second ? " and gpu.kernels=plain" : "gpu.kernels=plain";
    }
    gpu.seconds += seconds_since(start);
  }
  options.warn = [](const char* message) { log::warning("{}", message); };
  gpu.backend = open_cuda_backend(ordinal, options);
  return gpu;
}

}  // namespace moraine
