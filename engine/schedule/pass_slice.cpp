#include "engine/schedule/pass_slice.h"

#include <algorithm>

namespace moraine {

PassSlice::PassSlice(const ModelShape& shape, int rows, int chunk_rows, const SliceRequest& request,
                     const LayerRun& layers) {
  size_t number = 0;
  for (int index = 0; index < std::min<int64_t>(layers.end.leg, std::ssize(shape.legs)); ++index) {
    const ModelShape::Leg& leg = shape.legs[index];
    const int each = leg.is_whole ? rows : even_part(rows, chunk_rows);
    for (int first = 0; first < rows; first += each, ++number) {
      if (number < request.first_part || index < layers.first.leg) continue;
      if (number - request.first_part >= request.most_parts) return;
      is_first_ |= index == layers.first.leg && first == 0;
      if (parts_.empty()) first_visit_ = leg.first_visit;
      end_visit_ = leg.end_visit;
      parts_.push_back({index, first, std::min(each, rows - first),
                        (index + std::min(1.0, 1.0 * (first + each) / rows)) / static_cast<double>(shape.legs.size())});
      reads_.insert(reads_.end(), shape.kv_reads.begin() + leg.first_read, shape.kv_reads.begin() + leg.end_read);
    }
  }
  is_last_ = !parts_.empty();
}

}  // namespace moraine
