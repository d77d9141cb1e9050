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
std::optional<std::string> test_once(std::unique_ptr<Backend> backend, int ordinal, const SelfTestScope& scope) {
  const Launch launch = backend->info().launch;
  const std::string variable = fmt::format("MORAINE_GPU_{}_WEDGED_{}", ordinal, static_cast<int>(launch));
  if (const char* earlier = std::getenv(variable.c_str())) return earlier;
  const std::optional<SelfTestFailure> failure = run_self_test(std::move(backend), scope);
  if (!failure) return std::nullopt;
  if (!failure->wedged) return failure->what;
  if (setenv(variable.c_str(), failure->what.c_str(), 1) != 0) throw std::bad_alloc();
  throw RestartNeeded(fmt::format("GPU {}: in the self-test of {}, {}", ordinal, describe(launch), failure->what));
}

}  // namespace

TestedGpu open_tested_gpu(int ordinal, const Config::Gpu& settings, const SelfTestScope& scope) {
  std::string last_failure;
  for (Launch wanted = fastest_allowed(settings);;) {
    std::unique_ptr<Backend> backend = open_cuda_backend(ordinal, {wanted});
    const DeviceInfo card = backend->info();
    const auto start = Clock::now();
    std::optional<std::string> failure;
    try {
      failure = test_once(std::move(backend), ordinal, scope);
    } catch (const Error& error) {
      fail(Fault::kDoesNotFit, "GPU {} cannot run its self-test ({}): see what else runs on it with nvidia-smi",
           ordinal, error.what());
    }
    if (!failure) {
      const double seconds = seconds_since(start);
      const auto warn = [](const char* message) { log::warning("{}", message); };
      if (!last_failure.empty()) last_failure += fmt::format(": falling back to {}", describe(card.launch));
      return {open_cuda_backend(ordinal, {card.launch, warn}), std::move(last_failure), seconds};
    }
    if (card.launch == Launch::kEager) {
      fail(Fault::kDoesNotFit,
           "GPU {} ({}) fails its self-test even without CUDA graphs, as {}; update the NVIDIA driver or build with "
           "another CUDA Toolkit, and report this with the output of `moraine doctor`",
           ordinal, card.name, *failure);
    }
    last_failure = fmt::format("it fails the self-test of {}, as {}", describe(card.launch), *failure);
    wanted = plainer(card.launch);
  }
}

}  // namespace moraine
