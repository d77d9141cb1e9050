#include "engine/schedule/step_memory.h"

#include <algorithm>

namespace moraine {

StepMemory::StepMemory(Carver& carver, const ModelShape& shape, const OpLimits& limits) {
  const size_t chunk = limits.rows;
  const size_t all = limits.most_rows();
  const size_t outputs = limits.sequences;
  const size_t routes = all * shape.experts_per_token;
  const int carried = shape.carried_width(shape.carried.size());
  const Activations shared{
      .normed = carver.take<float>(all * shape.width),
      .result = carver.take<float>((shape.experts_need_result ? all : chunk) * shape.width),
      .stream_weights = carver.take<float>(all * shape.stream_weights_width()),
      .scratch = carver.take<float>(std::max(chunk * shape.scratch_width, all * shape.pass_scratch_width)),
      .routes = {carver.take<int32_t>(routes), carver.take<float>(routes), shape.experts_per_token},
      .output_residual = carver.take<float>(outputs * shape.residual_width()),
      .output_carried = carver.take<float>(outputs * carried)};
  const auto with_own = [&](size_t rows) {
    Activations own = shared;
    own.residual = carver.take<float>(rows * shape.residual_width());
    own.carried = carver.take<float>(rows * carried);
    own.selected = carver.take<int32_t>(rows * shape.selected_width());
    return own;
  };
  of_steps = with_own(chunk);
  of_pass = with_own(limits.pass_rows);
}

}  // namespace moraine
