#pragma once

#include <functional>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/threads/mailbox_server.h"
#include "engine/models/model.h"

namespace moraine {

// How a GPU's layers use the dense weights that it has no room for, which are in pinned RAM. There are three ways:
//
//   on the CPU   in decode, a feed-forward layer or a shared expert. Its input goes through a Mailbox, so the step
//                stays one CUDA graph.
//   in place     any other matrix with a few rows. The kernel reads it over PCIe, once.
//   staged       a matrix with many rows, whose kernel reads it several times. It is copied to VRAM first.
//
// Only the step thread calls it, with begin() and end() around each step.
class HostWeights {
 public:
  struct Sizes {
    uint64_t staging_bytes = 0;  // of VRAM: the largest matrix that may be staged
    int feed_forwards = 0;       // that a step runs from RAM
    int cpu_rows = 0;            // the most rows for which the CPU is faster than PCIe; 0 if it never is

    bool uses_cpu() const { return feed_forwards > 0 && cpu_rows > 0; }
  };
  // Adds a feed-forward layer's result to `out`. `scratch` stands in for Activations::scratch.
  using CpuWork = std::function<void(Backend& cpu, float* scratch, Rows out, Rows x)>;

  static size_t host_bytes(const ModelShape& shape, const Sizes& sizes, int threads);

  HostWeights(Backend& backend, Recorder& recorder, cpu::Team& team, const cpu::Kernels& kernels,
              const ModelShape& shape, const Sizes& sizes);

  // Before any step: where the weights in RAM are.
  void hold(std::span<const std::byte> memory) { memory_ = memory; }
  bool holds(const Matrix& matrix) const;

  void begin(uint32_t step, bool decodes, int rows);
  // Whether this step's feed-forward layers in RAM go to the CPU.
  bool uses_cpu() const { return uses_cpu_; }
  bool may_replay() const { return !uses_cpu_ || server_->may_replay(); }
  // `bytes` are the weights that `work` reads. No other post may be waiting for its answer.
  void run_on_cpu(const Batch& batch, Rows out, Rows x, uint64_t bytes, CpuWork work);
  // As ops::Project, wherever the weights are.
  void project(Rows x, std::span<const Projection> projections);
  // Call it once the device has drained. Throws if the step's results are wrong.
  void end(bool succeeded);

 private:
  struct Job {
    CpuWork work;
    uint64_t bytes = 0;
  };

  void answer(int job, Rows reply, Rows x);

  Backend& backend_;
  Recorder& recorder_;
  const Sizes sizes_;
  std::span<const std::byte> memory_;
  Buffer staging_;
  bool decodes_ = false;
  bool uses_cpu_ = false;
  int posts_ = 0;  // that this step has enqueued
  // The mailbox thread uses these during a step.
  std::vector<Job> jobs_;  // as they were last enqueued: a replay keeps to them
  std::unique_ptr<Backend> cpu_;
  Buffer scratch_;
  std::unique_ptr<MailboxServer> server_;  // last, so that its answers end first; null unless Sizes::uses_cpu()
};

}  // namespace moraine
