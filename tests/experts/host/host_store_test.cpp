#include "experts/host/host_store.h"

#include <numeric>
#include <thread>

#include "core/units.h"
#include "cpu/emulated/emulated_backend.h"
#include "tests/experts/random_experts.h"
#include "tests/support/errors.h"

namespace moraine::host_store_test {
namespace {

using test::RandomExperts;

std::vector<int32_t> run_of(int first, int count) {
  std::vector<int32_t> experts(count);
  std::iota(experts.begin(), experts.end(), first);
  return experts;
}

std::vector<int32_t> draw(std::mt19937& random, size_t most, int lowest, int highest) {
  std::vector<int32_t> experts(random() % (most + 1));
  for (int32_t& expert : experts) expert = lowest + static_cast<int>(random() % (highest - lowest + 1));
  return experts;
}

class HostStoreTest : public testing::Test {
 protected:
  // A cache that keeps `each` experts of every layer.
  HostStore cache_of(const RandomExperts& model, int each, double paged_share = 0) {
    uint64_t wanted = 0, budget = HostStore::least_cache_bytes(model.layers);
    for (const ExpertLayer& layer : model.layers) wanted += each * layer.expert_bytes();
    while (HostStore::cached_expert_bytes(model.layers, budget) < wanted) budget += 4 * kKiB;
    return {model.layers, HostMode::kCached, *backend, {budget, paged_share}};
  }

  // The reads that it takes to route every layer alike.
  static uint64_t pass(const RandomExperts& model, HostStore& store, const std::vector<int32_t>& routes) {
    const uint64_t before = store.disk_reads();
    for (size_t l = 0; l < model.layers.size(); ++l) model.route(store, l, routes);
    return store.disk_reads() - before;
  }

  static void random_history(const RandomExperts& model, HostStore& store, unsigned seed) {
    std::mt19937 random(seed);
    for (int step = 0; step < 150; ++step) {
      const int layer = random() % model.layers.size(), last = model.layers[layer].shape.count - 1;
      if (random() % 4 == 0) model.copy(store, layer, draw(random, 6, 0, last));
      model.route(store, layer, draw(random, random() % 8 == 0 ? 100 : 5, -1, last));
    }
  }

  bool refuse_pin = false;
  std::unique_ptr<Backend> backend = cpu::make_emulated_backend(
      cpu::select_kernels("auto"),
      {.link = {}, .fails = [this](cpu::EmulatedCall call) { return refuse_pin && call == cpu::EmulatedCall::kPin; }});
};

TEST_F(HostStoreTest, PinnedAndMappedBytesEqualTheFiles) {
  const RandomExperts model({});
  for (const HostMode mode : {HostMode::kPinned, HostMode::kMmap}) {
    HostStore store(model.layers, mode, *backend);
    EXPECT_EQ(store.mode(), mode);
    EXPECT_EQ(store.pinned(0) != nullptr, mode == HostMode::kPinned);
    random_history(model, store, 1);
  }
}

TEST_F(HostStoreTest, PinnedBytesEqualTheFilesOnSeveralNodes) {
  const RandomExperts model({});
  const cpu::Topology topology(3, {}, {{0}, {0}, {0}});
  HostStore store(model.layers, HostMode::kPinned, *backend, {}, &topology);
  random_history(model, store, 1);
}

TEST_F(HostStoreTest, CachedBytesEqualTheFilesAtEveryBudget) {
  for (const bool direct : {true, false}) {
    const RandomExperts model({.direct = direct});
    for (const unsigned times : {1, 3, 10, 30, 200}) {
      SCOPED_TRACE(times);
      for (const double paged : {0.0, 0.3, 1.0}) {
        HostStore store(model.layers, HostMode::kCached, *backend,
                        {times * HostStore::least_cache_bytes(model.layers), paged});
        EXPECT_EQ(store.pinned(0), nullptr);
        random_history(model, store, times);
      }
    }
  }
}

TEST_F(HostStoreTest, PagedExpertsAreNeverReadAndTakeNoSlot) {
  const RandomExperts model({});
  HostStore store = cache_of(model, 4, /*paged_share=*/0.25);
  EXPECT_EQ(pass(model, store, run_of(12, 4)), 0U);
  EXPECT_EQ(pass(model, store, run_of(0, 16)), 4 * 12U);
  EXPECT_EQ(pass(model, store, run_of(0, 16)), 4 * 8U);
}

TEST_F(HostStoreTest, PinnedMatricesAreAlignedAndWithinTheStatedBytes) {
  const RandomExperts model({});
  const HostStore store(model.layers, HostMode::kPinned, *backend);
  const std::byte* first = store.pinned(0)->gate;
  for (size_t l = 0; l < model.layers.size(); ++l) {
    for (const auto [gate, up, down] : std::span(store.pinned(l), model.layers[l].shape.count)) {
      for (const std::byte* matrix : {gate, up, down}) EXPECT_EQ(reinterpret_cast<uintptr_t>(matrix) % 16, 0U);
      EXPECT_LE(down + model.layers[l].extents(0)[2].bytes, first + ExpertCopy::bytes_for(model.layers));
    }
  }
}

TEST_F(HostStoreTest, KeepsItsCopyIfPinningIsRefused) {
  const RandomExperts model({});
  refuse_pin = true;
  HostStore store(model.layers, HostMode::kPinned, *backend);
  EXPECT_EQ(store.mode(), HostMode::kUnpinned);
  EXPECT_EQ(store.pinned(0), nullptr);
  for (const File& file : model.files) std::filesystem::resize_file(file.path(), 0);
  random_history(model, store, 1);
}

TEST_F(HostStoreTest, ASecondStoreReadsNothingThatTheFirstKept) {
  const RandomExperts model({});
  KeptCopy kept;
  EXPECT_EQ(HostStore(model.layers, HostMode::kPinned, *backend, {}, nullptr, &kept).mode(), HostMode::kPinned);
  for (const File& file : model.files) std::filesystem::resize_file(file.path(), 0);
  HostStore store(model.layers, HostMode::kPinned, *backend, {}, nullptr, &kept);
  random_history(model, store, 1);
}

TEST_F(HostStoreTest, TheLeastBudgetIsAnExpertForTheCpuAndOneForAGpu) {
  const RandomExperts model({.layers = 2, .experts = 2, .matrix_bytes = 2 * kMiB});
  const uint64_t least = HostStore::least_cache_bytes(model.layers);
  EXPECT_LT(least, 2 * (model.layers.back().expert_bytes() + 24 * kKiB));
  EXPECT_THAT([&] { HostStore(model.layers, HostMode::kCached, *backend, {least - 1}); },
              test::FailsWith(Fault::kDoesNotFit, "too small"));
  HostStore store(model.layers, HostMode::kCached, *backend, {least});
  model.route(store, 1, {1, 0});
  model.copy(store, 1, {1, 0});
  EXPECT_EQ(store.disk_reads(), 4U);
}

TEST_F(HostStoreTest, AScanOverTheLayersHitsAllThatIsKept) {
  const RandomExperts model({});
  HostStore store = cache_of(model, 4);
  EXPECT_EQ(pass(model, store, run_of(0, 6)), 4 * 6U);
  for (int token = 0; token < 5; ++token) EXPECT_EQ(pass(model, store, run_of(0, 6)), 4 * 2U);
}

TEST_F(HostStoreTest, SweepsHitAllThatIsKeptAndLeaveItThere) {
  const RandomExperts model({});
  HostStore store = cache_of(model, 4);
  pass(model, store, run_of(9, 4));
  for (int chunk = 0; chunk < 5; ++chunk) EXPECT_EQ(pass(model, store, run_of(0, 16)), 4 * 12U);
  EXPECT_EQ(pass(model, store, run_of(9, 4)), 0U);
}

TEST_F(HostStoreTest, ASweepInPartsLeavesTheFavourites) {
  const RandomExperts model({});
  HostStore store = cache_of(model, 4);
  for (int token = 0; token < 3; ++token) pass(model, store, run_of(0, 4));
  for (int first = 0; first < 16; first += 2) pass(model, store, run_of(first, 2));
  EXPECT_EQ(pass(model, store, run_of(0, 4)), 0U);
}

TEST_F(HostStoreTest, APromptLeavesItsFavourites) {
  const RandomExperts model({});
  HostStore store = cache_of(model, 2);
  std::vector<int32_t> routes = run_of(0, 16);
  routes.insert(routes.end(), {7, 13, 13});
  pass(model, store, routes);
  EXPECT_EQ(pass(model, store, {7, 13}), 0U);
}

TEST_F(HostStoreTest, FollowsLocalityAsItMoves) {
  const RandomExperts model({});
  HostStore store = cache_of(model, 4);
  std::mt19937 random(1);
  for (const int first : {0, 8, 4}) {
    const auto token = [&] { return pass(model, store, {first + int(random() % 2), first + 2 + int(random() % 2)}); };
    for (int i = 0; i < 40; ++i) token();
    for (int i = 0; i < 20; ++i) EXPECT_EQ(token(), 0U);
  }
}

TEST_F(HostStoreTest, CopyingOutReadsWhatIsAbsentAndKeepsNoneOfIt) {
  const RandomExperts model({});
  HostStore store = cache_of(model, 2);
  model.route(store, 0, {0, 1});
  for (int i = 0; i < 5; ++i) model.copy(store, 0, {5, 1, 6});
  model.route(store, 0, {0, 1});
  EXPECT_EQ(store.disk_reads(), 2 + 5 * 2U);
}

TEST_F(HostStoreTest, CopyingOutDoesNotWaitForComputing) {
  const RandomExperts model({});
  HostStore store = cache_of(model, 2);
  model.route(store, 0, {0});
  model.route(store, 0, run_of(0, 8), [&] { std::jthread([&] { model.copy(store, 0, run_of(0, 16)); }); });
}

TEST_F(HostStoreTest, CopyingOutRacesWithEviction) {
  const RandomExperts model({.layers = 1, .experts = 6, .matrix_bytes = 50'000});
  HostStore store = cache_of(model, 2);
  const std::jthread copier([&](const std::stop_token& stop) {
    for (std::mt19937 random(1); !stop.stop_requested();) model.copy(store, 0, draw(random, 4, 0, 5));
  });
  for (int step = 0; step < 300; ++step) model.route(store, 0, {step % 6});
}

TEST_F(HostStoreTest, ATruncatedFileIsNamedAndLeavesNoWrongBytes) {
  for (const bool direct : {true, false}) {
    const RandomExperts model({.direct = direct});
    HostStore store = cache_of(model, 8);
    const File& file = model.files[1];
    const auto all = run_of(0, 16);
    for (const uint64_t size : {file.size() - 1, uint64_t{0}}) {
      std::filesystem::resize_file(file.path(), size);
      const auto names_it = test::IsRefused("second.gguf", "truncated");
      EXPECT_THAT([&] { model.route(store, 3, all); }, names_it);
      EXPECT_THAT([&] { model.copy(store, 3, all); }, names_it);
      EXPECT_THAT([&] { HostStore(model.layers, HostMode::kPinned, *backend); }, names_it);
      model.restore();
      model.copy(store, 3, all);
      model.route(store, 3, all);
    }
  }
}

TEST_F(HostStoreTest, TheCacheLeavesNothingInThePageCache) {
  for (const bool direct : {true, false}) {
    const RandomExperts model({.direct = direct});
    if (!std::ranges::all_of(model.files, test::evict)) GTEST_SKIP() << "the temporary folder is in memory";
    HostStore store = cache_of(model, 0);
    pass(model, store, run_of(0, 16));
    model.copy(store, 0, {3});
    for (const File& file : model.files) {
      for (uint64_t at = 0; at < file.size(); at += 4 * kKiB) ASSERT_FALSE(file.seems_cached(at, 1)) << at;
    }
  }
}

}  // namespace
}  // namespace moraine::host_store_test
