// The checks of fused launches. Each lays the same ops out twice, and runs one copy as a step that only decodes, which
// a GPU fuses, and the other as any other step. The two must have the same bits, as they do on the CPU.
#include <fmt/format.h>

#include <numeric>

#include "engine/self_test/checks.h"

namespace moraine::self_test {
namespace {

constexpr int kRowWidth = Bench::kLimits.width;
constexpr float kNormEpsilon = 1e-6F;

struct Pattern {
  std::vector<Op> ops;
  Rows cleared;  // after the ops, if it has rows
  std::vector<Rows> results;
  std::span<const int32_t> numbers;  // further results

  // Adds a norm of `x`, and returns its result.
  Rows norm(Trial& trial, Rows x) {
    ops.emplace_back(ops::RmsNorm{result(trial, x.count, x.width), x, trial.rows(1, x.width).data, kNormEpsilon});
    return results.back();
  }

  // Adds a product of `x`, and returns its result.
  Rows project(Trial& trial, Rows x, DType type, int outputs) {
    const Projection projection{
        .out = result(trial, x.count, outputs).data, .weights = trial.matrix(type, outputs, x.width), .scale = 0.125F};
    ops.emplace_back(ops::Project{x, {&projection, 1}});
    return results.back();
  }

  Rows result(Trial& trial, int rows, int width) { return results.emplace_back(trial.rows(rows, width)); }
};

// The first sequence is at the end of a group of four.
Batch decoding(Trial& trial, int rows) {
  std::vector<int32_t> positions(rows);
  std::iota(positions.begin(), positions.end(), 7);
  return trial.decode_step(positions);
}

Pattern dense_layer(Trial& trial, int rows, DType type) {
  Pattern pattern;
  const Rows gate = pattern.project(trial, pattern.norm(trial, trial.rows(rows, Bench::kLimits.input_cols)), type, 32);
  pattern.ops.emplace_back(ops::Activate{gate, trial.rows(rows, gate.width), {}});
  return pattern;
}

// Every other expert is cached, and the rest are posted to the host.
Pattern hybrid_layer(Trial& trial, int rows, DType type) {
  constexpr int kExperts = 8, kPerToken = 5, kHidden = 32;
  Pattern pattern;
  const Batch batch = decoding(trial, rows);
  const Rows x = pattern.norm(trial, trial.rows(rows, kRowWidth));
  const Rows logits = pattern.project(trial, x, type, kExperts);
  pattern.results.pop_back();  // Routing may overwrite them.
  const size_t pairs = size_t{kPerToken} * rows;
  const Routes routes{trial.take<int32_t>(pairs), pattern.result(trial, rows, kPerToken).data, kPerToken};
  pattern.numbers = {routes.experts, pairs};

  ExpertSlots cache;
  for (int part = 0; part < 3; ++part) {
    const Matrix all = trial.matrix(DType::kQ8_0, kExperts / 2 * kHidden, kRowWidth);
    cache.starts[part] = const_cast<std::byte*>(all.data);
    cache.bytes[part] = all.bytes() / (kExperts / 2);
  }
  std::vector<int32_t> homes(kExperts, ExpertDispatch::kHost);
  for (size_t expert = 0; expert < homes.size(); expert += 2) homes[expert] = static_cast<int32_t>(expert / 2);
  const ExpertDispatch dispatch{.homes = trial.put(homes),
                                .count = kExperts,
                                .cache = cache,
                                .addresses = trial.take<ExpertAddress>(kExperts),
                                .fetches = trial.take<int32_t>(kExperts),
                                .heat = pattern.result(trial, 1, kExperts).data,
                                .report = trial.take<DispatchReport>(1)};
  const ExpertTable table{dispatch.addresses, kExperts, kRowWidth, kHidden, DType::kQ8_0, DType::kQ8_0, DType::kQ8_0};
  const Mailbox mailbox = answered_mailbox(trial, x.size());
  const Rows out = pattern.result(trial, rows, kRowWidth);
  pattern.ops.insert(
      pattern.ops.end(),
      {ops::Route{batch, routes, logits, {}}, ops::DispatchExperts{dispatch, routes, rows},
       ops::PostMisses{batch, mailbox, 0, x, routes, table}, ops::RunExperts{out, x, routes, table},
       ops::AddReply{batch, mailbox, 0, out},
       ops::AddScaled{
           .out = pattern.result(trial, rows, kRowWidth), .x = {mailbox.input, rows, kRowWidth}, .width = kRowWidth}});
  return pattern;
}

Pattern hyper_read(Trial& trial, int rows, DType type) {
  constexpr int kStreams = 2, kWeights = (2 + kStreams) * kStreams;
  Pattern pattern;
  const Rows residual = trial.rows(rows, kStreams * kRowWidth);
  const Rows weights = pattern.project(trial, pattern.norm(trial, residual), type, kWeights);
  const Rows read = pattern.result(trial, rows, kRowWidth);
  const HyperMixer mixer{trial.rows(1, kWeights).data, trial.rows(1, 3).data, kNormEpsilon, 20};
  pattern.ops.emplace_back(ops::ReadHyperResidual{read, {residual, kStreams, weights}, mixer});
  pattern.norm(trial, read);
  pattern.cleared = pattern.result(trial, rows, kRowWidth);
  return pattern;
}

// Attention reads the stored key back.
Pattern pooling(Trial& trial, int rows, DType type) {
  constexpr int kRatio = 4, kSize = 64, kKeys = 16;
  Pattern pattern;
  const Batch batch = decoding(trial, rows);
  const auto history = [&] {
    return History{
        trial.rows(rows, kSize), {pattern.result(trial, rows, kRatio * kSize).data, size_t{kRatio} * kSize}, kRatio};
  };
  const Compression pool{pattern.result(trial, rows, kSize), history(), history(), nullptr, kRatio};
  const KvLayout layout{kKeys, 1, kSize, 0, type, kSize, kRatio};
  const BlockTable table{trial.put<std::byte*>({trial.take<std::byte>(layout.slice_bytes())}), 0};
  const Qkv qkv{.k = pool.out,
                .k_norm = trial.rows(1, kSize).data,
                .epsilon = kNormEpsilon,
                .rope = {.dims = 16, .frequencies = trial.put(std::vector(8, 0.1F))}};
  const Attention attention{.out = pattern.result(trial, rows, kSize),
                            .log_sum = pattern.result(trial, rows, 1).data,
                            .q = trial.rows(rows, kSize),
                            .scale = 0.1F,
                            .layout = layout};
  pattern.ops = {ops::Compress{batch, pool}, ops::RotateAndStore{batch, qkv, layout, table},
                 ops::Attend{batch, attention, {table, 0, kKeys}}};
  return pattern;
}

using MakePattern = Pattern (*)(Trial&, int rows, DType);

void check_fusion(Trial& trial, MakePattern make, int rows, DType type) {
  trial.rewind();
  const Pattern fused = make(trial, rows, type);
  trial.rewind();
  const Pattern apart = make(trial, rows, type);
  for (size_t i = 0; i < fused.results.size(); ++i) {
    trial.compare_difference(fused.results[i].data, apart.results[i].data, fused.results[i].size());
  }
  if (!fused.numbers.empty())
    trial.compare_difference(fused.numbers.data(), apart.numbers.data(), fused.numbers.size());

  Backend& backend = trial.backend();
  trial.run([&] {
    for (const Pattern* pattern : {&fused, &apart}) {
      backend.announce(pattern == &fused ? Decoding::kAllRows : Decoding::kNoRows);
      for (const Op& op : pattern->ops) backend.run(op);
      if (pattern->cleared.count > 0) backend.clear(pattern->cleared.data, sizeof(float) * pattern->cleared.size());
    }
  });
}

}  // namespace

std::vector<Check> fusion_checks_for(const SelfTestScope& scope) {
  std::vector<Check> checks;
  const auto add = [&](bool wanted, const char* name, MakePattern make, std::initializer_list<DType> types) {
    for (const DType type : types) {
      for (const int rows : {1, 3}) {
        if (!wanted) return;
        checks.push_back({fmt::format("the error of fusing {}", name),
                          [=](Trial& trial) { check_fusion(trial, make, rows, type); }});
      }
    }
  };
  add(true, "a dense layer", dense_layer, {DType::kF16, DType::kQ8_0});
  add(scope.experts, "a layer of experts", hybrid_layer, {DType::kF32, DType::kBF16});
  add(scope.hyper_connections, "a hyper-connection", hyper_read, {DType::kF32, DType::kQ8_0});
  add(scope.recurrence, "the pooling of keys", pooling, {scope.kv_type});
  return checks;
}

}  // namespace moraine::self_test
