#pragma once

#include <stdexcept>

#include "core/backend.h"
#include "engine/self_test/scope.h"

// No GPU is used before it has passed the self-test. One that fails is tried again without kernel overlap, and then
// without CUDA graphs. Its tuned kernels are tested last, and if they fail, the plain ones serve.
namespace moraine {

struct TestedGpu {
  std::unique_ptr<Backend> backend;  // not yet reserved
  std::string fallback;              // what failed and what is done instead, unless it passed at once
  std::string accepted_by;           // the settings that ask for the fall-back
  double seconds = 0;                // that passing took
};

// A self-test has left a GPU hung or with a sticky error, which only the end of the process clears. The failure is on
// record in the environment, so the program is to execute itself again, and then goes on from the next way of
// launching.
class RestartNeeded : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws RestartNeeded, or Fault::kDoesNotFit with the cause and its fix if the GPU cannot be opened or fails in every
// way.
TestedGpu open_tested_gpu(int ordinal, const Config::Gpu& settings, const SelfTestScope& scope);

}  // namespace moraine
