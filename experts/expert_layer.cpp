#include "experts/expert_layer.h"

#include <algorithm>

namespace moraine {

namespace {

// Interleaves three tensors that each have a row for every expert. A null one is skipped over, as one value.
void interleave(const std::array<const GgufTensor*, 3>& tensors, int experts, std::span<float> joined) {
  const size_t stride = joined.size() / experts;
  for (size_t first = 0; const GgufTensor* tensor : tensors) {
    const size_t length = tensor == nullptr ? 1 : tensor->bytes / sizeof(float) / experts;
    if (tensor != nullptr) {
      std::vector<float> rows(length * experts);
      tensor->file->read(tensor->offset, std::as_writable_bytes(std::span(rows)));
      for (int expert = 0; expert < experts; ++expert) {
        std::copy_n(&rows[expert * length], length, &joined[expert * stride + first]);
      }
    }
    first += length;
  }
}

}  // namespace

ExpertLayer::ExpertLayer(const ExpertTable& table, std::array<Stack, 3> matrices)
    : shape(table), stacks(std::move(matrices)) {
  for (size_t i = 0; i < stacks.size(); ++i) {
    if (!stacks[i].empty()) matrix_bytes[i] = stacks[i].front()->bytes / (stacks[i].size() == 1 ? shape.count : 1);
  }
}

std::vector<float> ExpertLayer::read_extras() const {
  std::vector<float> extras(extra_count(), 1);
  interleave(biases, shape.count, std::span(extras).first(bias_count()));
  interleave(scales, shape.count, std::span(extras).last(scale_count()));
  return extras;
}

ExpertTable ExpertLayer::table_with(const float* extras) const {
  ExpertTable table = shape;
  if (bias_count() > 0) table.biases = extras;
  if (scale_count() > 0) table.scales = extras + bias_count();
  return table;
}

std::vector<int> expert_visits(std::span<const ExpertLayer> layers) {
  std::vector<int> visits;
  for (int begin = 0, end = 0; begin < std::ssize(layers); begin = end) {
    while (end < std::ssize(layers) && layers[end].passes == layers[begin].passes) ++end;
    for (int pass = 0; pass < layers[begin].passes; ++pass) {
      for (int layer = begin; layer < end; ++layer) visits.push_back(layer);
    }
  }
  return visits;
}

}  // namespace moraine
