#pragma once

#include "core/carver.h"
#include "core/clock.h"
#include "cpu/threads/mailbox_server.h"
#include "experts/host/timed_store.h"
#include "experts/misses/miss_handler.h"
#include "experts/vram/expert_stream.h"

namespace moraine {

// Routed experts that do not all fit the primary GPU. Only the step thread calls it.
//
// A routed expert that is in the primary GPU's cache is a *hit*, and any other a *miss*. A miss is computed in one of
// three places: on the primary GPU, from a copy that crosses PCIe; on a secondary GPU that caches it; or on the CPU.
// MissModel prices the first against the last from measured rates. One MoE layer is:
//
//   primary GPU                                     mailbox thread, leading the CPU team
//   DispatchExperts  who computes each expert
//   PostMisses       x and the host's routes  --->  starts the secondary GPUs
//   FetchExperts     misses over PCIe               computes the CPU's misses
//   RunExperts       hits and fetched misses        adds the secondary GPUs' results
//   (the shared expert)
//   AddReply         waits, and adds          <---  answers
//
// The GPU decides all this from device data, without leaving its queue, so a decode step is still one CUDA graph. A
// long prefill chunk uses nearly every expert, so there the host *streams* misses over PCIe ahead of the routes
// instead.
//
// Experts that all fit are hybrid too if the KV cache may borrow their slots. While it has not, a step takes a shortcut
// and just runs them.
class HybridExperts final : public RoutedExperts {
 public:
  // RoutedExperts' functions of these names, less what every placement has, which they add.
  static LayerSums sums_of(std::span<const ExpertLayer> layers);
  static Scratch scratch(const LayerSums& sums, const ExpertPlacement& placement, const OpLimits& limits, int threads);

  HybridExperts(std::span<const ExpertLayer> layers, const ExpertPlacement& placement, const ExpertDevices& devices,
                const OpLimits& limits, const std::filesystem::path& hot_set);

  void load(KeptCopy* kept) override;
  std::optional<HostMode> host_mode() const override { return store_ ? std::optional(store_->mode()) : std::nullopt; }
  void start_learning(double link) override;
  bool may_replay() const override { return is_whole_ || server_.may_replay(); }
  bool takes_shortcut() const override { return is_whole_; }
  std::vector<std::byte*> loans() const override { return loans_; }
  void lend(int blocks) override { cache_.set_loans(blocks); }
  void begin_step(const ExpertStep& step) override;
  void enqueue(const Batch& batch, int visit, Rows out, Rows x, Routes routes,
               const std::function<void()>& meanwhile) override;
  void launched() override;
  ExpertCounts end_step(bool succeeded) override;
  void keep_rows(std::span<const int> kept) override;
  void check_invariants() const override;

 private:
  // What passes between host and device in a step. Each side has one, with the same layout, so one copy moves the
  // results.
  struct Exchange {
    Exchange(Carver& carver, std::span<const ExpertLayer> layers);

    MissCosts* costs;
    DispatchReport* reports;   // by visit
    std::vector<float*> heat;  // by visit: ExpertDispatch::heat; the arrays follow the reports
    size_t bytes;              // of the reports and the heat together
  };
  // The device memory that the dispatch needs, besides its Exchange.
  struct Tables {
    Tables(Carver& carver, std::span<const ExpertLayer> layers, uint64_t piece_bytes);

    ExpertAddress* dispatched;  // ExpertDispatch::addresses; every layer reuses it
    int32_t* fetches;
    std::vector<ExpertAddress*> sources;  // by layer: the pinned store's addresses
    std::byte* staging;                   // two pieces, for experts that cross PCIe
  };

  static size_t host_bytes(std::span<const ExpertLayer> layers);
  static size_t device_bytes(std::span<const ExpertLayer> layers, uint64_t piece_bytes);

  bool is_pinned() const { return host_mode() == HostMode::kPinned; }
  int tokens_in(int visit) const { return step_.tokens_in(visit, visits_.size()); }
  MissModel::Load load_of(int visit) const;
  std::vector<int> choose_stream() const;
  void borrow_buffers(std::span<const int> counts);
  void plan_prefill();
  void read_ahead(std::span<const int> counts);
  void record(int visit);
  void learn();

  std::span<const ExpertLayer> layers_;
  std::vector<int> visits_;  // the mailbox, too, has a slot for each
  Backend& backend_;
  Recorder& recorder_;
  ExpertPlacement placement_;
  cpu::Team& team_;
  int per_token_;
  std::optional<HostStore> store_;
  ExpertCache cache_;
  std::vector<std::byte*> loans_;
  Buffer device_memory_;
  Buffer host_memory_;
  Carver device_carver_;
  Carver host_carver_;
  Exchange device_;
  Exchange host_;
  Tables tables_;
  ExpertStream stream_;
  MissModel model_;
  MissHandler handler_;

  bool learning_ = false;
  bool is_whole_ = false;  // the primary GPU has every expert for this step
  ExpertStep step_;
  ExpertCounts counts_;
  DiskReads disk_reads_;
  Clock::time_point started_;
  double decode_seconds_ = 0.01;  // how long the last decode step took
  int reached_ = 0;               // one past the last visit that the step has had
  bool borrows_ = false;          // whether the stream has some of the cache's memory

  MailboxServer server_;  // last, so that its answers end first
};

}  // namespace moraine
