#include "cpu/ops/projector.h"

namespace moraine::cpu {
namespace {

int block_tokens(const OpLimits& limits) {
  return std::min(std::max(limits.rows, limits.sequences), Tiles::kMaxTokens);
}

void deliver(const Projection& projection, const Product& product, int first_token, int first_row) {
  const float* bias = projection.bias == nullptr ? nullptr : projection.bias + first_row;
  const float scale = projection.scale;
  for (int token = 0; token < product.tokens; ++token) {
    const float* result = product.out + token * product.stride;
    float* out = projection.out + static_cast<size_t>(first_token + token) * projection.weights.rows + first_row;
    for (int row = 0; row < product.weights.rows; ++row) {
      out[row] = scale * (result[row] + (bias == nullptr ? 0 : bias[row])) + (projection.accumulate ? out[row] : 0);
    }
  }
}

}  // namespace

size_t Projector::workspace_bytes(const OpLimits& limits, int members) {
  return kMatrices * Operands::bytes(block_tokens(limits), limits.input_cols) + Tiles::bytes(members);
}

Projector::Projector(Team& team, const Kernels& kernels, const OpLimits& limits)
    : team_(team), kernels_(kernels), tiles_(team.size()) {
  operands_.reserve(kMatrices);
  for (size_t i = 0; i < kMatrices; ++i) {
    operands_.emplace_back(kernels, block_tokens(limits), limits.input_cols);
  }
}

void Projector::run(Rows x, std::span<const Projection> projections) {
  const int most = tokens_per_product(kernels_);
  for (int first = 0; first < x.count; first += most) {
    for (size_t done = 0; done < projections.size(); done += kMatrices) {
      run_block({x.row(first), std::min(most, x.count - first), x.width}, first,
                projections.subspan(done, std::min(kMatrices, projections.size() - done)));
    }
  }
}

void Projector::run_block(Rows x, int first_token, std::span<const Projection> projections) {
  int types = 0;
  int64_t total_rows = 0;
  for (size_t p = 0; p < projections.size(); ++p) {
    const Matrix& weights = projections[p].weights;
    int which = 0;
    while (which < types && operands_[which].type() != weights.type) ++which;
    if (which == types) operands_[types++].shape(weights.type, x.width);
    for (int token = 0; token < x.count; ++token) addresses_[p][token] = operands_[which].at(token);
    total_rows += weights.rows;
  }
  team_.for_rows(x.count, [&](int token) {
    for (int which = 0; which < types; ++which) operands_[which].fill(token, x.row(token));
  });

  const int rows = rows_per_item(kernels_, total_rows, projections[0].weights.row_bytes(), x.count, team_.size());
  const auto items_of = [rows](const Projection& projection) { return ceil_div(projection.weights.rows, rows); };
  int items = 0;
  for (const Projection& projection : projections) items += items_of(projection);
  const auto locate = [&](int item) {
    size_t p = 0;
    while (item >= items_of(projections[p])) item -= items_of(projections[p++]);
    return std::pair(p, item * rows);
  };
  team_.deal(items, [&](int item, int member) {
    const auto [p, first_row] = locate(item);
    Product product{slice(projections[p].weights, first_row, rows), addresses_[p].data(), x.count, tiles_.at(member),
                    rows};
    if (item + 1 < items) {
      const auto [next, next_row] = locate(item + 1);
      product.next = slice(projections[next].weights, next_row, rows).data;
    }
    kernels_.multiply(product);
    deliver(projections[p], product, first_token, first_row);
  });
}

}  // namespace moraine::cpu
