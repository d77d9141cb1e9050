#pragma once

#include "engine/models/model.h"

namespace moraine {

// MLA in its *expanded* form: the cached latents are turned into each head's keys and values, a bounded run at a time,
// and attended to as in any other model. For DeepSeek V3 a query and a key then take 3.4 times less arithmetic than in
// the absorbed form, but each key costs as much as 170 queries would save, in every chunk.
class LatentExpansion {
 public:
  // See LatentSizes.
  struct Heads {
    int count, rank, rotary, plain, value;
  };

  // The matrices are as ops::ExpandLatents takes them.
  LatentExpansion(const Heads& heads, const Matrix* to_latent, const Matrix* from_latent)
      : heads_(heads), to_latent_(to_latent), from_latent_(from_latent) {}

  // Whether a sequence's chunk is clearly cheaper in this form, with `room` for the runs.
  bool pays(const Segment& segment, Rows room) const;
  // For a step of one segment, whose keys are stored and whose queries are rotated.
  void attend(const Step& step, int cache, Attention attention, Rows room) const;

 private:
  KvLayout layout_for(const Segment& segment, Rows room) const;

  Heads heads_;
  const Matrix* to_latent_;
  const Matrix* from_latent_;
};

}  // namespace moraine
