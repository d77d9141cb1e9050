#include "tests/ops/harness.h"
#include "tests/support/tile_weights.h"

namespace moraine::test::project_test {
namespace {

class Project : public OpTest {
 protected:
  struct Output {
    DType type;
    int rows;
    bool bias = false;
    float scale = 1;
    bool accumulate = false;
  };

  // With `whole`, 8 bits hold `x` exactly, which leaves only the errors of 16-bit floats. AMX rounds
  // weights more coarsely, so there the reference rounds them too.
  void check(const std::vector<float>& x, int cols, const std::vector<Output>& outputs, bool whole = false) {
    const size_t tokens = x.size() / cols;
    std::vector<Weights> matrices;
    std::vector<Array<float>> biases;
    std::vector<Array<float>> results;
    std::vector<Projection> projections;
    std::vector<std::vector<Near>> expected;
    for (const Output& output : outputs) {
      const Weights& w = matrices.emplace_back(weights(output.type, output.rows, cols));
      const std::vector<float> bias = normals(output.rows);
      const std::vector<float> before = normals(tokens * output.rows);
      biases.push_back(on_device(bias));
      results.push_back(output.accumulate ? on_device(before) : poisoned(before.size()));
      projections.push_back({results.back().data(), w.matrix, output.bias ? biases.back().data() : nullptr,
                             output.scale, output.accumulate});
      expected.emplace_back();
      const bool on_tiles = whole && (GetParam() == Device::kCpu || GetParam() == Device::kEmulated) &&
                            is_on_tiles(cpu::select_kernels("auto"), output.type, static_cast<int>(tokens));
      for (size_t i = 0; i < before.size(); ++i) {
        const std::span in(&x[i / output.rows * cols], cols);
        const int row = static_cast<int>(i % output.rows);
        std::vector<float> values(w.row(row).begin(), w.row(row).end());
        double ties = 0;
        if (on_tiles) {
          for (size_t col = 0; const float doubt : round_for_tiles(values)) ties += doubt * std::abs(in[col++]);
        }
        const double product = output.scale * dot(values, in);
        const double added = output.bias ? output.scale * bias[row] : 0;
        const double kept = output.accumulate ? before[i] : 0;
        const double variance = product_variance(whole ? DType::kF16 : output.type, w.row(row), in);
        expected.back().push_back(
            {product + added + kept, output.scale * (kSigmas * std::sqrt(variance) + ties) +
                                         4 * kFloatRounding * (std::abs(product) + std::abs(added) + std::abs(kept))});
      }
    }
    const Array input = on_device(x);
    backend().run(ops::Project{input.rows(cols), projections});
    for (size_t i = 0; i < outputs.size(); ++i) {
      EXPECT_TRUE(all_near(results[i].read(), expected[i]))
          << info(outputs[i].type).name << ", " << outputs[i].rows << " x " << cols << ", " << tokens << " tokens";
    }
    EXPECT_EQ(input.read(), x);
  }
};
MORAINE_PRODUCT_SUITE(Project);

TEST_P(Project, EveryFormatAndShape) {
  for (const DTypeInfo& format : kDTypes) {
    for (const int cols : {8, 32, 40, 96, 256, 384, 768, 2880, 4608}) {
      if (cols % format.block_weights != 0) continue;
      for (const int tokens : {1, 3, 19}) check(normals(tokens * cols), cols, {{format.type, 21}});
    }
  }
}

TEST_P(Project, EveryTokenCount) {
  for (int tokens = 1; tokens <= 70; ++tokens) check(normals(tokens * 256), 256, {{DType::kQ4_K, tokens % 37 + 1}});
}

TEST_P(Project, WholeActivationsLeaveNoQuantisationError) {
  constexpr int kCols = 512;
  for (const DTypeInfo& format : kDTypes) {
    for (const int tokens : {1, 6, 33}) {
      std::vector<float> x(tokens * kCols);
      for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(static_cast<int>(random() % 255) - 127);
      for (size_t i = 0; i < x.size(); i += 16) x[i + random() % 16] = random() % 2 == 0 ? 127 : -127;
      check(x, kCols, {{format.type, 40}}, true);
    }
  }
}

TEST_P(Project, MixedFormatsShareAnInputWithBiasScaleAndAccumulation) {
  for (const int tokens : {1, 5, 16, 17, 70}) {
    check(normals(tokens * 512), 512,
          {{DType::kQ4_K, 67, true, 0.5F, false},
           {DType::kF32, 5, true, 2, true},
           {DType::kQ6_K, 16, false, 0.22F, true},
           {DType::kF16, 130, true, 1, true}});
  }
}

// Neighbours in the list need different biases or sums beside the same rounded activations.
TEST_P(Project, EveryFormatSharesAnInputWithOthers) {
  for (size_t first = 0; first < kDTypes.size(); first += 2) {
    std::vector<Output> outputs;
    outputs.reserve(ops::Project::kMaxProjections);
    for (size_t i = 0; i < ops::Project::kMaxProjections; ++i) {
      outputs.push_back({kDTypes[(first + i) % kDTypes.size()].type, 9 + static_cast<int>(i)});
    }
    for (const int tokens : {1, 18}) check(normals(tokens * 256), 256, outputs);
  }
}

TEST_P(Project, RowsFarOutsideTheRangeOfF16) {
  constexpr int kCols = 256;
  for (const int tokens : {5, 40}) {
    std::vector<float> x = normals(tokens * kCols);
    for (size_t i = 0; i < x.size(); ++i) x[i] *= std::array{1e7F, 1.0F, 1e-7F, 0.0F, 3e4F}[i / kCols % 5];
    check(x, kCols, {{DType::kQ4_K, 24}, {DType::kQ8_0, 24, true, 3, true}, {DType::kF16, 24}, {DType::kBF16, 24}});
  }
}

TEST_P(Project, AMatrixLargerThanTheWorkspace) {
  open({.rows = 20,
        .sequences = 20,
        .context = 16,
        .input_cols = 96,
        .width = 96,
        .heads = 1,
        .head_size = 8,
        .vocabulary = 3001});
  check(normals(20 * 96), 96, {{DType::kQ8_0, 3001, true, 1, true}});
}

TEST_P(Project, TheShapesOfARealLayer) {
  check(normals(2048), 2048, {{DType::kQ4_K, 4096}, {DType::kQ4_K, 512}, {DType::kQ6_K, 512}});
  check(normals(2048), 2048, {{DType::kF32, 128}});
}

}  // namespace
}  // namespace moraine::test::project_test
