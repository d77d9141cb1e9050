#include "tiers/format/kv_portion.h"

namespace moraine {

std::vector<KvPortion::Run> KvPortion::state_runs(const BlockFormat& format, int context, int piece) const {
  const size_t start = piece * format.bytes();
  std::vector<Run> runs;
  const auto add = [&](size_t in_state, size_t in_portion, size_t bytes) {
    const size_t first = std::max(in_state, start);
    const size_t end = std::min(in_state + bytes, start + format.bytes());
    if (first >= end) return;
    if (!runs.empty() && runs.back().in_whole + runs.back().bytes == first - start) {
      runs.back().bytes += end - first;
    } else {
      runs.push_back({first - start, in_portion + first - in_state, end - first});
    }
  };

  const StateFormat& state = format.state();
  add(floats_.first, 0, floats_.size());
  for (int block = 0; block < state.blocks_for(context); ++block) {
    add(state.float_bytes() + block * state.slice_offset(SIZE_MAX) + windows_.first,
        floats_.size() + block * windows_.size(), windows_.size());
  }
  return runs;
}

}  // namespace moraine
