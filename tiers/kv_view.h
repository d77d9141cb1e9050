#pragma once

#include "core/recorder.h"
#include "tiers/host_attention.h"
#include "tiers/slice_stream.h"

namespace moraine {

// The KV cache as one of a step's devices sees it: the block table, and attention over blocks wherever they are.
// KvStore decides where blocks are, and a model's layers call this class to store and attend. Only the step thread
// calls it, with begin() and end() around each step.
//
// Blocks in the primary tier are read through the table. While a lone sequence decodes, so are pinned host blocks,
// since each is then read once, except for those that HostAttention gives to the CPU. Any other block is *staged*: its
// *slices*, one layer's part of it each, are copied to a ring on the device, a *run* of blocks at a time, and the runs'
// results are merged by log-sum-exp. So each spilled byte crosses PCIe once for each chunk of a prompt.
class KvView {
 public:
  struct Sequence {
    int slot;
    std::span<const Place> blocks;
    int first_position = 0;
    int tokens = 0;  // in this step
  };

  // What begin() needs to know of a step. All of it stays as it is until end().
  struct StepInfo {
    std::span<const Sequence> sequences;
    StepKind kind = StepKind::kDecode;
    int rows = 0;  // with padding
    uint32_t number = 0;
    std::span<const KvRead> reads;  // in order: BlockFormat::reads(), or what a slice of a pass makes of them
  };

  // Gets each run of keys in turn: as `layout` lays them out, and whether its result `follows` an earlier run's.
  using RunReader = std::function<void(const Batch& batch, const KvLayout& layout, const KvRun& run, bool follows)>;

  KvView(const DeviceKv& memory, const KvSizes& sizes, DiskQueue& disk, Recorder& recorder,
         HostAttention* host_attention = nullptr);

  // Whether the device is a GPU, so that host RAM is across PCIe.
  bool is_on_gpu() const { return has_link_; }

  // For a drafter, whose blocks go round a ring: attention sees only the first block, which holds the attention sinks
  // that models lean on, and the last `tokens` keys.
  void narrow_to(int tokens) { recent_keys_ = tokens; }

  std::span<const KvRead> usual_reads() const { return format_.reads(); }
  // Queues the block table's changes. A sequence with blocks that are not in the primary tier is alone in its step.
  void begin(const StepInfo& step);
  // Whether this step stages blocks, and so cannot be replayed.
  bool stages() const { return !spilled_.empty() || pretended_; }
  // Whether the CPU attends to some of this step's blocks. A replay of such a step has ops of its own.
  bool shares() const { return host_attention_ != nullptr && host_attention_->is_active(); }
  bool may_replay() const { return !stages() && (!shares() || host_attention_->may_replay()); }
  // Has the next step, of one row of padding, attend as a sequence of `tokens` tokens in the primary tier would. That
  // is for timing: the keys are the ring's, so no sequence is disturbed.
  void pretend(int tokens);
  // Call it once the device has drained. Throws if the step's results are wrong.
  void end(bool succeeded);

  // ops::RotateAndStore, ops::Attend and ops::SelectTopK for one of the BlockFormat's layers; they fill in the layout.
  // A step reads them as StepInfo::reads says, since the disk is read ahead in that order. Reading may throw
  // BlockLost.
  void store(const Batch& batch, int layer, const Qkv& qkv);
  void attend(const Batch& batch, int layer, Attention attention, bool merge = false);
  void select(const Batch& batch, int layer, IndexerTopK selection);
  // A read of any other kind.
  void read(const Batch& batch, int layer, const RunReader& reader);

  // Stores and attends for a sliding-window layer. `window` numbers it among the StateFormat's. With no
  // queries it only stores.
  void attend_window(const Batch& batch, int window, const Qkv& qkv, Attention attention, bool merge = false);
  // The running sequences' recurrent state, from `offset` floats into each.
  State state(size_t offset) const { return memory_.state(offset); }

 private:
  BlockTable table() const { return {row(table_.get(), 0), stride_}; }
  std::byte** row(std::byte* table, size_t index) const {
    return reinterpret_cast<std::byte**>(table) + index * stride_;
  }
  bool in_place(Place place) const { return place.tier == primary_ || (place.tier == kHostTier && host_in_place_); }
  std::byte* ring_slot(int block) const { return ring_.get() + block % ring_slices_ * format_.largest_slice(); }
  int share_with_cpu(const StepInfo& step);
  void count_reads(const Sequence& sequence, StepKind kind, int cpu_blocks);
  void publish(const Sequence& sequence);
  void map_windows();
  void read_runs(const Batch& batch, int layer, const RunReader& reader);
  bool stage(int layer, int begin, int end);
  void stage_from_disk(int layer, int begin, int end);
  void stage_from_host(int layer, int begin, int end);
  void read_ring(const Batch& batch, int layer, const RunReader& reader, KvRun run);
  void recycle_stream();

  Backend& backend_;
  const BlockFormat& format_;
  const DeviceKv& memory_;
  Recorder& recorder_;
  HostAttention* host_attention_;  // null unless a GPU has a host tier
  const KvSizes sizes_;
  const Tier primary_;
  bool has_link_;
  const int slots_;
  const int stride_;  // entries in a row of the table
  const int ring_slices_;
  Buffer table_;   // a row for each slot, and a last one that maps every block to the ring
  Buffer mirror_;  // the host's copy of `table_`, so that only changes are uploaded
  Buffer ring_;
  Buffer window_table_;  // the block table of sliding windows; constant, since each slot's blocks go round a ring
  SliceStream stream_;
  int recent_keys_ = 0;             // see narrow_to(); 0 for all
  bool host_in_place_ = false;      // whether this step reads host blocks through the table
  std::span<const Place> spilled_;  // all the blocks of the sequence that this step stages; empty if none
  int spilled_slot_ = 0;
  std::span<const KvRead> reads_;  // of this step
  size_t reads_done_ = 0;          // counted only where the step stages or shares
  Buffer pretended_;               // after pretend(): the padding row's position and slot
};

}  // namespace moraine
