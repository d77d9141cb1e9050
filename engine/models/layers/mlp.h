#pragma once

#include "engine/models/builder.h"

namespace moraine {

// down(activation(gate(x), up(x))), from the tensors ffn_{gate,up,down}SUFFIX. If there is an ffn_gate_inpSUFFIX, its
// sigmoid scales the result.
class Mlp final : public Branch {
 public:
  Mlp(const LayerBuilder& layer, const std::string& suffix, int hidden, Activation activation);

  bool is_stateless() const override { return true; }
  void run(const Step& step, Rows out, Rows x, float scale) const override;

 private:
  void compute(Backend& backend, HostWeights* host, float* scratch, Rows out, Rows x, float scale) const;

  Activation activation_;
  uint64_t bytes_ = 0;
  Linear gate_, up_, down_, share_;
  Temporaries<3> temporaries_;
};

}  // namespace moraine
