#pragma once

#include <map>
#include <optional>

#include "core/carver.h"
#include "engine/models/journal.h"
#include "engine/schedule/adjusted_draws.h"
#include "engine/schedule/chunk.h"
#include "engine/schedule/hang_guard.h"
#include "engine/schedule/pass_slice.h"
#include "engine/schedule/step_inputs.h"
#include "engine/schedule/step_memory.h"
#include "engine/schedule/step_shape.h"
#include "engine/schedule/table_reader.h"
#include "tiers/kv_view.h"

namespace moraine {

struct ExpertStep;

// Carries out steps on the primary device, on the step thread.
//
// A step's tokens, positions and draws go to the device in one copy. The model's forward pass and the sampling follow
// on the same queue, and the sampled tokens come back in one copy. A decode step is replayed as a CUDA graph, unless it
// stages KV blocks or must wait long for the host's experts. A prefill step is launched eagerly.
// A step that verifies drafts is a decode step in which every sequence has as many rows as the one with most.
class StepRunner {
 public:
  struct Role {
    int slots = 0;            // the most sequences in a step
    int drafts = 0;           // the most that one of them has
    bool is_drafter = false;  // it shares the back end with the trunk's runner, and its outputs have likelihoods
  };

  static size_t device_bytes(const ModelShape& shape, const OpLimits& limits, const Role& role);
  static size_t host_bytes(const ModelShape& shape, const OpLimits& limits);

  StepRunner(Backend& backend, const Model& model, RoutedExperts& experts, KvView& kv, Recorder& recorder,
             const OpLimits& limits, const Role& role);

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
    kv_.pretend(tokens);
    execute({}, StepShape::decode({.sequences = 1, .logits = false}));
  }

  // Measures PCIe: the bytes a second of a copy from pinned host memory to the device.
  double measure_link();

 private:
  // What a step of a pass has besides its shape.
  struct Slice {
    PassSlice plan;
    const SliceRequest& request;
    size_t parts_run = 0;

    bool completes() const { return plan.is_last() && parts_run == plan.parts().size(); }
  };

  int bucket(int sequences) const;
  StepShape shape_of(std::span<const Chunk> chunks) const;
  int graph_key(const StepShape& shape, bool settles = false) const;
  Batch batch_of(const StepShape& shape, const StepInputs& inputs) const;
  std::vector<int> stage(std::span<const Chunk> chunks, const StepShape& shape, bool reads_table);
  void stage_table_rows(std::span<const Chunk> chunks, std::span<const int> first_rows, const StepInputs& inputs);
  void enqueue(const StepShape& shape, Slice* slice = nullptr);
  void compute(const StepShape& shape, const StepInputs& inputs, Slice* slice);
  void run_parts(const Step& step, Slice& slice);
  void launch(const StepShape& shape, bool has_sequences, Slice* slice);
  void download_results(std::span<const Chunk> chunks, const StepShape& shape, StepResult& result);
  void draw_adjusted(std::span<const Chunk> chunks, const StepShape& shape, const StepResult& result);
  void watch_for_hang(bool watched);
  ExpertStep expert_step(std::span<const Chunk> chunks, const StepShape& shape, const Slice* slice) const;
  StepResult execute(std::span<const Chunk> chunks, const StepShape& shape, Slice* slice = nullptr);
  void add_outputs(std::span<const Chunk> chunks, const StepShape& shape, StepResult& result) const;

  Backend& backend_;
  const Model& model_;
  RoutedExperts& experts_;
  KvView& kv_;
  Recorder& recorder_;
  OpLimits limits_;
  Role role_;
  Buffer device_memory_;
  Buffer host_memory_;
  Carver device_carver_;
  StepMemory memory_;
  const Activations* activations_ = &memory_.of_steps;  // of the last step
  // What passes between host and device; each side has one.
  struct Exchange {
    std::byte* inputs;
    TokenId* sampled;
    float* likelihoods;
    float* logits;
  };
  static Exchange lay_out_exchange(Carver& carver, const ModelShape& shape, const OpLimits& limits, int rows);
  static size_t host_exchange_bytes(const ModelShape& shape, const OpLimits& limits);
  Exchange device_{};
  Exchange host_{};
  std::byte* pass_inputs_ = nullptr;  // on the device, where they outlast other steps
  std::optional<AdjustedDraws> adjusted_;
  float* journal_memory_ = nullptr;
  std::map<int, Journal> journals_;  // by graph key
  EarlierStates earlier_;
  std::optional<TableReader> table_;
  std::vector<Segment> segments_;
  uint32_t step_ = 0;                    // numbers the steps for the experts' mailbox; a step is never 0
  std::optional<HangGuard> hang_guard_;  // on CUDA
};

}  // namespace moraine
