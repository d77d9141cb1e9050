#pragma once

#include <memory>
#include <optional>

#include "core/backend.h"
#include "engine/self_test/scope.h"

namespace moraine {

struct SelfTestFailure {
  std::string what;  // names the op
  // The device hung, or has a sticky error. Nothing more can be done with it in this process.
  bool wedged = false;
};

enum class Tested {
  kPlain,  // those that every GPU runs
  kTuned,  // the fused launches and int8 products that the device has
};

// Runs small cases of the scope's ops on `device`, those of a decode step as a CUDA graph, and compares them with the
// CPU's generic kernels. Returns the first failure. It uses the back end up: a wedged one is never destroyed, since
// that could wait for ever. Throws Fault::kDoesNotFit if the device has not the few MiB that this takes.
std::optional<SelfTestFailure> run_self_test(std::unique_ptr<Backend> device, const SelfTestScope& scope,
                                             Tested tested = Tested::kPlain);

}  // namespace moraine
