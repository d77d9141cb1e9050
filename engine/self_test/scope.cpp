#include "engine/self_test/scope.h"

#include <algorithm>

#include "engine/models/model_file.h"
#include "engine/plan/placement.h"

namespace moraine {

namespace {

void include(SelfTestScope& scope, const ModelFile& model) {
  const ModelShape& shape = model.model->shape();
  scope.experts |= !model.weights.expert_layers().empty();
  scope.head_products |= shape.head_inputs > 0;
  scope.recurrence |= shape.state.floats > 0;
  scope.selection |= shape.selecting.count > 0;
  scope.hyper_connections |= shape.streams > 0;
  scope.weight_types.merge(weight_types_of(model.files));
  if (scope.head_products) scope.weight_types.insert(DType::kF16);  // Weights::transposed() makes such matrices.
  for (const std::vector<KvShape>* shapes : {&shape.kv, &shape.state.windows}) {
    for (const KvShape& kv : *shapes) {
      const auto has_same_kernel = [&](const KvShape& other) {
        return other.head_size == kv.head_size && other.latent_values == kv.latent_values &&
               other.narrow_values == kv.narrow_values;
      };
      if (std::ranges::none_of(scope.kv_shapes, has_same_kernel)) scope.kv_shapes.push_back(kv);
    }
  }
}

}  // namespace

std::set<DType> weight_types_of(const ModelFiles& files) {
  std::set<DType> types;
  for (const Gguf& shard : files.shards()) {
    for (const GgufTensor& tensor : shard.tensors) {
      if (tensor.type) types.insert(*tensor.type);
    }
  }
  return types;
}

SelfTestScope scope_of(const ModelFile& model, const Config& config, const ModelFile* drafter) {
  SelfTestScope scope{.kv_type = kv_type_for(model.model->shape(), config)};
  include(scope, model);
  if (drafter != nullptr) include(scope, *drafter);
  return scope;
}

SelfTestScope whole_scope(const Config& config) {
  SelfTestScope scope{.kv_shapes = {{.kv_heads = 2, .head_size = 64},
                                    {.kv_heads = 2, .head_size = 128},
                                    {.kv_heads = 1, .head_size = 256},
                                    {.kv_heads = 1, .head_size = 512},
                                    {.kv_heads = 1, .head_size = 576, .latent_values = 512}},
                      .kv_type = kv_type_for({}, config),
                      .experts = true,
                      .head_products = true,
                      .recurrence = true,
                      .selection = true,
                      .hyper_connections = true};
  for (const DTypeInfo& each : kDTypes) scope.weight_types.insert(each.type);
  return scope;
}

}  // namespace moraine
