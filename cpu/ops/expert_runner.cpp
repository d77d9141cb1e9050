#include "cpu/ops/expert_runner.h"

#include <utility>

#include "core/ops/batch_parts.h"
#include "cpu/address.h"

namespace moraine::cpu {
namespace {

int most_uses(const OpLimits& limits) { return limits.rows * limits.experts_per_token; }

// The weights that a member most likely reads after `range`, for prefetching: its ranges are consecutive.
const std::byte* after(const RowRange& range, const Matrix& matrix) {
  const int end = range.first + range.count;
  return end < matrix.rows ? matrix.data + end * matrix.row_bytes() : nullptr;
}

// Completes `count` results of a product, from its row `first`.
void scale_and_bias(float* values, float scale, const float* biases, int first, int count) {
  for (int i = 0; scale != 1 && i < count; ++i) values[i] *= scale;
  if (biases != nullptr) std::transform(values, values + count, biases + first, values, std::plus<>());
}

}  // namespace

size_t ExpertRunner::workspace_bytes(const OpLimits& limits, int members) {
  return 2 * Operands::bytes(limits.rows, limits.width) + Operands::bytes(most_uses(limits), limits.expert_hidden) +
         Tiles::bytes(2 * members);
}

ExpertRunner::ExpertRunner(Team& team, const Kernels& kernels, const OpLimits& limits)
    : team_(team),
      kernels_(kernels),
      most_rows_(limits.rows),
      gate_inputs_(kernels, limits.rows, limits.width),
      up_inputs_(kernels, limits.rows, limits.width),
      hidden_(kernels, most_uses(limits), limits.expert_hidden),
      gate_addresses_(most_uses(limits)),
      up_addresses_(most_uses(limits)),
      hidden_addresses_(most_uses(limits)),
      tiles_(2 * team.size()) {}

void ExpertRunner::run(Rows out, Rows x, Routes routes, const ExpertTable& table) {
  for (int first = 0; first < x.count; first += most_rows_) {
    const int count = std::min(most_rows_, x.count - first);
    run_chunk(part_of(out, first, count), part_of(x, first, count), routes.from_row(first), table);
  }
}

void ExpertRunner::run_chunk(Rows out, Rows x, Routes routes, const ExpertTable& table) {
  group_uses(x.count, routes, table);
  if (groups_.empty()) return;
  prepare_inputs(x, table);
  const int tokens = std::ranges::max(groups_, {}, &Group::count).count;
  const auto groups = static_cast<int>(groups_.size());

  const int hidden_rows =
      rows_per_item(kernels_, int64_t{groups} * table.hidden, groups_[0].gate.row_bytes(), tokens, team_.size());
  team_.run(RowRanges(team_.topology(), groups, table.hidden, hidden_rows),
            [&](const RowRange& range, int member) { activate(range, member, table.activation); });

  // A cache line of output, 16 floats, is the finest share. Panels, which serve several tokens, need more rows.
  const int out_rows = rows_per_item(kernels_, table.width, groups_[0].down.row_bytes(), tokens, team_.size(),
                                     tokens == 1 ? 16 : Product::kRowMultiple);
  team_.run(RowRanges(team_.topology(), 1, table.width, out_rows),
            [&](const RowRange& range, int member) { add_outputs(out, range, member); });
}

// Fills `uses_` and `groups_`, by a counting sort of the routes by expert.
void ExpertRunner::group_uses(int tokens, Routes routes, const ExpertTable& table) {
  const auto for_each_route = [&](const auto& visit) {
    for (int route = 0; route < tokens * routes.per_token; ++route) {
      const int expert = routes.experts[route];
      if (table.holds(expert)) visit(route, expert);
    }
  };
  next_use_.assign(table.count, 0);
  for_each_route([&](int, int expert) { ++next_use_[expert]; });
  groups_.clear();
  const int most = tokens_per_product(kernels_);
  int total = 0;
  for (int expert = 0; expert < table.count; ++expert) {
    const ExpertAddress& at = table.addresses[expert];
    const int count = std::exchange(next_use_[expert], total);
    for (int done = 0; done < count; done += most) {
      groups_.push_back({.gate = {untagged(at.gate), table.gate_type, table.hidden, table.width},
                         .up = {untagged(at.up), table.up_type, table.hidden, table.width},
                         .down = {untagged(at.down), table.down_type, table.width, table.hidden},
                         .biases = table.biases_of(expert),
                         .scales = {table.scale_of(expert, 0), table.scale_of(expert, 1), table.scale_of(expert, 2)},
                         .first = total + done,
                         .count = std::min(most, count - done)});
    }
    total += count;
  }
  uses_.resize(total);
  for_each_route(
      [&](int route, int expert) { uses_[next_use_[expert]++] = {route / routes.per_token, routes.weights[route]}; });
}

void ExpertRunner::prepare_inputs(Rows x, const ExpertTable& table) {
  const bool alike = table.gate_type == table.up_type;
  gate_inputs_.shape(table.gate_type, table.width);
  up_inputs_.shape(table.up_type, table.width);
  hidden_.shape(table.down_type, table.hidden);
  team_.for_rows(x.count, [&](int token) {
    gate_inputs_.fill(token, x.row(token));
    if (!alike) up_inputs_.fill(token, x.row(token));
  });
  for (int use = 0; use < std::ssize(uses_); ++use) {
    gate_addresses_[use] = gate_inputs_.at(uses_[use].token);
    up_addresses_[use] = (alike ? gate_inputs_ : up_inputs_).at(uses_[use].token);
    hidden_addresses_[use] = hidden_.at(use);
  }
}

// The first job's item: a range of one group's hidden rows. The result is quantised straight into that range of down's
// operands, so no pass over the hidden values lies between the two jobs.
void ExpertRunner::activate(const RowRange& range, int member, Activation activation) {
  const auto [index, first_row, rows] = range;
  const Group& group = groups_[index];
  const Matrix gate = slice(group.gate, first_row, rows);
  const Matrix up = slice(group.up, first_row, rows);
  const int stride = round_up(rows, Product::kRowMultiple);
  float* gates = tiles_.at(2 * member);
  float* ups = tiles_.at(2 * member + 1);
  const bool has_up = activation.has_up();
  const std::byte* next = after(range, group.gate);
  kernels_.multiply({gate, &gate_addresses_[group.first], group.count, gates, stride, has_up ? up.data : next});
  if (has_up) kernels_.multiply({up, &up_addresses_[group.first], group.count, ups, stride, next});
  for (int i = 0; i < group.count; ++i) {
    scale_and_bias(gates + i * stride, group.scales[0], group.biases, first_row, rows);
    if (has_up) scale_and_bias(ups + i * stride, group.scales[1], group.biases, group.gate.rows + first_row, rows);
    kernels_.activate(gates + i * stride, has_up ? ups + i * stride : nullptr, rows, activation);
    hidden_.fill(group.first + i, gates + i * stride, first_row, first_row + rows);
  }
}

// The second job's item: adds every group's weighted down product to a range of the output's columns.
void ExpertRunner::add_outputs(Rows out, const RowRange& range, int member) {
  const auto [index, first_row, rows] = range;
  float* results = tiles_.at(2 * member);
  const int stride = round_up(rows, Product::kRowMultiple);
  for (size_t g = 0; g < groups_.size(); ++g) {
    const Group& group = groups_[g];
    const Matrix down = slice(group.down, first_row, rows);
    const std::byte* next =
        g + 1 < groups_.size() ? slice(groups_[g + 1].down, first_row, rows).data : after(range, groups_[0].down);
    kernels_.multiply({down, &hidden_addresses_[group.first], group.count, results, stride, next});
    for (int i = 0; i < group.count; ++i) {
      const Use use = uses_[group.first + i];
      scale_and_bias(results + i * stride, group.scales[2], group.biases, 2 * group.gate.rows + first_row, down.rows);
      float* sums = out.row(use.token) + first_row;
      for (int row = 0; row < down.rows; ++row) sums[row] += use.weight * results[i * stride + row];
    }
  }
}

}  // namespace moraine::cpu
