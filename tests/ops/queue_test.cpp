#include <future>

#include "core/pages.h"
#include "core/units.h"
#include "tests/ops/harness.h"
#include "tests/support/errors.h"

namespace moraine::test::queue_test {
namespace {

using Queue = OpTest;
MORAINE_OP_SUITE(Queue);

TEST_P(Queue, MemoryIsAlignedAndMappedMemoryIsZero) {
  for (const size_t bytes : {1, 100, 5000}) {
    const Buffer device = backend().allocate(bytes);
    const Buffer mapped = backend().allocate_mapped(bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(device.get()) % 256, 0U);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(mapped.get()) % 256, 0U);
    EXPECT_EQ(std::vector(mapped.get(), mapped.get() + bytes), std::vector<std::byte>(bytes));
  }
}

TEST_P(Queue, AnAllocationThatDoesNotFitLeavesTheDeviceUsable) {
  EXPECT_THAT([&] { backend().allocate(size_t{1} << 50); }, FailsWith(Fault::kDoesNotFit));
  const Array gate = on_device(std::vector<float>(8, 100));
  backend().run(ops::Activate{gate.rows(8), gate.rows(8), {}});
  EXPECT_THAT(gate.read(), testing::Each(testing::FloatEq(1e4F)));
}

TEST_P(Queue, OpsReadPinnedMemoryInPlace) {
  struct alignas(4096) Page {
    float values[1024];
  };
  const auto page = std::make_unique<Page>();
  const std::vector<float> values = normals(std::size(page->values));
  std::ranges::copy(values, page->values);
  const Buffer pinned = backend().pin(std::as_writable_bytes(std::span(page->values)), {}).registration;
  if (pinned == nullptr) GTEST_SKIP() << "pinning was refused";
  const Array first = on_device<int32_t>({0});
  const Array out = poisoned(values.size());
  backend().run(ops::Gather{out.rows(1024), {page->values, 1, 1024}, first.data()});
  EXPECT_EQ(out.read(), values);
}

// A GPU's driver gets pinned memory in pieces that end at multiples of 1 GiB.
TEST_P(Queue, CopiesAndOpsReachAcrossAGibibyteBoundaryOfPinnedMemory) {
  constexpr int kCount = 2048;
  constexpr size_t kBytes = sizeof(float) * kCount;
  const Buffer memory = allocate_pages(kGiB + 4 * kMiB);
  const auto address = reinterpret_cast<uintptr_t>(memory.get());
  std::byte* boundary = memory.get() + (round_up<uintptr_t>(address + kMiB, kGiB) - address);
  const Pinning pinning = backend().pin({boundary - kMiB, 2 * kMiB}, {});
  if (pinning.registration == nullptr) GTEST_SKIP() << "pinning was refused: " << pinning.refusal;
  auto* across = reinterpret_cast<float*>(boundary - kBytes / 2);

  const std::vector<float> values = normals(kCount);
  const Array source = on_device(values);
  const Array first = on_device<int32_t>({0});
  const Array uploaded = poisoned(kCount), uploaded_aside = poisoned(kCount), gathered = poisoned(kCount);
  backend().download(across, source.data(), kBytes);
  backend().upload(uploaded.data(), across, kBytes);
  backend().run(ops::Gather{gathered.rows(kCount), {across, 1, kCount}, first.data()});
  backend().synchronize();
  backend().side().upload(uploaded_aside.data(), across, kBytes);
  backend().side().synchronize();
  for (const Array<float>* copy : {&uploaded, &uploaded_aside, &gathered}) EXPECT_EQ(copy->read(), values);
}

TEST_P(Queue, ClearZeroesOnlyItsBytes) {
  const Array values = on_device<float>({1, 2, 3, 4});
  backend().clear(values.data() + 1, 2 * sizeof(float));
  EXPECT_THAT(values.read(), testing::ElementsAre(1, 0, 0, 4));
  EXPECT_TRUE(backend().idle());
}

// One buffer is filled on the side and read by the main queue, again and again: either wait left out mixes the rounds.
TEST_P(Queue, TheSideQueueAndTheMainOneWaitForEachOther) {
  constexpr int kRounds = 24, kWidth = 1 << 16;
  const Buffer host = backend().allocate_mapped(sizeof(float) * kRounds * kWidth);
  const Rows sent{reinterpret_cast<float*>(host.get()), kRounds, kWidth};
  for (int round = 0; round < kRounds; ++round) std::fill_n(sent.row(round), kWidth, round);
  const Array buffer = poisoned(kWidth), out = poisoned(kRounds * kWidth);
  const Array first = on_device<int32_t>({0});
  SideQueue& side = backend().side();
  for (int round = 0; round < kRounds; ++round) {
    side.upload(buffer.data(), sent.row(round), sizeof(float) * kWidth);
    side.mark(round % SideQueue::kMarks);
    side.precede(round % SideQueue::kMarks);
    backend().run(ops::Gather{{out.rows(kWidth).row(round), 1, kWidth}, buffer.rows(kWidth), first.data()});
    side.follow();
  }
  EXPECT_TRUE(std::equal(sent.data, sent.row(kRounds), out.read().begin()));
  side.synchronize();
  EXPECT_TRUE(side.idle());
}

// Both sizes of product are recorded, from different threads, and must then equal the same ops run directly.
TEST_P(Queue, AReplayFollowsItsDataAndItsKey) {
  constexpr int kWidth = 64, kVocabulary = 50, kMostRows = 20;
  const Weights table = weights(DType::kQ8_0, kVocabulary, kWidth);
  const Array ids = on_device(std::vector<TokenId>(kMostRows));
  const Array draws = on_device(std::vector<Draw>(kMostRows, {20, 10, 0.9F, 0, 7}));
  const Array x = poisoned(kMostRows * kWidth), logits = poisoned(kMostRows * kVocabulary);
  const Buffer mapped = backend().allocate_mapped(sizeof(TokenId) * kMostRows);
  auto* tokens = reinterpret_cast<TokenId*>(mapped.get());

  for (const int rows : {2, kMostRows, 2, 2, kMostRows}) {
    const auto enqueue = [&] {
      backend().upload(ids.data(), tokens, sizeof(TokenId) * rows);
      backend().run(ops::Embed{{x.data(), rows, kWidth}, table.matrix, ids.data(), 0.5F});
      backend().run(ops::Project{{x.data(), rows, kWidth}, std::array{Projection{logits.data(), table.matrix}}});
      backend().run(ops::Sample{ids.data(), {logits.data(), rows, kVocabulary}, draws.data()});
      backend().download(tokens, ids.data(), sizeof(TokenId) * rows);
    };
    std::vector<TokenId> input(rows);
    for (TokenId& token : input) token = static_cast<TokenId>(random() % kVocabulary);
    const auto results = [&](const std::function<void()>& run) {
      std::ranges::copy(input, tokens);
      std::async(std::launch::async, run).get();
      std::vector<float> all = logits.read();
      all.resize(rows * kVocabulary);
      all.insert(all.end(), tokens, tokens + rows);
      return all;
    };
    const std::vector<float> replayed = results([&] { backend().replay(rows, enqueue); });
    EXPECT_EQ(replayed, results(enqueue)) << rows;
  }
}

TEST_P(Queue, AFailedRecordingIsForgotten) {
  EXPECT_THAT([&] { backend().replay(1, [] { fail(Fault::kInternal, "stopped"); }); },
              FailsWith(Fault::kInternal, "stopped"));
  const Array gate = on_device(std::vector<float>(8, 100));
  backend().replay(1, [&] { backend().run(ops::Activate{gate.rows(8), gate.rows(8), {}}); });
  EXPECT_THAT(gate.read(), testing::Each(testing::FloatEq(1e4F)));
}

}  // namespace
}  // namespace moraine::test::queue_test
