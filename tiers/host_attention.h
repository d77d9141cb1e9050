#pragma once

#include <optional>
#include <vector>

#include "core/carver.h"
#include "cpu/ops/attender.h"
#include "cpu/threads/mailbox_server.h"
#include "tiers/attention_share.h"
#include "tiers/device_kv.h"

namespace moraine {

// Attention where the KV lives. While a lone sequence decodes, the CPU attends to some of its blocks in host RAM, and
// the GPU to all the others. No key is left out, and the step stays one CUDA graph. One layer is:
//
//   GPU                                        mailbox thread, leading the CPU team
//   PostQueries  the rotated queries     --->  attends to the CPU's blocks
//   Attend       to the GPU's blocks
//   MergeReply   waits, and merges       <---  answers with results and their log-sums
//
// Keys are stored rotated, so plain attention does not depend on their order. Each side therefore gets a block table
// of its own blocks alone, with the positions that the queries would have at its end, and runs its usual kernels. The
// CPU takes only whole blocks that earlier steps wrote. AttentionShare says how many.
//
// KvView calls it, on the step thread.
class HostAttention {
 public:
  struct Cpu {
    cpu::Team& team;
    const cpu::Kernels& kernels;
  };

  // A sequence's part in a decode step.
  struct Decoder {
    std::span<const Place> blocks;  // none is on disk
    int first_position = 0;
    int tokens = 0;
    int rows = 0;  // with padding
  };

  static size_t device_bytes(const BlockFormat& format, const OpLimits& limits);
  static size_t host_bytes(const BlockFormat& format, const OpLimits& limits, int threads);

  // Some of the format's reads are shareable.
  HostAttention(const DeviceKv& memory, Recorder& recorder, Cpu cpu, const OpLimits& limits);

  // No step is shared before this.
  void start_sharing(const AttentionPaces& paces) { share_.emplace(paces); }

  // Decides the step's split, and returns how many blocks the CPU takes. If any, the step is shared. A GPU that cannot
  // read host RAM in place leaves the CPU all the host blocks, if every read is shareable, and otherwise none.
  int begin(const Decoder& decoder, uint32_t step);
  bool is_active() const { return load_.cpu_blocks > 0; }
  bool may_replay() const { return !is_active() || server_.may_replay(); }
  // Attends for the step's read number `read`, which is shareable. `attention` has its layout.
  void attend(const Batch& batch, int read, const Attention& attention, bool merge);
  // Call it once the device has drained. Throws if the step's results are wrong.
  void end(bool succeeded);

 private:
  // What the GPU attends by. Each side has one, with the same layout.
  struct View {
    View(std::byte* memory, int stride);

    Carver carver;
    int32_t* positions;
    int32_t* slots;  // all zero
    std::byte** blocks;
  };

  void answer(int read, const float* queries, float* reply, int rows);
  void learn();

  Backend& backend_;
  const BlockFormat& format_;
  const DeviceKv& memory_;
  Recorder& recorder_;
  const int stride_;  // entries in a table
  Buffer device_memory_;
  Buffer host_memory_;
  View device_;
  View host_;
  std::optional<AttentionShare> share_;
  AttentionShare::Load load_;

  // The mailbox thread reads these during a step.
  std::vector<std::byte*> cpu_blocks_;
  int tokens_ = 0;
  std::vector<Attention> attentions_;  // by read, as they were last enqueued: a replay keeps to them
  cpu::Attender attender_;

  MailboxServer server_;  // last, so that its answers end first
};

}  // namespace moraine
