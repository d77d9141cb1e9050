// A VRAM tier that grows into the expert cache's memory, and one that is split over several GPUs.
#include <gmock/gmock.h>

#include <numeric>

#include "tests/tiers/store_harness.h"

namespace moraine::test::borrowing_test {
namespace {

// Decodes `count` tokens more.
void write_on(Harness& harness, int slot, Tokens& tokens, int count) {
  for (int i = 0; i < count; ++i) {
    tokens.push_back(i % 3);
    while (!harness.step(slot, tokens)) {
    }
  }
}

TEST(Borrowing, TheTierGrowsWithALongConversationAndShrinksForAShortOne) {
  Harness harness({40, 60, 0}, 1, 0, /*borrowed=*/32);
  for (int first = 0; first < 5000; first += 1000) harness.run(count_from(first, 5 * kBlock));
  EXPECT_EQ(harness.store->borrowed(), 0) << "idle prefixes took memory from the experts";

  const Tokens conversation = count_from(10000, 30 * kBlock);
  harness.run(conversation);
  EXPECT_EQ(harness.mover.vram_size(), 30);

  // A few tokens between its turns leave it where it is.
  harness.run(count_from(20000, 3), {}, {1, 2, 3});
  EXPECT_EQ(harness.mover.vram_size(), 30);
  harness.run(count_from(30000, 3), {}, count_from(1, 60));
  EXPECT_EQ(harness.mover.vram_size(), 8);
  EXPECT_EQ(harness.reused(conversation + Tokens{1}), 30 * kBlock);
}

TEST(Borrowing, ASequenceThatGoesOnMovesOutOfTheBorrowedSlots) {
  Harness harness({40, 60, 0}, 1, 0, /*borrowed=*/32);
  const Tokens first = count_from(0, 30 * kBlock);
  Tokens second = count_from(1000, 2 * kBlock);
  harness.open(0, harness.admit(first));
  while (!harness.step(0, first)) {
  }
  harness.open(1, harness.admit(second, {.uses_cache = false}));
  write_on(harness, 1, second, 1);
  EXPECT_EQ(harness.mover.vram_size(), 33);
  harness.store->close(0, first);
  write_on(harness, 1, second, 60);
  EXPECT_EQ(harness.mover.vram_size(), 8);
  harness.store->close(1, second);
  harness.settle();
  EXPECT_FALSE(harness.has_private_remains());
}

// The harness checks every key that a step reads, and the mover that no lent slot is touched.
TEST(Borrowing, RandomConversationsReadOnlyTheirOwnKeys) {
  int repaid = 0;
  for (unsigned seed = 0; seed < 30 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Harness harness({36, static_cast<int>(random() % 30), static_cast<int>(random() % 60)}, seed, seed % 2, 32);
    Histories histories(random);
    std::array<std::optional<Tokens>, 2> running;
    for (int turn = 0; turn < 60; ++turn) {
      const auto slot = static_cast<int>(random() % 2);
      std::optional<Tokens>& tokens = running[slot];
      if (!tokens) {
        tokens = histories.next(12 * kBlock);
        harness.open(slot, harness.admit(*tokens, {.uses_cache = random() % 4 > 0}));
      }
      const int before = harness.store->borrowed();
      write_on(harness, slot, *tokens, 1 + static_cast<int>(random() % 40));
      repaid += static_cast<int>(harness.store->borrowed() < before);
      if (random() % 2 == 0 && std::ssize(*tokens) < 14 * kBlock) continue;
      harness.store->close(slot, *tokens);
      histories.remember(*std::exchange(tokens, std::nullopt));
    }
  }
  EXPECT_GT(repaid, 30);
}

// Between them, the portions of any split have each byte of a block and of a state once, and no gaps of their own.
TEST(KvPortions, CoverEveryByteOnce) {
  std::mt19937 random(3);
  for (int round = 0; round < 100; ++round) {
    const int layers = 1 + static_cast<int>(random() % 6);
    std::vector<KvShape> caches = {{1, 8}};
    StateShape state{.window = 1 + static_cast<int>(random() % 200)};
    std::vector<KvPortion::Edge> edges = {{}};
    for (int layer = 0; layer < layers; ++layer) {
      if (random() % 2 == 0) caches.push_back({1 + static_cast<int>(random() % 3), 32});
      if (random() % 2 == 0) state.windows.push_back({1, 8 + 8 * static_cast<int>(random() % 4)});
      state.floats += 64 * (random() % 40);
      edges.push_back({static_cast<int>(caches.size()), static_cast<int>(state.windows.size()), state.floats});
    }
    const BlockFormat format(caches, DType::kF16, 32, state);
    const int context = 1 + static_cast<int>(random() % 400);

    size_t next_in_block = 0;
    std::vector<int> owners(format.state().bytes(context) / 256);
    for (int layer = 0; layer < layers; ++layer) {
      const KvPortion portion(format, edges[layer], edges[layer + 1]);
      EXPECT_EQ(portion.block_run().in_whole, std::exchange(next_in_block, next_in_block + portion.block_bytes()));
      size_t next_in_portion = 0;
      for (int piece = 0; piece < format.state_blocks(context); ++piece) {
        for (const KvPortion::Run& run : portion.state_runs(format, context, piece)) {
          EXPECT_EQ(run.in_portion, std::exchange(next_in_portion, next_in_portion + run.bytes));
          for (size_t at = 0; at < run.bytes; at += 256)
            ++owners.at((piece * format.bytes() + run.in_whole + at) / 256);
        }
      }
      EXPECT_EQ(next_in_portion, portion.state_bytes(format, context));
    }
    EXPECT_EQ(next_in_block, format.bytes());
    EXPECT_THAT(owners, testing::Each(1));
  }
}

}  // namespace
}  // namespace moraine::test::borrowing_test
