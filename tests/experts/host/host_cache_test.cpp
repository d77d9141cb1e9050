#include "experts/host/host_cache.h"

#include <cerrno>

#include "core/units.h"
#include "tests/experts/random_experts.h"
#include "tests/support/errors.h"

namespace moraine::host_cache_test {
namespace {

using test::RandomExperts;
using testing::ElementsAre;
using testing::SizeIs;

// A disk that reads on the caller's thread, at once or when it is told to.
struct FakeDisk : IoQueue {
  std::string_view name() const override { return "fake"; }

  void submit(const IoRequest& request, Callback done) override {
    lowest = lowest == nullptr ? request.memory : std::min(lowest, request.memory);
    highest = std::max(highest, request.memory + request.size);
    held.emplace_back(request, std::move(done));
    if (!holding) release();
  }

  void release() {
    holding = false;
    for (const auto& [request, done] : std::exchange(held, {})) {
      if (reads_until_failure-- <= 0) {
        std::memset(request.memory, 0xee, request.size);
        done(-EIO);
      } else {
        done(pread(request.descriptor, request.memory, std::min(request.size, longest), request.offset));
      }
    }
  }

  bool holding = false;
  int reads_until_failure = INT_MAX;
  size_t longest = SIZE_MAX;
  std::vector<std::pair<IoRequest, Callback>> held;
  std::byte* lowest = nullptr;
  std::byte* highest = nullptr;
};

class HostCacheTest : public testing::Test {
 protected:
  HostCache make(uint64_t budget) {
    auto queue = std::make_unique<FakeDisk>();
    disk = queue.get();
    return {model.layers, {budget}, std::move(queue)};
  }

  const RandomExperts model{{}};
  const std::vector<int32_t> all{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  FakeDisk* disk = nullptr;
};

TEST_F(HostCacheTest, TheLayoutFitsEveryBudgetAndKeepsMoreOfALargerOne) {
  uint64_t before = 0, everything = 0;
  for (const ExpertLayer& layer : model.layers) everything += layer.shape.count * layer.expert_bytes();
  for (uint64_t budget = HostStore::least_cache_bytes(model.layers); budget < 5 * kMiB; budget += 1021) {
    ASSERT_LE(HostCacheLayout(model.layers, budget).bytes(), budget);
    const uint64_t kept = HostStore::cached_expert_bytes(model.layers, budget);
    ASSERT_GE(kept, std::exchange(before, kept)) << budget;
  }
  EXPECT_EQ(before, everything);
}

TEST_F(HostCacheTest, EveryReadLandsWithinTheBudget) {
  for (uint64_t budget = HostStore::least_cache_bytes(model.layers); budget < 2 * kMiB; budget *= 2) {
    HostCache cache = make(budget);
    for (int layer = 0; layer < 4; ++layer) {
      model.route(cache, layer, all);
      model.copy(cache, layer, all);
    }
    EXPECT_LE(static_cast<uint64_t>(disk->highest - disk->lowest), budget);
  }
}

TEST_F(HostCacheTest, HitsAreComputedWhileAllMissesAreInFlight) {
  HostCache cache = make(2 * kMiB);
  model.route(cache, 0, {14, 15});
  disk->holding = true;
  std::vector<size_t> in_flight;
  const auto calls = model.route(cache, 0, {0, 1, 2, 3, 4, 5, 6, 7, 14, 15}, [&] {
    in_flight.push_back(disk->held.size());
    disk->release();
  });
  EXPECT_EQ(in_flight.front(), 8 * 3U);
  EXPECT_THAT(calls, ElementsAre(ElementsAre(14, 15), SizeIs(4), SizeIs(2), SizeIs(1), SizeIs(1)));
}

TEST_F(HostCacheTest, TheNextLayersExpertsAreInFlightWhileThisOnesAreUsed) {
  HostCache cache = make(kMiB);
  std::vector<ExpertId> expected;
  for (int layer = 0; layer < 4; ++layer) {
    for (const int expert : all) expected.push_back({layer, expert});
  }
  cache.expect_uses(expected);
  disk->holding = true;
  model.route(cache, 0, all, [&] {
    disk->release();
    disk->holding = true;
  });
  EXPECT_FALSE(disk->held.empty());
  disk->release();
  for (int layer = 1; layer < 4; ++layer) model.route(cache, layer, all);
  cache.expect_nothing();
  EXPECT_EQ(cache.disk_reads(), expected.size());
}

TEST_F(HostCacheTest, AWrongGuessOrAFailedReadAheadGivesNoWrongExpert) {
  std::mt19937 random(19);
  const auto some = [&] {
    std::vector<int32_t> experts;
    std::ranges::sample(all, std::back_inserter(experts), 1 + random() % 24, random);
    return experts;
  };
  for (const uint64_t budget : {HostStore::least_cache_bytes(model.layers), kMiB, 2 * kMiB}) {
    HostCache cache = make(budget);
    for (int step = 0; step < 60; ++step) {
      std::array<std::vector<int32_t>, 4> used, copied;
      std::vector<ExpertId> uses, copies;
      for (int layer = 0; layer < 4; ++layer) {
        for (const int expert : used[layer] = some()) uses.push_back({layer, expert});
        for (const int expert : copied[layer] = some()) copies.push_back({layer, expert});
      }
      const bool fails = step % 5 == 4;
      disk->reads_until_failure = fails ? static_cast<int>(random() % 100) : INT_MAX;
      try {
        cache.expect_copies(copies);
        cache.expect_uses(uses);
        for (int layer = 0; layer < 4; ++layer) {
          if (random() % 8 == 0) continue;
          model.copy(cache, layer, random() % 6 == 0 ? some() : copied[layer]);
          model.route(cache, layer, random() % 6 == 0 ? some() : used[layer]);
        }
      } catch (const Error& error) {
        ASSERT_TRUE(fails) << error.what();
      }
      cache.expect_nothing();
    }
  }
}

TEST_F(HostCacheTest, InAscendingOrderNoExpertComesBeforeALowerOneWhateverIsCached) {
  std::mt19937 random(18);
  for (const uint64_t budget : {HostStore::least_cache_bytes(model.layers), kMiB, 2 * kMiB}) {
    HostCache cache = make(budget);
    for (int turn = 0; turn < 40; ++turn) {
      std::vector<int32_t> routes(1 + random() % 20);
      for (int32_t& expert : routes) expert = static_cast<int32_t>(random() % all.size());
      std::vector<int> order;
      for (const auto& call : model.route(cache, 0, routes, {}, ExpertOrder::kAscending))
        order.insert(order.end(), call.begin(), call.end());
      ASSERT_TRUE(std::ranges::is_sorted(order)) << testing::PrintToString(order);
    }
  }
}

TEST_F(HostCacheTest, AnExpertOnItsWayInIsNotCopiedFromItsSlot) {
  HostCache cache = make(2 * kMiB);
  model.route(cache, 0, {14});
  disk->holding = true;
  model.route(cache, 0, {3, 14}, [&] {
    if (!disk->holding) return;  // Only the hit is computed while the miss is being read.
    auto unread = std::exchange(disk->held, {});
    disk->holding = false;
    model.copy(cache, 0, {3});
    disk->held = std::move(unread);
    disk->release();
  });
  EXPECT_EQ(cache.disk_reads(), 3U);
}

TEST_F(HostCacheTest, ShortReadsAreContinued) {
  HostCache cache = make(kMiB);
  disk->longest = File::kDirectAlignment;
  model.route(cache, 2, all);
  model.copy(cache, 2, all);
}

TEST_F(HostCacheTest, AFailureAtAnyReadLeavesNoWrongBytes) {
  for (int good = 0; good < 8 * 3; ++good) {
    HostCache cache = make(kMiB);
    model.route(cache, 0, {8, 9, 10, 11});
    disk->reads_until_failure = good;
    EXPECT_THAT([&] { model.route(cache, 0, {0, 1, 2, 3, 4, 5, 6, 7}); },
                test::FailsWith(Fault::kInternal, ".gguf", "Input/output error"));
    EXPECT_THAT([&] { model.copy(cache, 0, all); }, test::FailsWith(Fault::kInternal, ".gguf"));
    disk->reads_until_failure = INT_MAX;
    model.copy(cache, 0, all);
    model.route(cache, 0, all);
  }
}

TEST_F(HostCacheTest, SurvivesAFailureOfTheCaller) {
  HostCache cache = make(kMiB);
  EXPECT_THROW(model.route(cache, 0, all, [] { throw std::bad_alloc(); }), std::bad_alloc);
  model.route(cache, 0, all);
}

TEST(HostCachePolicyTest, ALentExpertIsNotEvicted) {
  HostCachePolicy policy(2, 1);
  HostCachePolicy::Visit visit;
  policy.visit(std::array{0}, visit);
  policy.filled(visit.misses.at(0));
  const int slot = policy.lend(0);
  policy.visit(std::array{1}, visit);
  EXPECT_EQ(visit.admitted, 0U);
  policy.give_back(slot);
  policy.visit(std::array{1}, visit);
  EXPECT_EQ(visit.admitted, 1U);
  EXPECT_EQ(policy.lend(0), HostCachePolicy::kNoSlot);
}

}  // namespace
}  // namespace moraine::host_cache_test
