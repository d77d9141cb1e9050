#pragma once

#include "engine/models/builder.h"

namespace moraine {

struct RopeOptions {
  RopeStyle style = RopeStyle::kHalves;
  int head_size = 0;
  std::string_view base_key = "rope.freq_base";
  bool scaled = true;            // as the rope.scaling keys say
  bool yarn_magnifies = true;    // cos and sin
  bool yarn_rounds_ramp = true;  // outwards, to whole pairs, unless the file says
};

// A rotary position embedding, with its scaling folded into the frequencies.
class RopeTable {
 public:
  RopeTable(ModelBuilder& model, const RopeOptions& options);

  int dims() const { return 2 * frequencies_->cols; }
  // Of the first values of a head, of those from `first`, and of the last of `head_size`.
  Rope get() const { return from(0); }
  Rope from(int first) const { return {style_, dims(), floats(frequencies_), magnitude_, first}; }
  Rope ending_at(int head_size) const { return from(head_size - dims()); }
  // One that turns the other way.
  RopeTable reversed() const;

 private:
  RopeStyle style_;
  const Matrix* frequencies_ = nullptr;
  const Matrix* negated_ = nullptr;
  float magnitude_ = 1;
};

// The temperature of queries at far positions, as Mistral's models have it.
QueryTemperature read_query_temperature(ModelBuilder& model);

}  // namespace moraine
