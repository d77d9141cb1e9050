#pragma once

#include <string>

#include "engine/models/dense_memory.h"
#include "engine/models/model_file.h"
#include "engine/schedule/step_runner.h"
#include "engine/speculate/drafter.h"
#include "engine/speculate/drafter_sizes.h"
#include "experts/routed_experts.h"

namespace moraine {

// Drafts with a second model, an MTP block or a small model, which has steps of its own on the trunk's device. A draft
// is sampled with the trunk's own random key, so two models that nearly agree nearly always pick the same token.
//
// Its KV is no part of the KV store, so what is stored there is the same with any drafter or none. A sequence has a
// *lane* instead: the first block of its KV and a ring with the latest, so memory and time do not grow with the
// context. A lane outlives its sequence, for a later one that continues the text. A sequence that finds no lane gets no
// drafts.
//
// An *entry* is one token in a lane, for an MTP block with the trunk's hidden state of the token before. Entries are
// *pending* until the drafter next runs, so that rounds without drafts cost only a share of a batch. Where the trunk
// took a prefix from its store and the lane lacks it, the entries simply start later.
class ModelDrafter final : public Drafter {
 public:
  // Beyond its weights and its experts' scratch.
  static size_t device_bytes(const ModelShape& shape, const DrafterSizes& sizes);
  static size_t host_bytes(const ModelShape& shape, const DrafterSizes& sizes);

  // Takes its device memory. `file`, `sizes` and `trunk` outlive it.
  ModelDrafter(ModelFile& file, const DrafterSizes& sizes, Backend& backend, cpu::Team& team,
               const cpu::Kernels& kernels, const StepRunner& trunk);

  // Reads the weights.
  void load();
  // On the step thread: runs each kind of step once, and records the graphs.
  void warm_up();

  void propose(std::span<Proposal> proposals) override;
  bool needs_hidden(int left) const override { return is_mtp() && left <= sizes_.window; }
  void follow(std::span<const Advance> advances) override;
  void forget(int slot) override;
  void reset() override { lanes_.assign(lanes_.size(), {}); }
  bool uses_device() const override { return true; }

 private:
  struct Lane {
    std::optional<int> slot;
    std::optional<std::string> scope;
    uint64_t left_at = 0;       // when its last sequence did, by a count of those
    std::vector<TokenId> text;  // up to its last entry
    int unbroken_from = 0;      // in the text: no token is without an entry from here on
    int stored = 0;             // entries that have KV. Their positions count from the lane's first
    int pending = 0;
    int first_state = 0;           // of the pending entries' hidden states, among the lane's
    std::vector<TokenId> guesses;  // drafts that have KV, after the stored entries
    int last_output = 0;           // its place among the outputs of the drafter's last step
    std::vector<Place> blocks;
  };

  bool is_mtp() const { return shape_.from_trunk.width > 0; }
  int number_of(const Lane& lane) const { return static_cast<int>(&lane - lanes_.data()); }
  Lane* lane_of(int slot);
  Lane* take_lane(const Advance& advance);
  int reusable_tokens(const Lane& lane, const Advance& advance) const;
  void cut_back(Lane& lane, int length);
  void add_entries(Lane& lane, const Advance& advance);
  void keep_right_guesses(Lane& lane, std::span<const TokenId> text);
  void copy_state(const Lane& lane, bool saves);
  Chunk chunk_of(Lane& lane, std::span<const TokenId> tokens, int first_position);
  Chunk take_pending(Lane& lane, int count);
  void store_pending(Lane& lane, int count);
  StepResult run(std::span<const Chunk> chunks);

  ModelFile& file_;
  const ModelShape& shape_;
  const DrafterSizes& sizes_;
  Backend& backend_;
  const StepRunner& trunk_;
  Recorder recorder_;  // The trunk's own sees a draft as one span.
  KvMemory memory_;
  DiskQueue no_disk_{nullptr};
  KvView view_;
  std::unique_ptr<RoutedExperts> experts_;
  StepRunner runner_;
  Buffer states_;  // for an MTP block: each lane's pending hidden states, and then the block's own last results
  Buffer saved_;   // for a recurrent model: each lane's state as it was before its guesses
  std::optional<DenseMemory> dense_;
  std::vector<Lane> lanes_;
  uint64_t departures_ = 0;
};

}  // namespace moraine
