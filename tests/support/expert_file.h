#pragma once

#include <deque>
#include <fstream>

#include "experts/expert_layer.h"
#include "tests/support/random_weights.h"

namespace moraine::test {

// Layers of experts with random weights, in a new file at `path`.
struct ExpertFile {
  ExpertFile(const std::filesystem::path& path, std::span<const ExpertTable> shapes, std::mt19937& random) {
    std::ofstream out(path, std::ios::binary);
    for (const ExpertTable& shape : shapes) {
      std::array<ExpertLayer::Stack, 3> stacks;
      const std::array types = {shape.gate_type, shape.up_type, shape.down_type};
      for (int part = 0; part < 3; ++part) {
        const std::vector<std::byte> weights =
            random_weights(types[part], int64_t{shape.count} * shape.width * shape.hidden, random);
        GgufTensor& tensor = tensors.emplace_back();
        tensor.offset = out.tellp();
        tensor.bytes = weights.size();
        out.write(reinterpret_cast<const char*>(weights.data()), std::ssize(weights));
        stacks[part] = {&tensor};
      }
      layers.emplace_back(shape, stacks);
    }
    out.close();
    file.emplace(path);
    for (GgufTensor& tensor : tensors) tensor.file = &*file;
  }

  std::optional<File> file;
  std::deque<GgufTensor> tensors;
  std::vector<ExpertLayer> layers;
};

}  // namespace moraine::test
