#pragma once

#include <set>
#include <vector>

#include "core/dtype.h"
#include "io/config/config.h"
#include "tiers/format/kv_shape.h"

namespace moraine {

struct ModelFile;
class ModelFiles;

// Which kernels a GPU has to get right: those that one model uses, so that a fault in another does not stop it.
struct SelfTestScope {
  std::set<DType> weight_types;
  std::vector<KvShape> kv_shapes;
  DType kv_type = DType::kF16;
  bool experts = false;
  bool head_products = false;  // ops::ProjectHeads
  bool recurrence = false;
  bool selection = false;
  bool hyper_connections = false;
};

std::set<DType> weight_types_of(const ModelFiles& files);
SelfTestScope scope_of(const ModelFile& model, const Config& config, const ModelFile* drafter = nullptr);

// For when there is no model: every type and every op.
SelfTestScope whole_scope(const Config& config);

}  // namespace moraine
