#include <algorithm>
#include <numeric>

#include "tests/ops/gatings.h"
#include "tests/ops/harness.h"

namespace moraine::test::experts_test {
namespace {

class Route : public OpTest {
 protected:
  struct Picks {
    std::vector<int32_t> experts;
    std::vector<float> weights;
  };

  Picks route(const Step& step, const std::vector<float>& logits, int per_token, const Router& router) {
    const Array input = on_device(logits);
    const Array experts = on_device(std::vector<int32_t>(step.rows() * per_token, -7));
    const Array shares = poisoned(step.rows() * per_token);
    const Rows rows = input.rows(static_cast<int>(logits.size()) / step.rows());
    issue(step,
          [&] { backend().run(ops::Route{step.batch(), {experts.data(), shares.data(), per_token}, rows, router}); });
    return {experts.read(), shares.read()};
  }

  static std::vector<double> scores_of(std::span<const float> logits, Scoring scoring) {
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit);
    std::vector<double> scores;
    for (const double logit : logits) {
      scores.push_back(scoring == Scoring::kSoftmax   ? std::exp(logit) / sum
                       : scoring == Scoring::kSigmoid ? logistic(logit)
                                                      : std::sqrt(std::log1p(std::exp(logit))));
    }
    return scores;
  }

  static std::vector<int32_t> best_first(std::span<const double> values) {
    std::vector<int32_t> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int i) { return std::pair(-values[i], i); });
    return order;
  }

  static void hide_worst_groups(std::span<double> ranks, const Router& router) {
    const size_t size = ranks.size() / router.groups;
    std::vector<double> merits(router.groups);
    for (int group = 0; group < router.groups; ++group) {
      const std::span members = ranks.subspan(group * size, size);
      for (int i = 0; i < router.group_best; ++i) merits[group] += members[best_first(members)[i]];
    }
    const std::vector<int32_t> order = best_first(merits);
    for (const int group : std::span(order).subspan(router.groups_used)) {
      std::ranges::fill(ranks.subspan(group * size, size), -INFINITY);
    }
  }

  // Row 1 pads, and row 2 is all ties but for the bias.
  void check(int count, int per_token, Router router, bool biased) {
    const Step step = replayed_step({4, -1, 0, 9, 2, 7, 1});
    std::vector<float> logits = normals(step.rows() * count);
    std::fill_n(&logits[2 * count], count, 0.5F);
    std::vector<float> bias = normals(count);
    for (float& value : bias) value = biased ? value / 4 - 0.5F : 0;
    std::vector<int32_t> experts(step.rows() * per_token, -1);
    std::vector<Near> shares(experts.size());
    for (int row = 0; row < step.rows(); ++row) {
      if (step.positions[row] < 0) continue;
      const std::vector<double> scores = scores_of(std::span(&logits[row * count], count), router.scoring);
      std::vector<double> ranks(count);
      std::ranges::transform(scores, bias, ranks.begin(), std::plus{});
      hide_worst_groups(ranks, router);
      std::ranges::copy_n(best_first(ranks).begin(), per_token, &experts[row * per_token]);
      double sum = 0;
      for (int i = row * per_token; i < (row + 1) * per_token; ++i) sum += scores[experts[i]];
      for (int i = row * per_token; i < (row + 1) * per_token; ++i) {
        const double share = router.scale * scores[experts[i]] / (router.normalises ? sum : 1);
        shares[i] = {share, share * (32 + std::sqrt(count)) * kFloatRounding};
      }
    }
    const Array on_bias = on_device(bias);
    router.bias = biased ? on_bias.data() : nullptr;
    const Picks picks = route(step, logits, per_token, router);
    EXPECT_EQ(picks.experts, experts) << count << " in " << router.groups;
    EXPECT_TRUE(all_near(picks.weights, shares)) << count << " in " << router.groups;
  }
};
MORAINE_OP_SUITE(Route);

TEST_P(Route, PicksTheLargestWithTiesToTheLowestIndex) {
  const Step step = replayed_step({4, -1, 0, 9, 2});
  for (const auto& [count, per_token] : {std::pair{1, 1}, {4, 4}, {8, 2}, {40, 8}, {128, 8}, {1024, 32}}) {
    std::vector<float> logits = normals(step.rows() * count);
    for (int i = 2 * count; i < 4 * count; ++i) logits[i] = 50 * std::round(logits[i]);
    std::vector<int32_t> experts;
    std::vector<Near> shares;
    for (int row = 0; row < step.rows(); ++row) {
      const float* own = &logits[row * count];
      std::vector<int32_t> order(count);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](int expert) { return std::pair(-own[expert], expert); });
      order.resize(per_token);
      double sum = 0;
      for (const int expert : order) sum += std::exp(double{own[expert]});
      for (const int expert : order) {
        const bool pads = step.positions[row] < 0;
        experts.push_back(pads ? -1 : expert);
        shares.push_back(pads ? Near{0, 2.5} : Near{2.5 * std::exp(double{own[expert]}) / sum, 32 * kFloatRounding});
      }
    }
    const Picks picks = route(step, logits, per_token, {.scale = 2.5F});
    EXPECT_EQ(picks.experts, experts) << count;
    EXPECT_TRUE(all_near(picks.weights, shares)) << count;
  }
}

TEST_P(Route, PicksDistinctExpertsFromAnyLogits) {
  const Step step = replayed_step({0});
  for (const std::vector<float>& logits : {std::vector<float>(4, NAN), std::vector<float>(4, -INFINITY),
                                           std::vector<float>{NAN, INFINITY, -INFINITY, 1}}) {
    for (const Router& router :
         {Router{}, {.scoring = Scoring::kSigmoid, .groups = 2, .groups_used = 2}, {.groups = 2, .groups_used = 2}}) {
      EXPECT_THAT(route(step, logits, 4, router).experts, testing::UnorderedElementsAre(0, 1, 2, 3));
    }
  }
}

TEST_P(Route, EveryScoringWithAndWithoutBiasAndNormalising) {
  for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid, Scoring::kRootSoftplus}) {
    for (const bool normalises : {false, true}) {
      for (const bool biased : {false, true}) {
        for (const int count : {6, 160, 512}) check(count, 6, {1.5F, scoring, normalises}, biased);
      }
    }
  }
}

TEST_P(Route, PicksOnlyFromTheBestGroups) {
  for (const bool biased : {false, true}) {
    check(256, 8, {2.5F, Scoring::kSigmoid, true, nullptr, 8, 4, 2}, biased);
    check(160, 6, {16, Scoring::kSoftmax, false, nullptr, 8, 3, 1}, biased);
    check(8, 4, {1, Scoring::kSigmoid, true, nullptr, 4, 2, 2}, biased);
    check(32, 2, {1, Scoring::kSoftmax, true, nullptr, 32, 3, 1}, biased);
    check(390, 8, {1, Scoring::kRootSoftplus, true, nullptr, 3, 1, 2}, biased);
  }
}

TEST_P(Route, ATableNamesTheExpertsAndARepeatGetsBothWeights) {
  constexpr int kCount = 256;
  const std::vector<float> logits = normals(3 * kCount);
  const Array table = on_device<int32_t>({0, 0, 0, 255, 3, 100, 7, 40, 7});
  const Array tokens = on_device<TokenId>({2, 0, 1});
  const Picks picks =
      route(replayed_step({5, -1, 0}), logits, 3,
            {.scale = 1.5F, .scoring = Scoring::kRootSoftplus, .table = table.data(), .tokens = tokens.data()});
  EXPECT_THAT(picks.experts, testing::ElementsAre(7, 40, -1, -1, -1, -1, 255, 3, 100));
  const std::vector<double> scores = scores_of(logits, Scoring::kRootSoftplus);
  const double* last = &scores[2 * kCount];
  const auto first_share = [&](double score) {
    return Near{1.5 * score / (2 * scores[7] + scores[40]), 32 * kFloatRounding};
  };
  const auto last_share = [&](int expert) {
    return Near{1.5 * last[expert] / (last[255] + last[3] + last[100]), 32 * kFloatRounding};
  };
  EXPECT_TRUE(all_near(picks.weights, {first_share(2 * scores[7]),
                                       first_share(scores[40]),
                                       {},
                                       {},
                                       {},
                                       {},
                                       last_share(255),
                                       last_share(3),
                                       last_share(100)}));
}

enum class Biases { kNone, kInOrder, kReversed };

class Experts : public OpTest {
 protected:
  struct Expert {
    Weights gate, up, down;
    std::vector<float> biases;
    std::array<float, 3> scales;
  };

  // Only project() must keep F32 in full, for the routers. Experts may go through f16 in any format.
  static double variance_of(const Weights& weights, int row, std::span<const float> x) {
    const DType type = weights.matrix.type;
    return product_variance(type == DType::kF32 ? DType::kF16 : type, weights.row(row), x);
  }

  // Adds the result, and to `tolerance` its variance: each product's errors, carried through to first order.
  void add_expert(const Expert& expert, std::span<const float> x, double weight, Near* out) const {
    const int count = expert.gate.matrix.rows;
    std::vector<float> hidden(count);
    std::vector<double> variances(count);
    for (int i = 0; i < count; ++i) {
      const double g = expert.scales[0] * dot(expert.gate.row(i), x) + expert.biases[i];
      const double gate = gating.gate(g);
      const double up = gating.up(expert.scales[1] * dot(expert.up.row(i), x) + expert.biases[count + i]);
      hidden[i] = static_cast<float>(gate * up);
      variances[i] = std::pow(expert.scales[0] * gating.slope_at(g) * up, 2) * variance_of(expert.gate, i, x) +
                     std::pow(expert.scales[1] * gate, 2) * variance_of(expert.up, i, x);
    }
    for (size_t col = 0; col < x.size(); ++col) {
      const std::span row = expert.down.row(static_cast<int>(col));
      double variance = variance_of(expert.down, static_cast<int>(col), hidden);
      for (int i = 0; i < count; ++i) variance += row[i] * row[i] * variances[i];
      out[col].value += weight * (expert.scales[2] * dot(row, hidden) + expert.biases[2 * hidden.size() + col]);
      out[col].tolerance += std::pow(weight * expert.scales[2], 2) * variance;
    }
  }

  // Every fourth expert is elsewhere, and the second token, like padding, has no routes.
  void check(ExpertTable table, int tokens, int per_token, float size = 1) {
    std::vector<Expert> experts;
    std::vector<ExpertAddress> addresses(table.count);
    const int bias_width = 2 * table.hidden + table.width;
    std::vector<float> all_biases(table.count * bias_width);
    std::vector<int32_t> bias_rows(table.count);
    std::vector<float> all_scales(3 * table.count);
    const auto scale = [&] { return scaled ? std::exp(normals(1)[0]) : 1; };
    for (int i = 0; i < table.count; ++i) {
      experts.push_back({weights(table.gate_type, table.hidden, table.width),
                         weights(table.up_type, table.hidden, table.width),
                         weights(table.down_type, table.width, table.hidden),
                         biases == Biases::kNone ? std::vector<float>(bias_width) : normals(bias_width),
                         {scale(), scale(), scale()}});
      bias_rows[i] = biases == Biases::kReversed ? table.count - 1 - i : i;
      std::ranges::copy(experts[i].biases, &all_biases[bias_rows[i] * bias_width]);
      std::ranges::copy(experts[i].scales, &all_scales[3 * bias_rows[i]]);
      if (i % 4 != 1)
        addresses[i] = {experts[i].gate.matrix.data, experts[i].up.matrix.data, experts[i].down.matrix.data};
    }
    std::vector<float> x = normals(tokens * table.width);
    for (float& value : x) value *= size / std::sqrt(static_cast<float>(table.width));
    const std::vector<float> before = normals(x.size());
    const std::vector<float> shares = normals(tokens * per_token);

    std::vector<int32_t> picks;
    std::vector<int32_t> order(table.count);
    std::iota(order.begin(), order.end(), 0);
    std::vector<Near> expected(before.size());
    std::ranges::transform(before, expected.begin(), [](float value) { return Near{value, 0}; });
    for (int token = 0; token < tokens; ++token) {
      std::shuffle(order.begin(), order.end(), random);
      for (int i = 0; i < per_token; ++i) {
        picks.push_back(token == 1 ? -1 : order[i]);
        if (token == 1 || addresses[order[i]].gate == nullptr) continue;
        add_expert(experts[order[i]], std::span(&x[token * table.width], table.width), shares[token * per_token + i],
                   &expected[token * table.width]);
      }
    }
    for (Near& near : expected) {
      near.tolerance = kSigmas * std::sqrt(near.tolerance) + 8 * kFloatRounding * (std::abs(near.value) + 1);
    }

    const Array input = on_device(x), out = on_device(before), again = on_device(before), on_shares = on_device(shares);
    const Array on_picks = on_device(picks);
    const Array on_addresses = on_device(addresses);
    const Array on_biases = on_device(all_biases), on_scales = on_device(all_scales);
    const Array on_bias_rows = on_device(bias_rows);
    table.addresses = on_addresses.data();
    table.scales = scaled ? on_scales.data() : nullptr;
    table.activation = gating.activation;
    table.biases = biases == Biases::kNone ? nullptr : on_biases.data();
    table.bias_rows = biases == Biases::kReversed ? on_bias_rows.data() : nullptr;
    for (const Array<float>* result : {&out, &again}) {
      backend().run(ops::RunExperts{
          result->rows(table.width), input.rows(table.width), {on_picks.data(), on_shares.data(), per_token}, table});
    }
    EXPECT_TRUE(all_near(out.read(), expected))
        << info(table.gate_type).name << ", " << table.width << " x " << table.hidden << ", " << tokens << " tokens";
    EXPECT_EQ(out.read(), again.read()) << "the sum is not repeatable";
  }

  Gating gating = kGatings[0];
  Biases biases = Biases::kNone;
  bool scaled = false;
};
MORAINE_PRODUCT_SUITE(Experts);

TEST_P(Experts, EveryFormat) {
  for (const DTypeInfo& format : kDTypes) {
    const int unit = std::max(format.block_weights, 8);
    for (const int tokens : {1, 3, 20}) {
      check({nullptr, 4, round_up(136, unit), round_up(72, unit), format.type, format.type, format.type}, tokens, 3);
    }
  }
}

TEST_P(Experts, MixedFormatsAndLongRows) {
  for (const int tokens : {1, 17}) {
    check({nullptr, 3, 2880, 32, DType::kQ4_0, DType::kF16, DType::kQ8_0}, tokens, 2);
    check({nullptr, 10, 256, 768, DType::kQ4_K, DType::kQ5_K, DType::kQ6_K}, tokens, 8);
    check({nullptr, 3, 2880, 96, DType::kMXFP4, DType::kIQ4_NL, DType::kMXFP4}, tokens, 2);
    check({nullptr, 3, 512, 256, DType::kIQ2_XXS, DType::kIQ1_S, DType::kQ2_K}, tokens, 2);
    check({nullptr, 3, 384, 192, DType::kQ1_0, DType::kF8_E4M3, DType::kNVFP4}, tokens, 2);
  }
}

TEST_P(Experts, ManyExpertsAndRoutes) {
  for (const int tokens : {2, 18}) check({nullptr, 1024, 8, 8, DType::kF32, DType::kF32, DType::kF32}, tokens, 32);
}

TEST_P(Experts, HundredsOfTokensShareAnExpert) {
  check({nullptr, 3, 96, 32, DType::kQ8_0, DType::kQ8_0, DType::kQ4_0}, 300, 3);
}

// In the smaller workspaces, a GPU's window has fewer pairs than there are tokens, and then more.
TEST_P(Experts, APassThatIsFarLongerThanAChunk) {
  open({.rows = 16,
        .sequences = 1,
        .context = 16,
        .input_cols = 96,
        .width = 96,
        .experts = 7,
        .experts_per_token = 3,
        .expert_hidden = 64,
        .pass_rows = 400});
  check({nullptr, 7, 96, 64, DType::kQ8_0, DType::kQ4_0, DType::kQ8_0}, 400, 3);
  if (backend().info().kind != DeviceKind::kCuda) return;  // Only a GPU fits its windows to the room that it finds.
  for (const int room : {20, 70}) {
    open({.rows = room,
          .sequences = 1,
          .context = 16,
          .input_cols = 96,
          .width = 96,
          .experts = 7,
          .experts_per_token = 3,
          .expert_hidden = 64});
    check({nullptr, 7, 96, 64, DType::kQ8_0, DType::kQ4_0, DType::kQ8_0}, 170, 3);
  }
}

TEST_P(Experts, HiddenValuesFarOutsideTheRangeOfF16) {
  for (const int tokens : {2, 20})
    check({nullptr, 4, 64, 64, DType::kQ8_0, DType::kF16, DType::kQ8_0}, tokens, 2, 1e6F);
}

TEST_P(Experts, EveryActivationWithBiases) {
  for (const Gating& each : kGatings) {
    gating = each;
    for (const Biases order : {Biases::kInOrder, Biases::kReversed}) {
      biases = order;
      // Inputs of this size pass the limits.
      for (const int tokens : {3, 20})
        check({nullptr, 5, 136, 72, DType::kF16, DType::kF16, DType::kF16}, tokens, 3, 6);
    }
  }
}

TEST_P(Experts, EachProductHasItsOwnScaleBeforeItsBias) {
  scaled = true;
  for (const Biases order : {Biases::kNone, Biases::kReversed}) {
    biases = order;
    for (const int tokens : {3, 20}) check({nullptr, 5, 136, 72, DType::kF16, DType::kF16, DType::kF16}, tokens, 3);
  }
}

TEST_P(Experts, TheRowsOfGptOss) {
  gating = kGatings[2];
  biases = Biases::kInOrder;
  for (const int tokens : {1, 17})
    check({nullptr, 3, 2880, 96, DType::kMXFP4, DType::kMXFP4, DType::kMXFP4}, tokens, 2, 3);
}

}  // namespace
}  // namespace moraine::test::experts_test
