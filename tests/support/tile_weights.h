#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "cpu/kernels.h"

// The reference for products on AMX, which takes each weight as its nearest bf16.
namespace moraine::test {

inline bool is_on_tiles(const cpu::Kernels& kernels, DType type, int tokens) {
  return kernels.has_tiles && is_quantised(type) && tokens >= cpu::kTokensForTiles;
}

inline double nearest_bf16(double value) {
  int exponent = 0;
  const double mantissa = std::frexp(value, &exponent);
  return std::ldexp(std::round(std::ldexp(mantissa, 8)), exponent - 8);
}

// Rounds a row of weights in place, and returns how far each may be from that: not at all, unless it is within float
// rounding of a tie, and so can go to either side.
inline std::vector<float> round_for_tiles(std::span<float> row) {
  const double rounding = 4e-6 * std::abs(std::ranges::max(row, {}, [](float weight) { return std::abs(weight); }));
  std::vector<float> doubts;
  for (float& weight : row) {
    const double low = nearest_bf16(weight - rounding);
    const double high = nearest_bf16(weight + rounding);
    weight = static_cast<float>((low + high) / 2);
    doubts.push_back(static_cast<float>((high - low) / 2));
  }
  return doubts;
}

}  // namespace moraine::test
