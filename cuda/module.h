#pragma once

#include <optional>

#include "core/backend.h"

namespace moraine {

// A GPU as the driver lists it.
struct CudaGpu {
  char name[256];
  size_t total_bytes;
  double bandwidth;    // the peak of its memory, in bytes a second; 0 if the driver does not say
  bool is_integrated;  // its memory is the host's
};

struct CudaOptions {
  Launch launch = Launch::kOverlapped;  // the fastest to use, if the card and this build have it
  bool is_plain = false;                // no fused launches, and no int8 products
  std::optional<bool> int8;             // overrides the choice that the card would get, unless plain
  // If given, a graph that cannot be captured is run in a plainer way, and this is told why. Otherwise that is an
  // error.
  void (*warn)(const char* message) = nullptr;
};

}  // namespace moraine

// The symbols that the CUDA module exports. A failure leaves one line in `message` that names the cause and its fix.
// `version` is the caller's MORAINE_VERSION: Backend is a C++ interface, so the module serves only the program that it
// was built with.
extern "C" {

// Returns a new back end on GPU `ordinal`, or null.
__attribute__((visibility("default"))) moraine::Backend* moraine_open_cuda(const char* version, int ordinal,
                                                                           const moraine::CudaOptions& options,
                                                                           char* message, size_t message_size);

// Describes up to `most` GPUs without opening them, and returns how many, or 0 on failure.
__attribute__((visibility("default"))) int moraine_list_cuda(const char* version, moraine::CudaGpu* gpus, int most,
                                                             char* message, size_t message_size);
}
