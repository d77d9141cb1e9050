// The ops of core/ops/kv_ops.h.
#include <algorithm>

#include "tests/ops/cache.h"

namespace moraine::test::kv_ops_test {
namespace {

class LongContexts : public OpTest {};
MORAINE_OP_SUITE(LongContexts);

TEST_P(LongContexts, SlicesAreGatheredIntoARingThatWraps) {
  for (const int floats : {4, 1100, 9000}) {
    constexpr int kBlocks = 75, kPlaces = 70, kFirst = 9, kSkipped = 8;
    const int stride = floats + kSkipped;
    const Buffer host = backend().allocate_mapped(sizeof(float) * kBlocks * stride);
    const Rows blocks{reinterpret_cast<float*>(host.get()), kBlocks, stride};
    std::ranges::copy(normals(blocks.size()), blocks.data);
    std::vector<std::byte*> table(kBlocks);
    std::vector<float> expected(size_t{kPlaces} * stride, 1);
    const Array ring = on_device(expected);
    for (int block = kFirst; block < kBlocks; ++block) {
      float* source = blocks.row(kBlocks - 1 - block);
      table[block] = reinterpret_cast<std::byte*>(source);
      std::copy_n(source + kSkipped, floats, &expected[block % kPlaces * stride]);
    }
    const Array on_table = on_device(table);
    backend().run(ops::StageSlices{.ring = reinterpret_cast<std::byte*>(ring.data()),
                                   .places = kPlaces,
                                   .stride = sizeof(float) * stride,
                                   .blocks = on_table.data(),
                                   .begin = kFirst,
                                   .end = kBlocks,
                                   .offset = sizeof(float) * kSkipped,
                                   .bytes = sizeof(float) * floats});
    EXPECT_TRUE(ring.read() == expected) << floats;
  }
}

TEST_P(LongContexts, LatentsBecomeEachHeadsKeysAndValues) {
  constexpr int kHeads = 3, kRank = 96, kPlain = 64, kRotary = 32, kValues = 40, kBegin = 144, kEnd = 229, kRun = 128;
  const Step step = eager_step({{0, 1, kEnd - 1, 1}});
  for (const DType type : {DType::kF16, kQ8}) {
    const KvLayout from = latent_layout(16, kRank + kRotary, kRank, type);
    const KvLayout to{
        .block_tokens = kRun, .kv_heads = kHeads, .head_size = kPlain + kRotary, .narrow_values = kValues};
    Cache cache(from, step, random);
    for (int key = kBegin; key < kEnd; ++key) cache.write(1, 0, key, normals(from.head_size));
    const Weights to_latent = weights(type, kHeads * kRank, kPlain),
                  from_latent = weights(type, kHeads * kValues, kRank);
    const Array block = on_device(std::vector<uint16_t>(to.slice_bytes() / 2));
    const Array entry = on_device<std::byte*>({nullptr});
    backend().run(ops::ExpandLatents{from, cache.upload(backend()), 1, kBegin, kEnd, to_latent.matrix,
                                     from_latent.matrix, to, reinterpret_cast<std::byte*>(block.data()), entry.data()});

    const std::vector<float> stored = cache.widen(cache.halves);
    std::vector<Near> expected(to.slice_bytes() / 2);
    for (int key = kBegin; key < kEnd; ++key) {
      const std::span latent(&stored[cache.at(1, 0, key)], kRank);
      const auto rounded = [](double value, double variance) {
        return Near{value, kSigmas * std::sqrt(variance) + 2 * kHalfRounding * std::abs(value) + 0x1p-24};
      };
      const auto product = [&](std::span<const float> row) {
        return rounded(dot(row, latent), product_variance(DType::kF16, row, latent));
      };
      for (int head = 0; head < kHeads; ++head) {
        Near* keys = &expected[(head * kRun + key % kRun) * to.head_size];
        Near* values = &expected[kHeads * kRun * to.head_size + (head * kRun + key % kRun) * kValues];
        for (int i = 0; i < kPlain; ++i) {
          std::vector<float> column(kRank);
          for (int r = 0; r < kRank; ++r) column[r] = to_latent.row(head * kRank + r)[i];
          keys[i] = product(column);
        }
        for (int i = 0; i < kRotary; ++i) keys[kPlain + i] = rounded(latent.data()[kRank + i], 0);
        for (int i = 0; i < kValues; ++i) values[i] = product(from_latent.row(head * kValues + i));
      }
    }
    std::vector<float> actual;
    for (const uint16_t half : block.read()) actual.push_back(half_to_float(half));
    EXPECT_TRUE(all_near(actual, expected)) << info(type).name;
    EXPECT_NE(entry.read()[0], nullptr);
  }
}

// Each side's result is that of a single key, or of none, so the merged one is a softmax over two.
TEST_P(LongContexts, TheHostsAttentionIsMergedUnlessItIsLate) {
  constexpr int kQueries = 6, kSize = 520;
  struct Memory {
    Mailbox::Slot slot;
    Mailbox::Control control;
    float input[kQueries * kSize];
    float reply[kQueries * (kSize + 1)];
  };
  const Buffer host = backend().allocate_mapped(sizeof(Memory));
  Memory& memory = *reinterpret_cast<Memory*>(host.get());
  const Mailbox mailbox{.slots = &memory.slot,
                        .control = &memory.control,
                        .input = memory.input,
                        .reply = memory.reply,
                        .patience_ms = 20};
  const std::vector<float> own_scores{0, 3, 200, -INFINITY, 1, -300}, host_scores{0, -1, 198, 2, -INFINITY, 100};
  const std::vector<float> q = normals(kQueries * kSize), own = normals(q.size()), theirs = normals(q.size());
  std::ranges::copy(host_scores, std::ranges::copy(theirs, memory.reply).out);
  memory.slot.answered = 5;

  for (const uint32_t number : {5U, 6U}) {
    const Step step = replayed_step({9, 9}, number);
    const Array on_q = on_device(q), out = on_device(own), log_sums = on_device(own_scores);
    issue(step, [&] {
      backend().run(ops::PostQueries{step.batch(), mailbox, 0, on_q.rows(kQueries / 2 * kSize)});
      backend().run(ops::MergeReply{step.batch(), mailbox, 0, out.rows(kSize), log_sums.data()});
    });
    std::vector<Near> expected, expected_sums;
    for (int query = 0; query < kQueries; ++query) {
      const double mine = std::exp(double{own_scores[query]}), other = std::exp(double{host_scores[query]});
      const bool merges = number == memory.slot.answered;
      const double share = merges ? other / (mine + other) : 0;
      expected_sums.push_back({merges ? std::log(mine + other) : own_scores[query], 512 * kFloatRounding});
      for (int i = query * kSize; i < (query + 1) * kSize; ++i) {
        expected.push_back(
            {(1 - share) * own[i] + share * theirs[i], 16 * kFloatRounding * (std::abs(own[i]) + std::abs(theirs[i]))});
      }
    }
    EXPECT_TRUE(all_near(out.read(), expected));
    EXPECT_TRUE(all_near(log_sums.read(), expected_sums));
    EXPECT_TRUE(std::ranges::equal(memory.input, q));
    EXPECT_EQ(memory.slot.posted, number);
    EXPECT_EQ(memory.slot.tokens, 2);
  }
  EXPECT_EQ(memory.control.abandoned, 6U);
}

}  // namespace
}  // namespace moraine::test::kv_ops_test
