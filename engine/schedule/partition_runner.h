#pragma once

#include <map>
#include <optional>

#include "engine/models/journal.h"
#include "engine/schedule/hang_guard.h"
#include "engine/schedule/pass_slice.h"
#include "engine/schedule/step_inputs.h"
#include "engine/schedule/step_memory.h"
#include "engine/schedule/step_shape.h"
#include "experts/routed_experts.h"
#include "tiers/kv_view.h"

namespace moraine {

// A *partition* is a run of a model's layers on one device, with their dense weights, their portion of the KV cache,
// and their experts. Usually one partition has the whole model. Where there are several, a step goes through them in
// turn, and what lives from one layer to the next is *handed over* through pinned RAM. The last is on the primary
// device, which also has the LM head, samples, and runs the drafter.
struct LoadedPartition {
  Backend& backend;
  LayerRun layers;
  RoutedExperts& experts;
  KvView& kv;
  Recorder& recorder;
  HostWeights* host_weights = nullptr;
  std::function<void()> bind_weights;  // see DenseMemory::bind(); optional
  std::vector<int> gpus = {0};         // where each of the experts' GPUs is counted in a step's ExpertCounts::gpu_hits
};

// Runs one partition's share of each step, for StepRunner. A decode step is replayed as a CUDA graph, unless it stages
// KV blocks or must wait long for the host. A prefill step is launched eagerly.
class PartitionRunner {
 public:
  // A step as all its partitions see it.
  struct Work {
    const StepShape& shape;
    int graph_key = 0;
    const std::byte* inputs = nullptr;  // StepInputs, in mapped memory
    std::span<const Segment> segments;
    std::span<const KvView::Sequence> sequences;
    Decoding decoding = Decoding::kNoRows;
    ExpertStep experts;
    EarlierStates earlier;
    float* logits = nullptr;  // on the primary device
  };
  // What follows the layers on this device. Each is optional, and none is called for a slice that stops early.
  struct Ending {
    std::function<void(const StepInputs&)> sample;  // these two are recorded with the layers
    std::function<void()> download_tokens;
    std::function<void()> after_launch;
    std::function<void()> after_uploads;  // it may wait, since the expert cache's uploads have started
  };
  // This partition's part of a slice of a pass.
  struct Slice {
    PassSlice plan;
    const SliceRequest& request;
    size_t parts_run = 0;

    bool is_done() const { return parts_run == plan.parts().size(); }
    bool completes() const { return plan.is_last() && is_done(); }
  };

  static size_t device_bytes(const ModelShape& shape, const OpLimits& limits, bool verifies_drafts);
  // The mapped memory that a step's hand-over passes through.
  static size_t handover_bytes(const ModelShape& shape, const OpLimits& limits);

  PartitionRunner(LoadedPartition partition, const Model& model, const OpLimits& limits, bool verifies_drafts);

  const LoadedPartition& partition() const { return partition_; }
  const Activations& activations(bool of_pass) const { return of_pass ? memory_.of_pass : memory_.of_steps; }

  // Runs the layers and waits for them. `slice` is null unless the step is a pass.
  ExpertCounts run(const Work& work, const Ending& ending, Slice* slice = nullptr);
  // See StepRunner::settle(). The rejected rows of `work.inputs` have become padding.
  void settle(const Work& work, std::span<const int> kept);

  // These queue the two halves of a hand-over, for a step that is no pass.
  void send(std::byte* handover, int rows) const;
  void receive(const std::byte* handover, int rows) const;
  // Takes a whole pass over from the partition before, through `handover` a piece at a time.
  void take_pass_from(const PartitionRunner& earlier, std::span<std::byte> handover, int rows) const;

  // Measures PCIe: the bytes a second of a copy from pinned host memory to the device.
  double measure_link();

 private:
  std::array<std::span<std::byte>, 3> lasting(bool of_pass, int rows) const;
  static Batch batch_of(const Work& work, const StepInputs& inputs);
  ExpertStep expert_step(const Work& work, const Slice* slice) const;
  void launch(const Work& work, const Ending& ending, Slice* slice);
  void enqueue(const Work& work, const Ending& ending, Slice* slice);
  void compute(const Work& work, const StepInputs& inputs, Slice* slice);
  void run_parts(const Step& step, Slice& slice);
  void watch_for_hang(bool watched);

  const LoadedPartition partition_;
  Backend& backend_;
  const Model& model_;
  const OpLimits limits_;
  const size_t journal_floats_;
  Buffer device_memory_;
  Carver carver_;
  StepMemory memory_;
  float* journal_memory_;
  std::byte* inputs_;
  std::byte* pass_inputs_;               // they outlast other steps
  std::map<int, Journal> journals_;      // by graph key
  std::optional<HangGuard> hang_guard_;  // on CUDA
};

}  // namespace moraine
