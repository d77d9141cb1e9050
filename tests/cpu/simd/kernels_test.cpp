// Every instruction set's kernels against double-precision references over the scalar decoders.

#include "cpu/kernels.h"

#include <gtest/gtest.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include <Eigen/Core>
#include <numbers>

#include "cpu/ops/scratch.h"
#include "tests/cpu/simd/emulated_amx.h"
#include "tests/support/errors.h"
#include "tests/support/random_weights.h"
#include "tests/support/tile_weights.h"

namespace moraine::cpu::kernels_test {

namespace {

using RowMajor = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// A copy of some bytes that ends where readable memory does.
class Fenced {
 public:
  explicit Fenced(const std::vector<std::byte>& bytes)
      : length_(round_up<size_t>(bytes.size(), kPage)), pages_(allocate_pages(length_ + kPage)) {
    mprotect(&pages_[length_], kPage, PROT_NONE);
    data_ = std::ranges::copy_backward(bytes, &pages_[length_]).out;
  }
  const std::byte* data() const { return data_; }

 private:
  static constexpr size_t kPage = 65536;
  size_t length_;
  Buffer pages_;
  std::byte* data_;
};

class KernelsTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    std::vector<const Kernels*> all = supported_kernels();
#ifdef __x86_64__
    if (all.size() > 1) all.push_back(&avx512_simde::kKernels);
    if (all.size() > 1 && GetParam() == std::string_view("amx_simde") && amx_.usable()) {
      kernels_ = &avx512_simde::kAmxKernels;
      return;
    }
#endif
    const auto found = std::ranges::find(all, GetParam(), &Kernels::isa);
    if (found == all.end()) GTEST_SKIP() << "this processor cannot run " << GetParam();
    kernels_ = *found;
  }

  // Multiples of a step that differs from run to run, each run reaching 127 steps: int8 and bf16 hold them exactly, so
  // a product can differ from the reference by float rounding only.
  RowMajor exact_activations(int tokens, int cols) {
    RowMajor x(tokens, cols);
    for (int token = 0; token < tokens; ++token) {
      for (int run = 0; run < cols; run += 32) {
        const float step = std::ldexp(1.0F, -static_cast<int>(random_() % 4) - 5);
        for (int i = run; i < std::min(cols, run + 32); ++i) {
          x(token, i) = step * static_cast<float>(i == run ? 127 : static_cast<int>(random_() % 255) - 127);
        }
      }
    }
    return x;
  }

  // `slack` is the error allowed in each activation, as a share of its token's largest.
  void check_product(DType type, const std::vector<std::byte>& bytes, int rows, const RowMajor& x, double slack) {
    const auto tokens = static_cast<int>(x.rows());
    const auto cols = static_cast<int>(x.cols());
    SCOPED_TRACE(testing::Message() << info(type).name << ", " << rows << " x " << cols << ", " << tokens << " tokens");
    RowMajor weights(rows, cols);
    decode(type, bytes.data(), weights.size(), weights.data());

    Operands operands(*kernels_, tokens, cols);
    // In use, the memory holds what was made ready for another type.
    const std::vector<float> stale(round_up(cols, OperandSpan::kValues), NAN);
    operands.shape(DType::kF32, static_cast<int>(stale.size()));
    for (int token = 0; token < tokens; ++token) operands.fill(token, stale.data());
    operands.shape(type, cols);
    std::vector<const std::byte*> addresses;
    for (int token = 0; token < tokens; ++token) {
      const int cut = cols / 64 * 32;
      operands.fill(token, &x(token, cut), cut, cols);
      operands.fill(token, &x(token, 0), 0, cut);
      addresses.push_back(operands.at(token));
    }
    RowMajor out = RowMajor::Constant(tokens, round_up(rows, Product::kRowMultiple), NAN);
    const Fenced fenced(bytes);
    kernels_->multiply(
        {{fenced.data(), type, rows, cols}, addresses.data(), tokens, out.data(), static_cast<int>(out.cols())});

    for (int row = 0; row < rows; ++row) {
      std::vector<float> doubts(cols);
      if (test::is_on_tiles(*kernels_, type, tokens)) doubts = test::round_for_tiles({&weights(row, 0), doubts.size()});
      const Eigen::ArrayXd doubt = Eigen::Map<Eigen::ArrayXf>(doubts.data(), cols).cast<double>();
      const Eigen::ArrayXd w = weights.row(row).cast<double>();
      for (int token = 0; token < tokens; ++token) {
        const Eigen::ArrayXd a = x.row(token).cast<double>();
        // Codes are multiplied before their zero or offset is taken off, so rounding scales with the largest weight.
        const double rounding = 4e-6 * w.abs().maxCoeff() * a.abs().sum() + (doubt * a.abs()).sum();
        ASSERT_NEAR(out(token, row), (w * a).sum(), rounding + slack * a.abs().maxCoeff() * w.abs().sum())
            << "token " << token << ", row " << row;
      }
    }
  }

  const Kernels* kernels_ = nullptr;
  std::mt19937 random_{7};
#ifdef __x86_64__
  test::EmulatedAmx amx_;
#endif
};

TEST_P(KernelsTest, MultipliesEveryFormatAtAnyShape) {
  for (const DTypeInfo& type : kDTypes) {
    for (const int cols : {8, 32, 96, 256, 280, 384, 768, 1280, 2880}) {
      if (cols % type.block_weights != 0) continue;
      for (const auto& [rows, tokens] :
           {std::pair{1, 1}, {37, 1}, {16, 2}, {33, 3}, {5, 4}, {64, 5}, {20, 13}, {35, 19}}) {
        const auto bytes = test::random_weights(type.type, int64_t{rows} * cols, random_);
        check_product(type.type, bytes, rows, exact_activations(tokens, cols), 0);
      }
    }
  }
}

// Around the counts at which tiles fill and their blocks split, with rows of more than one block's length.
TEST_P(KernelsTest, MultipliesManyTokens) {
  for (const int tokens : {11, 12, 16, 17, 32, 33, 48, 49, 64, 65, 130}) {
    for (const auto& [type, cols] : {std::pair{DType::kQ4_K, tokens > 64 ? 4352 : 2304}, {DType::kQ8_0, 288}}) {
      const int rows = tokens < 64 ? 65 : 33;
      check_product(type, test::random_weights(type, rows * cols, random_), rows, exact_activations(tokens, cols), 0);
    }
  }
}

// Each token reads out one column, so no wrong weight can hide in a sum.
TEST_P(KernelsTest, MultipliesEachWeight) {
  const RowMajor columns = 127 * RowMajor::Identity(256, 256);
  for (const DTypeInfo& type : kDTypes) {
    check_product(type.type, test::random_weights(type.type, 8 * 256, random_), 8, columns, 0);
  }
}

TEST_P(KernelsTest, LargestCodesDoNotSaturate) {
  for (const DTypeInfo& type : kDTypes) {
    if (type.block_weights == 1) continue;
    for (const int fill : {0x00, 0x7f, 0x80, 0xff}) {
      std::vector<std::byte> bytes(bytes_of(type.type, 512), static_cast<std::byte>(fill));
      test::tame_scales(type.type, bytes, random_);
      for (const int tokens : {1, 6, 16}) {
        for (const float sign : {1.0F, -1.0F})
          check_product(type.type, bytes, 2, RowMajor::Constant(tokens, 256, sign), 0);
      }
    }
  }
}

// The codes furthest from zero under the scales furthest from it, which no one byte repeated gives.
TEST_P(KernelsTest, Q6KHoldsItsLargestSums) {
  for (const int code : {0x00, 0xff}) {
    std::vector<std::byte> bytes(bytes_of(DType::kQ6_K, 256), std::byte{0x80});
    std::fill_n(bytes.begin(), 192, static_cast<std::byte>(code));
    test::tame_scales(DType::kQ6_K, bytes, random_);
    for (const float sign : {1.0F, -1.0F}) check_product(DType::kQ6_K, bytes, 1, RowMajor::Constant(1, 256, sign), 0);
  }
}

// Each row has one of the 256 codes, as all its weights or as all its scales, so that no small one hides in a sum.
TEST_P(KernelsTest, ReadsEveryFp8Code) {
  constexpr int kCodes = 256, kCols = 64;
  for (const auto& [type, count] : {std::pair{DType::kF8_E4M3, kCols}, {DType::kNVFP4, 4}}) {
    std::vector<std::byte> bytes = test::random_weights(type, kCodes * kCols, random_);
    for (int code = 0; code < kCodes; ++code) {
      std::fill_n(&bytes[code * bytes_of(type, kCols)], count, static_cast<std::byte>(code));
    }
    for (const int tokens : {1, 4, 12}) check_product(type, bytes, kCodes, exact_activations(tokens, kCols), 0);
  }
}

// The longest rows that are converted to f16 before they are multiplied, and the shortest that are not.
TEST_P(KernelsTest, MultipliesLongFp8Rows) {
  constexpr DType kType = DType::kF8_E4M3;
  for (const int cols : {8192, 8208}) {
    check_product(kType, test::random_weights(kType, 5 * cols, random_), 5, exact_activations(7, cols), 0);
  }
}

TEST_P(KernelsTest, RoundsActivationsToHalfAStep) {
  for (const DTypeInfo& type : kDTypes) {
    const int cols = std::max(32, type.block_weights);
    std::vector<float> values = test::random_floats(4 * cols, random_);
    std::fill_n(values.begin(), cols, 0.0F);
    check_product(type.type, test::random_weights(type.type, 8 * cols, random_), 8,
                  Eigen::Map<RowMajor>(values.data(), 4, cols), 0.5 / 127);
  }
  if (!kernels_->quantises) return;
  const std::vector<float> x = test::random_floats(256, random_);
  Operands operands(*kernels_, 1, 256);
  operands.shape(DType::kQ4_K, 256);
  operands.fill(0, x.data());
  const auto& span = *reinterpret_cast<const OperandSpan*>(operands.at(0));
  for (int i = 0; i < 256; ++i) {
    EXPECT_NEAR(span.scales[i / 32] * static_cast<float>(span.codes[i]), x[i], 0.5001 * span.scales[i / 32]);
  }
}

TEST_P(KernelsTest, SwigluHoldsOverTheWholeRange) {
  std::vector<float> gate = test::random_floats(101, random_);
  std::ranges::copy(std::array{-1e30F, -100.0F, -20.0F, 0.0F, 20.0F, 100.0F, 1e30F}, gate.begin());
  const std::vector<float> before = gate;
  const std::vector<float> up = test::random_floats(100, random_);
  kernels_->activate(gate.data(), up.data(), 100, {});
  for (int i = 0; i < 100; ++i) {
    const double expected = before[i] / (1 + std::exp(-double{before[i]})) * up[i];
    EXPECT_NEAR(gate[i], expected, 1e-6 * std::abs(expected) + 1e-7) << before[i];
  }
  EXPECT_EQ(gate[100], before[100]);
}

TEST_P(KernelsTest, AttendsCausallyAcrossBlocks) {
  std::vector<KvLayout> layouts;
  for (const int size : {8, 40, 64, 128, 256}) layouts.push_back({32, 2, size, 64});
  for (const int size : {32, 96, 128, 256}) layouts.push_back({32, 2, size, 64, DType::kQ8_0});
  for (const KvLayout& layout : layouts) {
    const int size = layout.head_size;
    for (const int count : {1, 3, 8, 15, 16, 17, 32}) {
      SCOPED_TRACE(testing::Message() << (layout.quantized() ? "q8_0" : "f16") << ", head size " << size << ", "
                                      << count << " queries");
      const int begin = count % 2 * 48;
      const int end = 77 + count;
      // What is not written stays NaN.
      std::vector<std::vector<std::byte>> memory(4, std::vector(layout.offset + layout.slice_bytes(), std::byte{0xff}));
      const std::array blocks = {memory[2].data(), memory[0].data(), memory[3].data(), memory[1].data()};
      Eigen::MatrixXd keys(end, size);
      Eigen::MatrixXd values(end, size);
      for (int position = begin; position < end; ++position) {
        for (const auto& [head, stored] : {std::pair(1, &keys), std::pair(3, &values)}) {
          std::vector<float> row = test::random_floats(size, random_);
          layout.write(blocks[position / 32], head, position, row.data());
          layout.read(blocks[position / 32], head, position, row.data());
          std::ranges::copy(row, stored->row(position).begin());
        }
      }
      const std::vector<float> queries = test::random_floats(count * size, random_);
      std::vector<float> out(count * size);
      std::vector<Softmax> softmax(count);
      AttentionTile tile{.count = count,
                         .scale = 0.3F,
                         .layout = layout,
                         .kv_head = 1,
                         .blocks = blocks.data(),
                         .begin = begin,
                         .end = end,
                         .out = out.data(),
                         .softmax = softmax.data()};
      for (int q = 0; q < count; ++q) {
        tile.queries[q] = &queries[q * size];
        tile.positions[q] = q == 0 ? end + 5 : static_cast<int>(random_() % end);
      }
      kernels_->attend(tile);

      for (int q = 0; q < count; ++q) {
        const int seen = std::max(0, std::min(end, tile.positions[q] + 1) - begin);
        const Eigen::VectorXd query = Eigen::Map<const Eigen::VectorXf>(tile.queries[q], size).cast<double>();
        const Eigen::VectorXd weights = (keys.middleRows(begin, seen).lazyProduct(query) * tile.scale).array().exp();
        for (int i = 0; i < size; ++i) {
          const double expected = seen == 0 ? 0 : values.col(i).segment(begin, seen).dot(weights) / weights.sum();
          ASSERT_NEAR(out[q * size + i] / (seen == 0 ? 1 : softmax[q].sum), expected, 5e-5) << "query " << q;
        }
        if (seen == 0) {
          EXPECT_EQ(softmax[q].sum, 0);
        } else {
          EXPECT_NEAR(softmax[q].top * std::numbers::ln2 + std::log(softmax[q].sum), std::log(weights.sum()), 5e-5);
        }
      }
    }
  }
}

// The mat-vec for one token, that for a few, and the panels, also over rows that are longer than a panel.
TEST_P(KernelsTest, ATokensProductHasTheSameBitsInAnyBatch) {
  constexpr int kRows = 19, kStride = 32, kTokens = 21;
  const auto multiply = kernels_->has_tiles ? kernels_->multiply_without_tiles : kernels_->multiply;
  for (const DTypeInfo& type : kDTypes) {
    for (const int cols : {96, 384, 768, 2880, 4352, 8704}) {
      if (cols % type.block_weights != 0) continue;
      const auto bytes = test::random_weights(type.type, kRows * cols, random_);
      Operands operands(*kernels_, kTokens, cols);
      operands.shape(type.type, cols);
      std::vector<const std::byte*> addresses;
      RowMajor alone(kTokens, kStride);
      for (int token = 0; token < kTokens; ++token) {
        operands.fill(token, test::random_floats(cols, random_).data());
        addresses.push_back(operands.at(token));
        multiply({{bytes.data(), type.type, kRows, cols}, &addresses.back(), 1, &alone(token, 0), kStride});
      }
      for (const int tokens : {2, 3, 5, 8, 9, kTokens}) {
        RowMajor together(tokens, kStride);
        multiply({{bytes.data(), type.type, kRows, cols}, addresses.data(), tokens, together.data(), kStride});
        ASSERT_TRUE(together.leftCols(kRows) == alone.topLeftCorner(tokens, kRows))
            << type.name << ", " << cols << " columns, " << tokens << " tokens";
      }
    }
  }
}

TEST_P(KernelsTest, AQuerysAttentionHasTheSameBitsInAnyTileHoweverItsKeysAreCut) {
  constexpr int kQueries = 32, kKeys = 128;
  for (const KvLayout& layout : {KvLayout{32, 1, 40}, KvLayout{32, 1, 128}, KvLayout{32, 1, 96, 0, DType::kQ8_0}}) {
    const int size = layout.head_size;
    std::vector<std::vector<std::byte>> memory(4, std::vector<std::byte>(layout.slice_bytes()));
    const std::array blocks = {memory[0].data(), memory[1].data(), memory[2].data(), memory[3].data()};
    for (int i = 0; i < 2 * kKeys; ++i) {
      layout.write(blocks[i / 2 / 32], i % 2, i / 2, test::random_floats(size, random_).data());
    }
    const std::vector<float> queries = test::random_floats(kQueries * size, random_);
    const std::vector<float> biases = test::random_floats(kQueries * 8, random_);
    const auto attend = [&](int at_once, int keys_at_once) {
      RowMajor out = RowMajor::Zero(kQueries, size);
      std::vector<Softmax> softmax(kQueries);
      for (int first = 0; first < kQueries; first += at_once) {
        AttentionTile tile{.count = std::min(at_once, kQueries - first),
                           .scale = 1.5F,
                           .layout = layout,
                           .blocks = blocks.data(),
                           .out = &out(first, 0),
                           .softmax = &softmax[first],
                           .extent = 8};
        for (int q = 0; q < tile.count; ++q) {
          tile.queries[q] = &queries[(first + q) * size];
          tile.biases[q] = &biases[(first + q) * 8];
          tile.first_keys[q] = first + q;
          tile.positions[q] = kKeys - 1 - 2 * (first + q);
        }
        for (; tile.end < kKeys; tile.begin = tile.end) {
          tile.end = std::min(kKeys, tile.begin + keys_at_once);
          kernels_->attend(tile);
        }
      }
      std::vector<float> bits(out.data(), out.data() + out.size());
      for (const auto& [top, sum] : softmax) bits.insert(bits.end(), {top, sum});
      return bits;
    };
    const std::vector<float> alone = attend(1, kKeys);
    for (const auto& [at_once, keys_at_once] : {std::pair{3, kKeys}, {8, 32}, {16, 7}, {32, 24}, {1, 5}}) {
      ASSERT_EQ(attend(at_once, keys_at_once), alone)
          << size << ": " << at_once << " queries, " << keys_at_once << " keys";
    }
  }
}

// With whole chunks, a latent may be rounded to shorts. The bounds are those of tests/ops/attention_test.cpp, for
// six standard deviations and one chunk.
TEST_P(KernelsTest, AttendsToLatentsWithTheSameBitsInAnyTile) {
  constexpr int kQueries = 21, kKeys = 70;
  for (const KvLayout& layout : {KvLayout{32, 1, 576, 0, DType::kF16, 512}, KvLayout{32, 1, 48, 0, DType::kF16, 40},
                                 KvLayout{32, 1, 96, 0, DType::kQ8_0, 64}}) {
    const int size = layout.head_size, values = layout.latent_values;
    SCOPED_TRACE(testing::Message() << "head size " << size);
    std::vector<std::vector<std::byte>> memory(3, std::vector<std::byte>(layout.slice_bytes()));
    const std::array blocks = {memory[2].data(), memory[0].data(), memory[1].data()};
    Eigen::MatrixXd keys(kKeys, size);
    for (int key = 0; key < kKeys; ++key) {
      std::vector<float> row = test::random_floats(size, random_);
      layout.write(blocks[key / 32], 0, key, row.data());
      layout.read(blocks[key / 32], 0, key, row.data());
      std::ranges::copy(row, keys.row(key).begin());
    }
    const std::vector<float> queries = test::random_floats(kQueries * size, random_);
    const float scale = 1 / std::sqrt(static_cast<float>(size));
    const auto seen_by = [](int query) { return kKeys - 3 * query; };
    const auto attend = [&](int at_once) {
      std::vector<float> out(kQueries * values);
      std::vector<Softmax> softmax(kQueries);
      for (int first = 0; first < kQueries; first += at_once) {
        AttentionTile tile{.count = at_once,
                           .scale = scale,
                           .layout = layout,
                           .blocks = blocks.data(),
                           .end = kKeys,
                           .out = &out[first * values],
                           .softmax = &softmax[first],
                           .has_whole_chunks = true};
        for (int q = 0; q < at_once; ++q) {
          tile.queries[q] = &queries[(first + q) * size];
          tile.positions[q] = seen_by(first + q) - 1;
        }
        kernels_->attend(tile);
      }
      for (int i = 0; i < kQueries * values; ++i) out[i] /= softmax[i / values].sum;
      return out;
    };
    const std::vector<float> out = attend(kQueries);
    ASSERT_EQ(attend(1), out);
    ASSERT_EQ(attend(7), out);

    const double value_step = 1.5 * std::sqrt(size) / 32700;
    const double score_error = std::sqrt(6) * value_step;
    for (int q = 0; q < kQueries; ++q) {
      const Eigen::VectorXd query = Eigen::Map<const Eigen::VectorXf>(&queries[q * size], size).cast<double>();
      Eigen::VectorXd weights = (keys.topRows(seen_by(q)).lazyProduct(query) * scale).array().exp();
      weights /= weights.sum();
      for (int i = 0; i < values; ++i) {
        const Eigen::VectorXd column = keys.col(i).head(seen_by(q));
        const double error = 2 * score_error * column.cwiseAbs().dot(weights) + value_step / 2 + 32 * 3.0 / 32700;
        ASSERT_NEAR(out[q * values + i], column.dot(weights), error) << "query " << q;
      }
    }
  }
}

TEST_P(KernelsTest, TakesAStepOfTheDeltaRule) {
  constexpr int kKeys = 32, kValues = 80;
  for (const auto& [by_key, corrects] : {std::pair{false, true}, {true, true}, {false, false}}) {
    const std::vector<float> before = test::random_floats(kKeys * kValues, random_);
    const std::vector<float> q = test::random_floats(kKeys, random_), k = test::random_floats(kKeys, random_);
    const std::vector<float> v = test::random_floats(kValues, random_);
    std::vector<float> decays(kKeys, 0.9F);
    for (int key = 0; by_key && key < kKeys; ++key) decays[key] = 1 - static_cast<float>(key) / kKeys;
    std::vector<float> state = before;
    std::vector<float> out(kValues, NAN);
    kernels_->delta_step({.state = state.data(),
                          .q = q.data(),
                          .k = k.data(),
                          .v = v.data(),
                          .out = out.data(),
                          .key_size = kKeys,
                          .value_size = kValues,
                          .decay = by_key ? 1 : decays[0],
                          .strength = 0.25F,
                          .key_decays = by_key ? decays.data() : nullptr,
                          .corrects = corrects});

    // A sum of kKeys terms errs by at most so many roundings of the sum of their sizes, with a few more for each term.
    constexpr double kRounding = (kKeys + 8) * 0x1p-24;
    for (int col = 0; col < kValues; ++col) {
      const auto decayed = [&](int key) { return double{before[key * kValues + col]} * decays[key]; };
      double change = v[col], change_size = std::abs(v[col]);
      for (int key = 0; corrects && key < kKeys; ++key) {
        change -= decayed(key) * k[key];
        change_size += std::abs(decayed(key) * k[key]);
      }
      double sum = 0, sum_size = 0;
      for (int key = 0; key < kKeys; ++key) {
        const double after = state[key * kValues + col];
        ASSERT_NEAR(after, decayed(key) + 0.25 * change * k[key],
                    kRounding * (std::abs(decayed(key)) + 0.25 * change_size * std::abs(k[key])));
        sum += after * q[key];
        sum_size += std::abs(after * q[key]);
      }
      ASSERT_NEAR(out[col], sum, kRounding * sum_size);
    }
  }
}

TEST_P(KernelsTest, StreamReadsEveryLine) {
  std::vector<uint32_t> words(16 * 1000, 1000);
  for (uint32_t line = 0; line < 1000; ++line) words[16 * line] = line;
  EXPECT_EQ(kernels_->stream(reinterpret_cast<const std::byte*>(words.data()), 64000), 999 * 1000 / 2);
}

INSTANTIATE_TEST_SUITE_P(Isa, KernelsTest,
                         testing::Values("portable", "avx2", "avx512", "avx512_simde", "amx", "amx_simde", "neon"),
                         [](const auto& isa) { return isa.param; });

TEST(SelectKernelsTest, TakesTheBestOrRefusesByName) {
  EXPECT_EQ(&select_kernels("auto"), supported_kernels().back());
  EXPECT_EQ(select_kernels("portable").isa, "portable");
  EXPECT_THAT([] { select_kernels("neon9"); }, test::FailsWith(Fault::kDoesNotFit, "cpu.isa", "neon9"));
}

TEST(SelectKernelsTest, OffersNeonOnlyWithDotProducts) {
#ifdef __aarch64__
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) {
    EXPECT_EQ(select_kernels("auto").isa, "neon");
    EXPECT_THAT([] { select_kernels("avx2"); }, test::FailsWith(Fault::kDoesNotFit, "avx2", "its best is \"neon\""));
    return;
  }
  EXPECT_EQ(select_kernels("auto").isa, "portable");
#endif
  EXPECT_THAT([] { select_kernels("neon"); }, test::FailsWith(Fault::kDoesNotFit, "cpu.isa", "dot products"));
}

}  // namespace
}  // namespace moraine::cpu::kernels_test
