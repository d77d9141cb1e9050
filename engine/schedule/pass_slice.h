#pragma once

#include <functional>
#include <span>
#include <vector>

#include "engine/models/model.h"

// A prompt's *pass* is a prefill step that takes its rows through the model layer by layer. Attention and the dense
// layers get them a chunk at a time, which bounds their scratch, and the routed experts get them all at once. So an
// expert crosses PCIe, or leaves the disk, once for the whole pass.
//
// A *part* is one leg of the model (see ModelShape::Leg) for one chunk, or for all rows. Only the residual lives from
// one part to the next, and the pass has its own. It can therefore be run in *slices* of any number of parts, with
// other steps between them.
namespace moraine {

// What a slice is to run.
struct SliceRequest {
  size_t first_part = 0;
  size_t most_parts = SIZE_MAX;
  std::function<bool()> is_interrupted;     // asked after each part; optional
  std::function<void(double)> on_progress;  // told Part::done whenever that is asked; optional
};

class PassSlice {
 public:
  struct Part {
    int leg;
    int first_row;
    int rows;
    double done;  // roughly the share of the pass that is done after it
  };

  // Those of the request's parts that belong to `layers`, which may be none.
  PassSlice(const ModelShape& shape, int rows, int chunk_rows, const SliceRequest& request,
            const LayerRun& layers = {});

  std::span<const Part> parts() const { return parts_; }
  // Whether it has the first part of those layers, and the last.
  bool is_first() const { return is_first_; }
  bool is_last() const { return is_last_; }
  // What its parts read of the KV cache, in order, and their visits to the experts.
  std::span<const KvRead> reads() const { return reads_; }
  int first_visit() const { return first_visit_; }
  int end_visit() const { return end_visit_; }

 private:
  std::vector<Part> parts_;
  std::vector<KvRead> reads_;
  bool is_first_ = false;
  bool is_last_ = false;
  int first_visit_ = 0;
  int end_visit_ = 0;
};

}  // namespace moraine
