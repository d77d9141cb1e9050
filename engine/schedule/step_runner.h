#pragma once

#include <deque>
#include <optional>

#include "engine/schedule/adjusted_draws.h"
#include "engine/schedule/chunk.h"
#include "engine/schedule/partition_runner.h"
#include "engine/schedule/table_reader.h"

namespace moraine {

// Carries out steps, on the step thread.
//
// A step's tokens, positions and draws go to each partition's device in one copy. The model's forward pass follows, and
// on the primary device the sampling, and the sampled tokens come back in one copy.
// A step that verifies drafts is a decode step in which every sequence has as many rows as the one with most.
class StepRunner {
 public:
  struct Role {
    int slots = 0;            // the most sequences in a step
    int drafts = 0;           // the most that one of them has
    bool is_drafter = false;  // it shares the back end with the trunk's runner, and its outputs have likelihoods
  };

  // On the primary device. Any other takes PartitionRunner::device_bytes().
  static size_t device_bytes(const ModelShape& shape, const OpLimits& limits, const Role& role);
  static size_t host_bytes(const ModelShape& shape, const OpLimits& limits, size_t partitions = 1);

  StepRunner(const Model& model, const std::vector<LoadedPartition>& partitions, const OpLimits& limits,
             const Role& role);

  int vocabulary() const { return limits_.vocabulary; }
  // For an MTP block, before any step. See EarlierStates.
  void read_states_from(Rows all, float* results) { earlier_ = {.all = all, .results = results}; }

  // For a plan that has RAM for the model's HostTable. Otherwise its rows are read from the file.
  void load_table() { table_->copy_to_ram(); }

  // If it throws, nothing that the step wrote may be relied on.
  StepResult run(std::span<const Chunk> chunks);

  // Runs a slice of a pass, which is given the same chunks each time. What holds after run() holds after the slice that
  // completes it. One pass is under way at a time, and it ends with any slice that throws.
  StepResult run_slice(std::span<const Chunk> chunks, const SliceRequest& request);
  // After a run() that had drafts, and before the next: takes the first `kept` rows of each chunk into the recurrent
  // state, which has taken in none so far, and has the expert cache learn from them.
  void settle(std::span<const Chunk> chunks, std::span<const int> kept);

  // After run(), and until the next step: some rows' last residuals, or what the final norm made of them, on the
  // device. They are there if the step decoded, or a chunk fed the drafter.
  Rows hidden_states(bool as_residual, int first_row, int count) const;

  // After run(), and until the next step: calls `visit` with the logits of each of the `count` rows from `first_row`
  // on, which belong to a chunk that wanted scores.
  void each_row_of_logits(int first_row, int count, const std::function<void(std::span<const float>)>& visit);

  // Runs a prefill step for its shapes alone, as a warm-up. Its result is wrong, and it reads no expert from the host
  // or the disk.
  void rehearse(const Chunk& chunk) {
    execute({&chunk, 1},
            StepShape::prefill({.rows = static_cast<int>(chunk.tokens.size()), .outputs = 1, .rehearses = true}));
  }

  // Captures the CUDA graph of every size of decode batch, so that serving never has to. Of the steps that verify
  // drafts only the largest is captured now, and the others when they are first needed.
  void record_all();

  // Runs a step of no tokens, and so throws only if the device has failed for good.
  void probe() { execute({}, StepShape::decode({.sequences = 1})); }

  // Runs a step that changes nothing, but whose attention takes what it would over `tokens` tokens in the primary tier.
  void probe_attention(int tokens) {
    pretended_tokens_ = tokens;
    execute({}, StepShape::decode({.sequences = 1, .logits = false}));
  }

  // See PartitionRunner. Without an index, it is the primary device's.
  double measure_link(std::optional<size_t> partition = {}) {
    return partitions_[partition.value_or(partitions_.size() - 1)].measure_link();
  }

 private:
  // What comes back from the primary device; each side has one.
  struct Results {
    TokenId* sampled;
    float* likelihoods;
    float* logits;
  };

  static Results lay_out_results(Carver& carver, const OpLimits& limits);
  static size_t result_bytes(const OpLimits& limits);
  static size_t mapped_bytes(const ModelShape& shape, const OpLimits& limits, size_t partitions);

  int bucket(int sequences) const;
  StepShape shape_of(std::span<const Chunk> chunks) const;
  std::vector<int> stage(std::span<const Chunk> chunks, const StepShape& shape, bool reads_table);
  void stage_table_rows(std::span<const Chunk> chunks, std::span<const int> first_rows, const StepInputs& inputs);
  void download_results(std::span<const Chunk> chunks, const StepShape& shape, StepResult& result);
  void draw_adjusted(std::span<const Chunk> chunks, const StepShape& shape, const StepResult& result);
  ExpertStep expert_step(std::span<const Chunk> chunks, const StepShape& shape) const;
  PartitionRunner::Work work_for(std::span<const Chunk> chunks, const StepShape& shape,
                                 std::span<const KvView::Sequence> sequences) const;
  PartitionRunner::Ending ending_for(std::span<const Chunk> chunks, const StepShape& shape, StepResult& result);
  void run_partition(size_t index, const PartitionRunner::Work& work, const PartitionRunner::Ending& ending,
                     PartitionRunner::Slice* slice, ExpertCounts& counts);
  // For a pass, `slices` has one for each partition.
  StepResult execute(std::span<const Chunk> chunks, const StepShape& shape,
                     std::span<PartitionRunner::Slice> slices = {});
  void add_outputs(std::span<const Chunk> chunks, const StepShape& shape, StepResult& result) const;

  Backend& backend_;  // the primary device
  const Model& model_;
  Recorder& recorder_;
  OpLimits limits_;
  Role role_;
  Buffer device_memory_;
  Buffer host_memory_;
  std::deque<PartitionRunner> partitions_;
  const Activations* activations_ = nullptr;  // the primary device's, of the last step
  Results device_{};
  Results host_{};
  std::byte* inputs_ = nullptr;  // on the host
  std::span<std::byte> handover_;
  std::optional<AdjustedDraws> adjusted_;
  EarlierStates earlier_;
  std::optional<TableReader> table_;
  std::vector<Segment> segments_;
  uint32_t step_ = 0;         // numbers the steps for the mailboxes; a step is never 0
  int pretended_tokens_ = 0;  // see probe_attention()
};

}  // namespace moraine
