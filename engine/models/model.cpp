#include "engine/models/model.h"

#include "core/ops/batch_parts.h"

namespace moraine {

StepPart::StepPart(const Step& whole, int first, int count) : Step(whole), offset_(first) {
  if (count == whole.batch.rows) return;
  const auto skip = [first](auto*& rows, int width) { rows += static_cast<size_t>(first) * width; };
  batch = part_of(whole.batch, first, count, segments_);
  first_row += first;
  skip(tokens, 1);
  skip(memory.residual, shape.residual_width());
  skip(memory.normed, shape.width);
  skip(memory.result, shape.experts_need_result ? shape.width : 0);
  skip(memory.stream_weights, shape.stream_weights_width());
  skip(memory.selected, shape.selected_width());
  memory.routes = memory.routes.from_row(first);
}

void for_each_chunk(const Step& step, const std::function<void(const StepPart&)>& work) {
  const int rows = step.batch.rows <= step.chunk_rows ? step.batch.rows : even_part(step.batch.rows, step.chunk_rows);
  for (int first = 0; first < step.batch.rows; first += rows) {
    work(StepPart(step, first, std::min(rows, step.batch.rows - first)));
  }
}

}  // namespace moraine
