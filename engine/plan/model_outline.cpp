#include "engine/plan/model_outline.h"

namespace moraine {

ExpertTable ModelOutline::typical_dense() const {
  const int width = round_up(shape.width, std::max<int>(info(dense_type).block_weights, 32));
  return {nullptr, 0, width, 2 * width, dense_type, dense_type, dense_type};
}

ModelOutline outline_of(const ModelFile& model, const ModelFile* drafter) {
  return {
      model.model->shape(),         model.weights.expert_layers(),
      model.weights.dense_bytes(),  model.weights.layer_weights(),
      model.weights.reread_bytes(), drafter == nullptr ? nullptr : std::make_shared<ModelOutline>(outline_of(*drafter)),
      model.weights.pieces(),       model.weights.usual_type()};
}

}  // namespace moraine
