#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "core/ops/arguments.h"
#include "core/ops/expert_dispatch.h"
#include "io/gguf/gguf.h"

namespace moraine {

// Where one layer's routed experts are in the model's files.
struct ExpertLayer {
  // The gate, up or down matrices: one tensor that stacks all experts or, in early files, a tensor for each.
  using Stack = std::vector<const GgufTensor*>;

  // One matrix of one expert.
  struct Extent {
    const GgufTensor* tensor;
    uint64_t offset;  // within the tensor
    uint64_t bytes;
  };

  ExpertLayer(const ExpertTable& table, std::array<Stack, 3> matrices);

  ExpertTable shape;  // without addresses
  // These two are for gate, up and down. Up is empty unless Activation::has_up().
  std::array<Stack, 3> stacks;
  std::array<uint64_t, 3> matrix_bytes = {};  // of one expert

  std::array<const GgufTensor*, 3> biases = {};  // gate, up, down: an F32 row for each expert; all null or none
  int block = 0;                                 // its number among all the model's layers

  std::array<const GgufTensor*, 3> scales = {};  // gate, up, down: an F32 for each expert; each may be null
  int passes = 1;                                // how often a step runs the layer; see expert_visits()

  // The floats of the layer's biases and scales. They are few, so every processor that computes experts keeps them all.
  size_t extra_count() const { return bias_count() + scale_count(); }
  std::vector<float> read_extras() const;
  // `shape`, with the biases and scales of a copy of read_extras().
  ExpertTable table_with(const float* extras) const;

  // Where an expert's gate, up and down matrices are.
  std::array<Extent, 3> extents(int expert) const {
    std::array<Extent, 3> result{};
    for (size_t i = 0; i < stacks.size(); ++i) {
      if (stacks[i].empty()) {
        result[i] = {result[0].tensor, result[0].offset, 0};
        continue;
      }
      const bool stacked = stacks[i].size() == 1;
      result[i] = {stacks[i][stacked ? 0 : expert], stacked ? expert * matrix_bytes[i] : 0, matrix_bytes[i]};
    }
    return result;
  }

  // The expected share of the experts that `rows` tokens use, were routing uniform.
  double touched_share(int per_token, double rows) const {
    return 1 - std::pow(1 - static_cast<double>(per_token) / shape.count, rows);
  }

  // Whether so many tokens use nearly every expert, so that reading them all before the routes are known wastes little.
  // Real routing is skewed, and leaves out more than uniform routing would.
  bool is_nearly_all_used(int per_token, int rows) const { return touched_share(per_token, rows) > 0.98; }
  // The bytes of one expert's three matrices, padded as in a slot of VRAM.
  uint64_t expert_bytes() const {
    uint64_t total = 0;
    for (const uint64_t bytes : matrix_bytes) total += round_up(bytes, ExpertSlots::kAlignment);
    return total;
  }
  // The multiply-adds of one expert for one token.
  double expert_products() const { return (shape.activation.has_up() ? 3.0 : 2.0) * shape.width * shape.hidden; }

  size_t bias_count() const {
    return biases[0] == nullptr ? 0 : size_t{1} * shape.count * (2 * shape.hidden + shape.width);
  }
  size_t scale_count() const { return std::ranges::any_of(scales, std::identity()) ? scales.size() * shape.count : 0; }
};

// Of all their experts.
inline uint64_t bytes_of(std::span<const ExpertLayer> layers) {
  uint64_t total = 0;
  for (const ExpertLayer& layer : layers) total += layer.shape.count * layer.expert_bytes();
  return total;
}

struct ExpertId {
  int layer = 0;
  int expert = 0;

  auto operator<=>(const ExpertId&) const = default;
};

// The layers in the order in which a step runs them. A *visit* is a place in that list. It is the layer's own index,
// unless the model loops: then a run of layers with several `passes` is listed once for each.
std::vector<int> expert_visits(std::span<const ExpertLayer> layers);

// By layer, then by expert.
using AddressTables = std::vector<std::vector<ExpertAddress>>;

// Builds the tables of all layers. locate(extent) gives the address of one matrix.
template <class Locator>
AddressTables address_tables(std::span<const ExpertLayer> layers, Locator locate) {
  AddressTables tables;
  for (const ExpertLayer& layer : layers) {
    auto& table = tables.emplace_back();
    for (int expert = 0; expert < layer.shape.count; ++expert) {
      const auto [gate, up, down] = layer.extents(expert);
      table.push_back({locate(gate), locate(up.bytes == 0 ? gate : up), locate(down)});
    }
  }
  return tables;
}

}  // namespace moraine
