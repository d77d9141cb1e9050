#pragma once

#include <algorithm>
#include <vector>

#include "core/ops/batch.h"
#include "core/tensor.h"

namespace moraine {

// Rows [first, first + count).
inline Rows part_of(Rows rows, int first, int count) { return {rows.row(first), count, rows.width}; }

// Rows [first, first + count) of a batch. The result's segments are stored in `segments`.
inline Batch part_of(const Batch& batch, int first, int count, std::vector<Segment>& segments) {
  segments.clear();
  for (const Segment& segment : batch.segments) {
    const int begin = std::max(segment.first_row, first);
    const int end = std::min(segment.first_row + segment.count, first + count);
    if (begin < end)
      segments.push_back(
          {begin - first, end - begin, segment.first_position + begin - segment.first_row, segment.slot});
  }
  Batch part = batch;
  part.rows = count;
  part.positions += first;
  part.slots += first;
  part.segments = segments;
  return part;
}

}  // namespace moraine
