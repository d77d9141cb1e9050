#pragma once

#include <string>
#include <vector>

#include "hub/import/checkpoint_config.h"
#include "hub/import/encoder_config.h"
#include "hub/import/safetensors.h"

namespace moraine {

// One tensor of the GGUF file, and the rows of the checkpoint that make it.
struct MappedTensor {
  struct Rows {
    const Safetensor* source;
    int64_t first, count;
  };

  std::string name;
  std::vector<int64_t> shape;  // the row length last
  DType type;
  std::vector<Rows> parts;
  // Unless 0, the rows are heads of this size whose halves are interleaved: transformers rotates value i of a head with
  // value i + size / 2, and GGUF's Llama rotates neighbours.
  int64_t interleaved_head = 0;
};

// Accounts for every tensor of the checkpoint: one that is missing, unknown or of the wrong shape is an Error. Matrices
// get `matrix_type` if their rows are whole blocks of it, and otherwise keep their own. Norms and routers get F32.
std::vector<MappedTensor> map_tensors(const CheckpointConfig& config, const SafetensorsFolder& checkpoint,
                                      DType matrix_type);
// An encoder's biases, and its tables of positions and token types, get F32 too.
std::vector<MappedTensor> map_tensors(const EncoderConfig& config, const SafetensorsFolder& checkpoint,
                                      DType matrix_type);

}  // namespace moraine
