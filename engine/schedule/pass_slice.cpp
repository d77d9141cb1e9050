#include "engine/schedule/pass_slice.h"

#include <algorithm>

#include "core/check.h"

namespace moraine {

PassSlice::PassSlice(const ModelShape& shape, int rows, int chunk_rows, const SliceRequest& request)
    : is_first_(request.first_part == 0) {
  size_t number = 0;
  for (int index = 0; index < std::ssize(shape.legs); ++index) {
    const ModelShape::Leg& leg = shape.legs[index];
    const int each = leg.is_whole ? rows : even_part(rows, chunk_rows);
    for (int first = 0; first < rows; first += each) {
      if (number++ < request.first_part) continue;
      if (parts_.size() == request.most_parts) return;
      if (parts_.empty()) first_visit_ = leg.first_visit;
      end_visit_ = leg.end_visit;
      parts_.push_back({index, first, std::min(each, rows - first)});
      reads_.insert(reads_.end(), shape.kv_reads.begin() + leg.first_read, shape.kv_reads.begin() + leg.end_read);
    }
  }
  MORAINE_CHECK(!parts_.empty(), "a pass of {} parts is asked for part {}", number, request.first_part);
  is_last_ = true;
}

}  // namespace moraine
