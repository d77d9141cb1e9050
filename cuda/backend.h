#pragma once

#include <memory>

#include "cuda/module.h"

namespace moraine::cuda {

// The back end on a GPU that is known to exist.
std::unique_ptr<Backend> make_backend(int ordinal, const CudaOptions& options);

}  // namespace moraine::cuda
