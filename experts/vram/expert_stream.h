#pragma once

#include "core/recorder.h"
#include "experts/vram/expert_sender.h"

namespace moraine {

// Streams a prefill step's experts to the GPU ahead of its routing, through a ring of buffers. A *piece* is as many
// experts of one layer as one buffer takes. While the GPU computes one piece, and the attention that follows it, the
// next ones are crossing PCIe. Only the step thread calls it.
class ExpertStream {
 public:
  // The pinned memory that it takes.
  static size_t host_bytes(std::span<const ExpertLayer> layers);

  // `staging` is device memory for two pieces of `piece_bytes`, which is 0 or holds any expert.
  ExpertStream(std::span<const ExpertLayer> layers, Backend& backend, Recorder& recorder, std::byte* staging,
               uint64_t piece_bytes);

  // The most experts of a layer in one piece.
  int capacity(int layer) const;

  // Forgets the last step's pieces, and the memory that it was lent.
  void reset();
  // Makes further buffers of device memory, for this step.
  void extend(std::span<std::byte> memory);
  // Streams the first `count` of a visit's experts whose home is the host. Visits are added in order.
  void add(int visit, std::span<const int32_t> homes, int count);
  // What was added, in the order in which it will be sent.
  std::vector<ExpertId> experts() const;
  // Sends the first pieces. If the CPU has no share of any layer, all its `threads` help to copy unpinned experts.
  void start(ExpertSender& sender, int threads);
  bool active() const { return !pieces_.empty(); }

  // Sets `staging`, `piece` and `streamed` for the visit that is next.
  void describe(int visit, ExpertDispatch& dispatch) const;
  // Runs a streamed visit's experts, the cached ones included, from the table that its dispatch made.
  void run(int visit, Rows out, Rows x, Routes routes, ExpertTable table);

 private:
  struct Piece {
    int visit;
    int slots;  // the buffer's layout, which is the same for all of a layer's pieces
    std::vector<int> experts;
  };

  ExpertSlots slots(size_t piece) const;
  ExpertAddress* addresses(int visit) const;
  void send_before(size_t end);

  std::span<const ExpertLayer> layers_;
  std::vector<int> visits_;
  Backend& backend_;
  Recorder& recorder_;
  uint64_t piece_bytes_;
  std::vector<std::byte*> buffers_;  // the first two are the staging memory
  Buffer addresses_;                 // ExpertDispatch::streamed, for each visit
  ExpertSender* sender_ = nullptr;
  bool leaves_some_ = false;  // whether the CPU computes some of the host's experts
  int copiers_ = 1;
  std::vector<Piece> pieces_;
  size_t sent_ = 0;
  size_t next_ = 0;  // the next piece to be computed
};

}  // namespace moraine
