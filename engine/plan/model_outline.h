#pragma once

#include "engine/models/model_file.h"

namespace moraine {

// All that planning needs of a model. It refers to the model's headers, and must not outlive them.
struct ModelOutline {
  ModelShape shape;
  std::span<const ExpertLayer> layers;          // the MoE layers only
  uint64_t dense_bytes = 0;                     // of everything but the routed experts and the HostTable
  uint64_t dense_weights = 0;                   // a count: see Weights::layer_weights()
  uint64_t reread_bytes = 0;                    // see Weights::reread_bytes()
  std::shared_ptr<const ModelOutline> drafter;  // an MTP block or a small model, if one is at hand
  std::span<const DensePiece> pieces;
  DType dense_type = DType::kF16;  // see Weights::usual_type()

  uint64_t expert_bytes() const { return bytes_of(layers); }
  std::span<const ExpertLayer> layers_in(const LayerRun& run) const {
    return layers.subspan(run.first.expert_layer, run.end.expert_layer - run.first.expert_layer);
  }
  // Matrices that stand for the model's, to time the CPU with: a feed-forward layer, and a layer's experts if it has
  // any.
  ExpertTable typical_dense() const;
  ExpertTable typical_matrices() const { return layers.empty() ? typical_dense() : layers[layers.size() / 2].shape; }
  uint64_t dense_bytes_a_step() const {
    return dense_bytes + reread_bytes + shape.from_trunk.head_bytes - shape.lookup_bytes;
  }
};

ModelOutline outline_of(const ModelFile& model, const ModelFile* drafter = nullptr);

}  // namespace moraine
