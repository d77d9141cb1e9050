#pragma once

#include "engine/models/builder.h"

namespace moraine {

// One entry in a layer's list: anything that updates the residual in place.
class Stage {
 public:
  virtual ~Stage() = default;
  virtual void run(const Step& step, Rows residual) const = 0;
  // As Branch::is_stateless(). Such stages at the model's end are run only for the rows that need logits.
  virtual bool is_stateless() const { return false; }
  // As Branch::has_experts().
  virtual bool has_experts() const { return false; }
};

using Stages = std::vector<std::unique_ptr<Stage>>;

// How one branch meets a residual of several streams.
struct Junction {
  std::function<void(const Step&, Rows input, Rows residual)> read;
  std::function<void(const Step&, Rows residual, Rows result)> write;
};

// A kind of residual with several streams. The function that makes one sets ModelShape::streams.
struct Streams {
  // Its write() takes the embeddings in, and its read() gives the input of the final norm.
  Junction ends;
  // `branch` is "attn" or "ffn".
  std::function<Junction(const LayerBuilder&, const std::string& branch)> join;
  bool normalises = false;  // read() does, so the model has no norms before its branches and its output
};

// The usual stage: residual += scale * post_norm(branch(norm(residual))), where either norm may be absent. With a
// junction, that takes the place of the sum.
struct BranchStage {
  const Matrix* norm = nullptr;
  std::unique_ptr<Branch> branch;
  const Matrix* post_norm = nullptr;
  Junction junction;
  float scale = 1;
};
std::unique_ptr<Stage> make_stage(ModelBuilder& model, BranchStage parts);

// A stateless stage of a few ops.
std::unique_ptr<Stage> make_stage(std::function<void(const Step&, Rows residual)> run);

// The weights of an RMS norm over the hidden state, PART.weight.
inline const Matrix* norm_of(const LayerBuilder& layer, const std::string& part) {
  return layer.vector(part + ".weight", layer.model.shape.width);
}

}  // namespace moraine
