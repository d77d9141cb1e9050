#include "tests/ops/cache.h"

namespace moraine::test::attention_test {
namespace {

// Allows each value half a step of its group of 32, whose scale may be an eighth above the least that would do.
void allow_q8_rounding(std::span<Near> expected) {
  for (size_t first = 0; first < expected.size(); first += 32) {
    const auto group = expected.subspan(first, 32);
    double largest = 0;
    for (const Near& near : group) largest = std::max(largest, std::abs(near.value));
    if (largest == kUnwritten) continue;
    for (Near& near : group) near.tolerance += largest / 127 * 1.125 / 2;
  }
}

class Rotate : public OpTest {
 protected:
  static constexpr float kEpsilon = 0.01F;

  // One head, of which `norm` covers the start, or none.
  static void rotate(std::span<const float> in, std::span<const float> norm, const Rope& rope,
                     std::span<const float> frequencies, int position, double rounding, Near* out) {
    const std::span normed = in.first(norm.size());
    const double scale = 1 / std::sqrt(dot(normed, normed) / static_cast<double>(norm.size()) + kEpsilon);
    for (size_t i = 0; i < in.size(); ++i) {
      const double value = i < norm.size() ? in[i] * scale * norm[i] : in[i];
      out[i] = {value, std::abs(value) * rounding + 0x1p-24};
    }
    for (int i = 0; i < rope.dims / 2; ++i) {
      Near& a = out[rope.first + (rope.style == RopeStyle::kPairs ? 2 * i : i)];
      Near& b = out[rope.first + (rope.style == RopeStyle::kPairs ? 2 * i + 1 : i + rope.dims / 2)];
      const double angle = static_cast<float>(position) * frequencies[i];
      const double x = rope.magnitude * (a.value * std::cos(angle) - b.value * std::sin(angle));
      const double y = rope.magnitude * (a.value * std::sin(angle) + b.value * std::cos(angle));
      a = {x, std::hypot(x, y) * rounding + 0x1p-24};
      b = {y, a.tolerance};
    }
  }

  // With `unnormed`, only keys have a norm, as in latent attention.
  void check(const Step& step, int heads, const KvLayout& layout, Rope rope, bool normed, int unnormed = 0,
             QueryTemperature temperature = {}) {
    const int size = layout.head_size;
    const int value_size = layout.value_size();
    const int kv_width = layout.kv_heads * size;
    const std::vector<float> q = normals(step.rows() * heads * size);
    const std::vector<float> k = normals(step.rows() * kv_width);
    const std::vector<float> v = normals(layout.latent() ? 0 : step.rows() * layout.kv_heads * value_size);
    const std::vector<float> q_norm = normals(normed && unnormed == 0 ? size : 0);
    const std::vector<float> k_norm = normals(normed ? size - unnormed : 0);
    std::vector<float> frequencies(rope.dims / 2);
    for (int i = 0; i < rope.dims / 2; ++i) frequencies[i] = static_cast<float>(std::pow(1e4, -2.0 * i / rope.dims));

    Cache cache(layout, step, random);
    const Array on_q = on_device(q), on_k = on_device(k), on_v = on_device(v);
    const Array on_q_norm = on_device(q_norm), on_k_norm = on_device(k_norm), on_frequencies = on_device(frequencies);
    rope.frequencies = on_frequencies.data();
    const auto rows = [](const Array<float>& values, int width) { return width == 0 ? Rows{} : values.rows(width); };
    const Qkv qkv{rows(on_q, heads * size),
                  rows(on_k, kv_width),
                  rows(on_v, v.empty() ? 0 : layout.kv_heads * value_size),
                  q_norm.empty() ? nullptr : on_q_norm.data(),
                  k_norm.empty() ? nullptr : on_k_norm.data(),
                  kEpsilon,
                  rope,
                  unnormed,
                  temperature};
    const BlockTable table = kv_width == 0 ? BlockTable{} : cache.upload(backend());
    issue(step, [&] { backend().run(ops::RotateAndStore{step.batch(), qkv, layout, table}); });

    const std::vector<float> stored = cache.memory ? cache.widen(cache.memory->read()) : std::vector<float>{};
    constexpr double kRounding = 32 * kFloatRounding;
    std::vector<Near> expected_q(q.size(), {0, 1e6});  // Padding need only be finite.
    std::vector<Near> expected_cache(stored.size(), {kUnwritten, 0});
    for (int row = 0; row < step.rows(); ++row) {
      const int position = step.positions[row];
      if (position < 0) continue;
      for (int head = 0; head < heads; ++head) {
        const int first = (row * heads + head) * size;
        rotate({&q[first], &q[first] + size}, q_norm, rope, frequencies, position, kRounding, &expected_q[first]);
      }
      const double warmth = 1 + temperature.scale * std::log1p(std::floor(1.0 * position / temperature.length));
      for (Near& near : std::span(expected_q).subspan(row * heads * size, heads * size)) {
        near = {near.value * warmth, near.tolerance * warmth};
      }
      const int key = position / layout.ratio;
      for (int head = 0; head < layout.kv_heads && position % layout.ratio == layout.ratio - 1; ++head) {
        const int first = row * kv_width + head * size;
        rotate({&k[first], &k[first] + size}, k_norm, rope, frequencies, key * layout.ratio, kRounding + kHalfRounding,
               &expected_cache[cache.at(step.slots[row], head, key)]);
        if (v.empty()) continue;
        rotate(std::span(v).subspan((row * layout.kv_heads + head) * value_size, value_size), {}, {}, {}, position,
               kHalfRounding, &expected_cache[cache.at(step.slots[row], layout.kv_heads + head, key)]);
      }
    }
    EXPECT_TRUE(all_near(on_q.read(), expected_q)) << "q, head size " << size;
    if (layout.quantized()) allow_q8_rounding(expected_cache);
    EXPECT_TRUE(all_near(stored, expected_cache)) << "cache, head size " << size;
  }
};
MORAINE_OP_SUITE(Rotate);

TEST_P(Rotate, BothStylesWithAndWithoutNorms) {
  const Step step = eager_step({{0, 21, 9, 2}, {0, 1, 700, 0}});
  for (const RopeStyle style : {RopeStyle::kPairs, RopeStyle::kHalves}) {
    for (const int size : {8, 72, 128, 256}) {
      check(step, 6, {16, 2, size, 48}, {style, size}, true);
      check(step, 3, {48, 3, size, 0}, {style, size / 2, nullptr, 1.25F}, size == 72);
    }
  }
}

TEST_P(Rotate, PaddingWritesNothingAndFarPositionsStayExact) {
  check(replayed_step({8191, -1, 0, -1}), 2, {64, 1, 16, 0}, {RopeStyle::kHalves, 16}, true);
}

TEST_P(Rotate, StoresInQ8) {
  const Step step = eager_step({{0, 21, 9, 2}, {0, 1, 100, 0}});
  for (const RopeStyle style : {RopeStyle::kPairs, RopeStyle::kHalves}) {
    for (const int size : {32, 96, 256}) {
      check(step, 4, {16, 2, size, 48, kQ8}, {style, size}, true);
      check(step, 3, {48, 3, size, 0, kQ8}, {style, size / 2, nullptr, 1.25F}, false);
    }
  }
  check(replayed_step({70, -1, 0}), 2, {32, 1, 64, 0, kQ8}, {RopeStyle::kHalves, 64}, true);
}

TEST_P(Rotate, StoresTheWidestHeadsAndNarrowerValues) {
  const Step step = eager_step({{0, 5, 14, 2}, {0, 1, 70, 0}});
  for (const DType type : {DType::kF16, kQ8}) {
    check(step, 2, {16, 2, 512, 48, type}, {RopeStyle::kHalves, 512}, true);
    check(step, 4, {16, 2, 192, 48, type, 0, 1, 128}, {RopeStyle::kHalves, 64}, false);
  }
}

TEST_P(Rotate, TurnsTheEndOfALatentKeyAndNormalisesTheRest) {
  const Step eager = eager_step({{0, 5, 14, 2}, {0, 1, 70, 0}});
  const Step replayed = replayed_step({40, -1, 0});
  for (const Step* step : {&eager, &replayed}) {
    for (const RopeStyle style : {RopeStyle::kPairs, RopeStyle::kHalves}) {
      check(*step, 3, latent_layout(16, 40, 32), {style, 8, nullptr, 1, 32}, true, 8);
      check(*step, 5, latent_layout(16, 512, 512), {style, 64, nullptr, 1, 448}, true);
    }
    for (const DType type : {DType::kF16, kQ8}) {
      check(*step, 128, latent_layout(32, 576, 512, type), {RopeStyle::kPairs, 64, nullptr, 1, 512}, true, 64);
    }
  }
}

TEST_P(Rotate, TheTemperatureScalesWholeQueriesAndNoKeys) {
  constexpr QueryTemperature kTemperature{.scale = 0.3F, .length = 16};
  const Step eager = eager_step({{0, 5, 14, 2}, {0, 1, 70, 0}});
  const Step replayed = replayed_step({15, -1, 16, 320});
  for (const Step* step : {&eager, &replayed}) {
    for (const bool normed : {false, true}) {
      check(*step, 6, {16, 2, 72, 48}, {RopeStyle::kHalves, 24}, normed, 0, kTemperature);
    }
    check(*step, 5, latent_layout(32, 576, 512), {RopeStyle::kPairs, 64, nullptr, 1, 512}, true, 64, kTemperature);
  }
}

TEST_P(Rotate, TheLastTokenOfAGroupStoresItsKeyTurnedAsAtTheFirst) {
  const Step eager = eager_step({{0, 30, 110, 1}, {0, 2, 0, 0}, {0, 1, 383, 2}});
  const Step replayed = replayed_step({255, -1, 254, 3});
  for (const Step* step : {&eager, &replayed}) {
    for (const DType type : {DType::kF16, kQ8}) {
      check(*step, 0, latent_layout(32, 128, 128, type, 4), {RopeStyle::kPairs, 64, nullptr, 1, 64}, true);
      check(*step, 0, latent_layout(1, 512, 512, type, 128), {RopeStyle::kPairs, 64, nullptr, 1, 448}, true);
    }
  }
}

TEST_P(Rotate, TurnsQueriesWithoutACache) {
  check(eager_step({{0, 3, 900, 0}}), 64, {16, 0, 512}, {RopeStyle::kPairs, 64, nullptr, 1, 448}, false);
  check(replayed_step({7, -1}), 5, {16, 0, 24}, {RopeStyle::kHalves, 12, nullptr, 1, 12}, false);
}

struct AttendOptions {
  float spread = 1;  // of the scores
  int window = 0;
  bool sinks = false;
  int selected = 0;
  bool by_head = false;
  int extent = 0;  // of the biases by distance
  bool is_always_dense = false;
};

class Attend : public OpTest {
 protected:
  // The keys that each list of each row holds, in ascending order. Selected ones are drawn at random.
  std::vector<std::vector<int32_t>> visible(const Step& step, int ratio, int lists, const AttendOptions& options) {
    std::vector<std::vector<int32_t>> rows;
    for (const int position : step.positions) {
      std::vector<int32_t> keys;
      for (int key = 0; (key + 1) * ratio <= position + 1; ++key) {
        if (options.window == 0 || position - key < options.window) keys.push_back(key);
      }
      const size_t count = options.selected > 0 ? options.selected : keys.size();
      for (int list = 0; list < lists; ++list) {
        std::sample(keys.begin(), keys.end(), std::back_inserter(rows.emplace_back()), count, random);
      }
    }
    return rows;
  }

  // Attends to the runs between consecutive `bounds`, in that order, merging each after the first.
  void check(const Step& step, int heads, const KvLayout& layout, const std::vector<int>& bounds,
             const AttendOptions& options = {}) {
    const int size = layout.head_size;
    const int value_size = layout.value_size();
    Cache cache(layout, step, random);
    const int per_row = options.by_head ? layout.kv_heads : 1;
    const std::vector<std::vector<int32_t>> keys = visible(step, layout.ratio, per_row, options);
    const auto keys_of = [&](int row, int head) -> auto& { return keys[row * per_row + head % per_row]; };
    if (options.selected == 0) {
      for (int slot = 0; slot < std::ssize(cache.lengths); ++slot) {
        for (int i = 0; i < cache.lengths[slot] * cache.heads(); ++i) {
          cache.write(slot, i % cache.heads(), i / cache.heads(), normals(size));
        }
      }
    }
    // The keys that no row selects stay NaN.
    for (int i = 0; options.selected > 0 && i < step.rows() * cache.heads(); ++i) {
      const int row = i / cache.heads();
      const int head = i % cache.heads();
      for (const int key : keys_of(row, head)) cache.write(step.slots[row], head, key, normals(size));
    }
    std::vector<float> biases = normals(step.rows() * heads * options.extent);
    // Queries that f16 holds exactly leave only the rounding of the softmax's weights.
    std::vector<float> q = normals(step.rows() * heads * size);
    for (float& value : q) value = half_to_float(float_to_half(value * options.spread));
    std::vector<float> sinks = normals(heads);
    for (float& sink : sinks) sink = options.sinks ? 3 * sink + 2 : -INFINITY;
    std::vector<int32_t> lists(keys.size() * options.selected, -1);
    for (size_t i = 0; i < keys.size() && !lists.empty(); ++i) std::ranges::copy(keys[i], &lists[i * options.selected]);

    const Array queries = on_device(q), on_sinks = on_device(sinks), on_biases = on_device(biases);
    const Array on_lists = on_device(lists);
    const Array out = poisoned(step.rows() * heads * value_size);
    const Array log_sums = poisoned(step.rows() * heads);
    Attention attention{out.rows(heads * value_size),
                        log_sums.data(),
                        queries.rows(heads * size),
                        1 / std::sqrt(static_cast<float>(size)),
                        layout,
                        options.sinks ? on_sinks.data() : nullptr,
                        options.window,
                        lists.empty() ? nullptr : on_lists.data(),
                        options.selected,
                        options.by_head,
                        biases.empty() ? Rows{} : on_biases.rows(heads * options.extent),
                        options.is_always_dense};
    const BlockTable table = cache.upload(backend());
    issue(step, [&] {
      for (size_t i = 1; i < bounds.size(); ++i, attention.sinks = nullptr) {
        const auto [begin, end] = std::minmax(bounds[i - 1], bounds[i]);
        backend().run(ops::Attend{step.batch(), attention, {table, begin, end}, i > 1});
      }
    });

    const std::vector<float> stored = cache.widen(cache.halves);
    const auto [begin, end] = std::ranges::minmax(bounds);
    // Where the CPU may take shorts, a key's part of length sqrt(size) is scaled to 32,700, and a query's to at least
    // as much. A weight's step is at most its chunk's sum over 32,700, and it errs by half a step for each of 64 values
    // of up to 6.
    const double short_step = options.is_always_dense && backend().info().kind != DeviceKind::kCuda ? 1.0 / 32700 : 0;
    const double value_step = short_step * 1.5 * std::sqrt(size);  // A length may be half as much again.
    const double score_error = (256 * kFloatRounding + kSigmas * value_step / std::sqrt(6)) * options.spread;
    std::vector<Near> expected(step.rows() * heads * value_size);
    std::vector<Near> expected_sums;
    for (int query = 0; query < step.rows() * heads; ++query) {
      const int slot = step.slots[query / heads];
      const int head = query % heads / (heads / layout.kv_heads);
      std::vector<std::pair<double, const float*>> seen;  // scores and values
      double top = std::max<double>(sinks[query % heads], -1e30);
      for (const int key : keys_of(query / heads, head)) {
        if (key < begin || key >= end) continue;
        const int distance = step.positions[query / heads] - key;
        const double bias = distance < options.extent ? biases[query * options.extent + distance] : 0;
        seen.emplace_back(bias + attention.scale * dot(std::span(&q[query * size], size),
                                                       std::span(&stored[cache.at(slot, head, key)], size)),
                          &stored[cache.at(slot, layout.latent() ? 0 : layout.kv_heads + head, key)]);
        top = std::max(top, seen.back().first);
      }
      double sum = std::exp(sinks[query % heads] - top);
      for (const auto& [score, value] : seen) sum += std::exp(score - top);
      expected_sums.push_back({top + std::log(sum), score_error + 256 * kFloatRounding});
      for (const auto& [score, value] : seen) {
        const double weight = std::exp(score - top) / sum;
        for (int i = 0; i < value_size; ++i) {
          expected[query * value_size + i].value += weight * value[i];
          // The last term is for weights that f16 holds as subnormals.
          expected[query * value_size + i].tolerance +=
              std::abs(value[i]) * (weight * (kHalfRounding + 2 * score_error) + 0x1p-25) +
              weight * (value_step / 2 + short_step * 64 * 3);
        }
      }
    }
    EXPECT_TRUE(all_near(out.read(), expected)) << heads << " heads of " << size;
    EXPECT_TRUE(all_near(log_sums.read(), expected_sums)) << heads << " heads of " << size;
  }
};
MORAINE_OP_SUITE(Attend);

TEST_P(Attend, DecodesSequencesOfAnyLengthBesidePadding) {
  const Step step = replayed_step({0, 15, -1, 16, 63, 64, 300, -1});
  for (const int size : {8, 64, 80, 128, 136, 256}) check(step, 6, {16, 2, size, 32}, {0, 320});
}

TEST_P(Attend, VerifiesDraftsWhoseLastRowsPad) {
  const Step step = replayed_step({62, 63, 64, 300, -1, -1, -1, -1, -1, 127, 128, -1}, 1, 3);
  check(step, 6, {16, 2, 64, 32}, {0, 320});
  check(step, 24, {16, 1, 96, 0, DType::kF16, 64}, {0, 320});
}

TEST_P(Attend, DecodesOneLongSequence) {
  check(replayed_step({2500}), 32, {64, 4, 128, 0}, {0, 8192});
  check(replayed_step({8191}), 1, {256, 1, 32, 0}, {0, 8192});
  check(replayed_step({3}), 32, {64, 4, 128, 0}, {0, 8192});
}

TEST_P(Attend, PrefillsWithEveryGroupAndHeadSize) {
  const Step step = eager_step({{0, 70, 0, 0}});
  check(step, 2, {16, 2, 8, 0}, {0, 80});
  check(step, 3, {32, 1, 64, 16}, {0, 96});
  check(step, 14, {48, 2, 96, 0}, {0, 96});
  check(step, 8, {64, 1, 128, 0}, {0, 128});
  check(step, 2, {16, 1, 256, 0}, {0, 80});
}

TEST_P(Attend, MixesChunksAndDecodedTokens) {
  check(eager_step({{0, 1, 130, 3}, {0, 1, 5, 0}, {0, 37, 91, 1}, {0, 5, 200, 4}, {0, 5, 0, 5}, {0, 1, 0, 2}}), 4,
        {16, 2, 32, 0}, {0, 208});
  check(eager_step({{0, 300, 40, 0}}), 16, {32, 4, 16, 0}, {0, 352});
}

TEST_P(Attend, MergesRunsInEitherOrder) {
  const Step eager = eager_step({{0, 40, 30, 1}, {0, 1, 400, 0}, {0, 2, 3, 2}});
  const Step replayed = replayed_step({400, -1, 20});
  for (const Step* step : {&eager, &replayed}) {
    check(*step, 4, {16, 2, 64, 0}, {0, 16, 48, 368, 416, 512});
    check(*step, 4, {16, 2, 64, 0}, {512, 416, 368, 48, 16, 0});
  }
}

TEST_P(Attend, DecodesFromQ8) {
  const Step step = replayed_step({0, 15, -1, 16, 64, 300});
  for (const int size : {32, 64, 96, 128, 160, 256}) check(step, 6, {16, 2, size, 32, kQ8}, {0, 320});
}

TEST_P(Attend, PrefillsAndMergesRunsFromQ8) {
  const Step step = eager_step({{0, 70, 30, 1}, {0, 1, 150, 0}});
  check(step, 3, {32, 1, 32, 16, kQ8}, {0, 160});
  check(step, 8, {48, 2, 128, 0, kQ8}, {0, 48, 192});
  check(step, 2, {16, 1, 256, 0, kQ8}, {160, 80, 0});
}

TEST_P(Attend, ARowThatSeesNoKeyGivesZeros) {
  check(eager_step({{0, 20, 40, 0}}), 2, {16, 1, 32, 0}, {48, 64});
  check(replayed_step({40, 300}), 2, {16, 1, 32, 0}, {48, 1024});
}

TEST_P(Attend, ScoresTooLargeToExponentiate) {
  check(eager_step({{0, 20, 150, 0}}), 2, {16, 1, 64, 0}, {0, 64, 176}, {.spread = 64});
}

TEST_P(Attend, WindowsOfAnyLength) {
  const Step eager = eager_step({{0, 75, 0, 1}, {0, 40, 170, 0}, {0, 1, 129, 2}});
  const Step replayed = replayed_step({0, 126, 127, -1, 128, 300});
  for (const Step* step : {&eager, &replayed}) {
    for (const int window : {1, 7, 16, 128}) {
      check(*step, 2, {16, 2, 32, 0}, {0, 320}, {.window = window});
      check(*step, 2, latent_layout(16, 32, 32), {0, 320}, {.window = window});
    }
  }
  check(replayed_step({1500}), 8, {64, 4, 256, 0}, {0, 8192}, {.window = 1024});
}

TEST_P(Attend, ASinkCountsOnceHoweverTheKeysAreCut) {
  const Step eager = eager_step({{0, 20, 0, 1}, {0, 3, 400, 0}});
  const Step replayed = replayed_step({700, -1, 0});
  for (const Step* step : {&eager, &replayed}) {
    check(*step, 6, {16, 2, 64, 0}, {0, 704}, {.sinks = true});
    check(*step, 6, {16, 2, 64, 0}, {704, 320, 16, 0}, {.sinks = true});
    check(*step, 6, latent_layout(16, 64, 64), {0, 320, 704}, {.sinks = true});
  }
  check(replayed_step({200}), 64, {64, 8, 64, 0}, {0, 8192}, {.window = 128, .sinks = true});
  check(replayed_step({200}), 64, latent_layout(64, 512, 512), {0, 8192}, {.window = 128, .sinks = true});
}

TEST_P(Attend, LatentKeysOfEverySize) {
  const Step eager = eager_step({{0, 19, 0, 1}, {0, 1, 290, 0}});
  const Step replayed = replayed_step({0, 15, -1, 16, 140});
  for (const Step* step : {&eager, &replayed}) {
    for (const auto& [size, values] : {std::pair{16, 8}, {40, 32}, {128, 128}, {136, 72}, {520, 264}}) {
      check(*step, 5, latent_layout(16, size, values), {0, 304});
    }
    check(*step, 3, latent_layout(48, 96, 64, kQ8), {0, 48, 336});
    check(*step, 3, latent_layout(16, 288, 256, kQ8), {304, 32, 0});
  }
}

TEST_P(Attend, The128HeadsOfDeepSeekV3) {
  for (const DType type : {DType::kF16, kQ8}) {
    check(replayed_step({330, -1}), 128, latent_layout(64, 576, 512, type), {0, 8192});
    check(eager_step({{0, 3, 30, 0}}), 128, latent_layout(16, 576, 512, type), {0, 16, 48});
  }
}

TEST_P(Attend, ALatentCacheThatIsNeverReadThroughAList) {
  const AttendOptions dense{.is_always_dense = true};
  for (const DType type : {DType::kF16, kQ8}) {
    check(replayed_step({330, -1, 0}), 20, latent_layout(64, 576, 512, type), {0, 8192}, dense);
    check(eager_step({{0, 35, 50, 0}}), 3, latent_layout(64, 96, 64, type), {0, 64, 128}, dense);
  }
  for (const auto& [size, values] : {std::pair{16, 8}, {128, 128}, {136, 72}}) {
    check(eager_step({{0, 19, 0, 1}, {0, 1, 290, 0}}), 5, latent_layout(128, size, values), {0, 384}, dense);
  }
}

TEST_P(Attend, OneBlockWalksALongLatentCache) {
  check(eager_step({{0, 300, 400, 0}}), 2, latent_layout(32, 16, 16), {0, 704});
  check(replayed_step({8191}), 2, latent_layout(256, 32, 16), {0, 8192});
}

TEST_P(Attend, APooledKeyIsSeenFromItsLastToken) {
  const Step eager = eager_step({{0, 12, 0, 1}, {0, 9, 250, 0}});
  const Step replayed = replayed_step({2, 3, 126, 127, -1, 1200});
  for (const Step* step : {&eager, &replayed}) {
    check(*step, 4, latent_layout(8, 32, 32, DType::kF16, 4), {0, 24, 304});
    check(*step, 4, latent_layout(1, 64, 64, kQ8, 128), {0, 1, 10});
  }
}

TEST_P(Attend, SeesOnlyTheSelectedKeys) {
  const Step eager = eager_step({{0, 12, 0, 1}, {0, 5, 1400, 0}});
  const Step replayed = replayed_step({2, 30, -1, 1400});
  for (const Step* step : {&eager, &replayed}) {
    for (const int count : {1, 6, 150}) {
      check(*step, 4, latent_layout(8, 32, 32, DType::kF16, 4), {0, 352}, {.selected = count});
      check(*step, 4, latent_layout(32, 64, 64, kQ8, 4), {0, 32, 192, 352}, {.selected = count});
    }
  }
  check(replayed_step({3000}), 64, latent_layout(32, 512, 512, DType::kF16, 4), {0, 2048}, {.selected = 512});
}

TEST_P(Attend, OrdinaryHeadsSeeOnlyTheirListsToo) {
  const Step eager = eager_step({{0, 6, 0, 1}, {0, 3, 700, 0}});
  const Step replayed = replayed_step({2, -1, 700});
  for (const Step* step : {&eager, &replayed}) {
    for (const bool by_head : {false, true}) {
      check(*step, 6, {16, 2, 40, 32}, {0, 704}, {.selected = 300, .by_head = by_head});
      check(*step, 24, {32, 2, 256, 0, kQ8}, {0, 32, 192, 704}, {.selected = 21, .by_head = by_head});
    }
  }
}

TEST_P(Attend, TheWidestHeadsAndNarrowerValues) {
  const Step eager = eager_step({{0, 20, 30, 1}, {0, 1, 150, 0}});
  const Step replayed = replayed_step({2, -1, 150});
  for (const Step* step : {&eager, &replayed}) {
    for (const DType type : {DType::kF16, kQ8}) {
      check(*step, 4, {16, 2, 512, 32, type}, {0, 48, 160});
      check(*step, 4, {16, 2, 192, 32, type, 0, 1, 128}, {0, 160}, {.window = 40, .sinks = true});
    }
    check(*step, 2, {16, 1, 264, 0, DType::kF16, 0, 1, 24}, {0, 160}, {.window = 19});
  }
}

TEST_P(Attend, NearKeysGetABiasByTheirDistance) {
  const Step eager = eager_step({{0, 40, 30, 1}, {0, 1, 400, 0}});
  const Step replayed = replayed_step({2, -1, 400});
  for (const Step* step : {&eager, &replayed}) {
    check(*step, 6, {16, 2, 64, 32}, {0, 48, 416}, {.extent = 37});
    check(*step, 2, {16, 1, 256, 0, kQ8}, {0, 416}, {.window = 20, .extent = 20});
  }
}

}  // namespace
}  // namespace moraine::test::attention_test
