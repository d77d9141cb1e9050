#pragma once

#include <span>
#include <variant>

#include "core/backend.h"
#include "cuda/runtime.h"

// Launch fusion for decode graphs. Most kernels of a decode step take longer to start than to run, so the back end
// holds a graph's ops back, and runs of neighbours that match a pattern share a launch:
//
//   [norm] mat-vec [activation, or the host's reply]      [norm] router, top-k [dispatch [post]]
//   experts, the host's reply                             [[norm] product] hyper-connection [norm] [clear]
//   pooling, store
//
// A fused launch writes all that its ops would, with the same bits. So models know nothing of it, whether ops are fused
// may depend on the number of rows, and the self-test can compare the two ways exactly.
namespace moraine::cuda {

// Backend::clear.
struct Clear {
  void* memory;
  size_t bytes;
};

using Command = std::variant<Op, Clear>;

void enqueue_alone(const Queue& queue, const Command& command);

// For a step that only decodes.
void enqueue_fused(const Queue& queue, std::span<const Command> commands);

}  // namespace moraine::cuda
