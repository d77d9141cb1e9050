#pragma once

#include <functional>
#include <unordered_map>

#include "cuda/module.h"
#include "cuda/runtime.h"

namespace moraine::cuda {

// Backend::replay, with a CUDA graph for each key.
//
// Most kernels of a decode step take about as long to start as to run. So from Hopper on, a kernel in a graph starts
// while the one before still runs, and waits for it in take_turn() (programmatic dependent launch).
class Graphs {
 public:
  // The caller selects the device of `queue` before each call. `launch` and `warn` are as in CudaOptions.
  Graphs(Queue& queue, Launch launch, void (*warn)(const char*)) : queue_(queue), launch_(launch), warn_(warn) {}

  Launch launch() const { return launch_; }
  bool recording() const { return recording_; }
  void replay(int key, const std::function<void()>& enqueue);

 private:
  using Executable = Owner<cudaGraphExec_t, cudaGraphExecDestroy>;

  Executable record(const std::function<void()>& enqueue);

  Queue& queue_;
  Launch launch_;
  void (*warn_)(const char*);
  bool recording_ = false;
  std::unordered_map<int, Executable> executables_;
};

}  // namespace moraine::cuda
