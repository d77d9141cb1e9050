#include <algorithm>
#include <numeric>

#include "tests/ops/harness.h"

namespace moraine::test::expert_dispatch_test {
namespace {

using testing::ElementsAre;

// One layer, of which the device caches every fourth expert and another GPU the one after that.
class Dispatching : public OpTest {
 protected:
  static constexpr int kPerToken = 2;
  static constexpr size_t kBytes[3] = {48, 32, 600'016};  // the last takes the grid more than one round

  struct Result {
    std::vector<int> ranks;  // by expert: its place in the staging memory, or -1
    std::vector<int32_t> fetches;
    std::vector<float> heat;
    DispatchReport report;
  };

  static int32_t home(int expert) {
    return expert % 4 == 0 ? expert / 4 : expert % 4 == 1 ? ExpertDispatch::kElsewhere : ExpertDispatch::kHost;
  }

  static std::byte content(int expert, int part, size_t at) {
    return static_cast<std::byte>(expert * 3 + part + at / 16);
  }

  // `settings` gives count, piece and fading. `streamed` experts get the staging memory's ranks in turn.
  // Checks the cached addresses and what was fetched.
  Result run(ExpertDispatch settings, const std::vector<int32_t>& picks, std::optional<MissCosts> costs,
             bool copies = false, const std::vector<int>& streamed = {}) {
    ExpertDispatch dispatch = settings;
    std::vector<int32_t> homes(dispatch.count);
    for (int expert = 0; expert < dispatch.count; ++expert) homes[expert] = home(expert);
    std::vector<Array<std::byte>> staging;
    for (ExpertSlots& half : dispatch.staging) {
      for (int part = 0; part < 3; ++part) {
        half.bytes[part] = copies ? kBytes[part] : 16;
        staging.push_back(on_device(std::vector<std::byte>(dispatch.piece * round_up<size_t>(half.bytes[part], 32))));
        half.starts[part] = staging.back().data();
      }
    }
    const Array cache = on_device(std::vector<std::byte>(32 * dispatch.count));
    dispatch.cache = {{cache.data(), cache.data(), cache.data()}, {32, 32, 32}};
    const Array on_homes = on_device(homes), on_picks = on_device(picks);
    const Array on_costs = on_device<MissCosts>({costs.value_or(MissCosts{})});
    const Array addresses = on_device(std::vector<ExpertAddress>(dispatch.count, {cache.data()}));
    const Array fetches = on_device(std::vector<int32_t>(dispatch.count));
    const Array heat = poisoned(dispatch.count);
    const Array report = on_device<DispatchReport>({{9, 9, 9, 9, ~0ULL}});
    std::vector<ExpertAddress> arrivals(dispatch.count);
    for (int rank = 0; const int expert : streamed) arrivals[expert] = dispatch.staged(rank++);
    const Array on_arrivals = on_device(arrivals);
    dispatch.streamed = streamed.empty() ? nullptr : on_arrivals.data();
    dispatch.homes = on_homes.data();
    dispatch.costs = costs ? on_costs.data() : nullptr;
    dispatch.addresses = addresses.data();
    dispatch.fetches = fetches.data();
    dispatch.heat = heat.data();
    dispatch.report = report.data();
    backend().run(ops::DispatchExperts{
        dispatch, {on_picks.data(), nullptr, kPerToken}, static_cast<int>(picks.size()) / kPerToken});
    if (copies) fetch(dispatch);

    Result result{std::vector(dispatch.count, -1), fetches.read(), heat.read(), report.read()[0]};
    result.fetches.resize(result.report.fetches);
    const std::vector<ExpertAddress> table = addresses.read();
    for (int expert = 0; expert < dispatch.count; ++expert) {
      for (int rank = 0; rank < 2 * dispatch.piece; ++rank) {
        if (table[expert].down == dispatch.staged(rank).down) result.ranks[expert] = rank;
      }
      if (result.ranks[expert] >= 0) continue;
      EXPECT_EQ(table[expert].gate, home(expert) >= 0 ? dispatch.cache.at(home(expert)).gate : nullptr) << expert;
    }
    for (int piece = 0; copies && piece < 3 * result.report.fetches; ++piece) {
      const int rank = piece / 3, part = piece % 3;
      const std::vector<std::byte> bytes = staging[rank / dispatch.piece * 3 + part].read();
      const size_t start = rank % dispatch.piece * round_up<size_t>(kBytes[part], 32);
      size_t wrong = 0;
      for (size_t at = 0; at < kBytes[part]; ++at)
        wrong += bytes[start + at] != content(result.fetches[rank], part, at);
      EXPECT_EQ(wrong, 0U) << "rank " << rank << ", part " << part;
    }
    return result;
  }

  void fetch(const ExpertDispatch& dispatch) {
    const Buffer host = backend().allocate_mapped(dispatch.count * (kBytes[0] + kBytes[1] + kBytes[2]));
    std::vector<ExpertAddress> sources;
    std::byte* next = host.get();
    for (int expert = 0; expert < dispatch.count; ++expert) {
      sources.push_back({next, next + kBytes[0], next + kBytes[0] + kBytes[1]});
      for (int part = 0; part < 3; ++part) {
        for (size_t at = 0; at < kBytes[part]; ++at) *next++ = content(expert, part, at);
      }
    }
    const Array table = on_device(sources);
    backend().run(ops::FetchExperts{dispatch, table.data()});
    backend().synchronize();
  }
};
MORAINE_OP_SUITE(Dispatching);

// Expert 7 has three tokens, 2 and 6 have two, and 3 has one.
const std::vector<int32_t> kPicks = {7, 2, 7, 6, 7, 0, 2, 6, 3, 1, 4, 0, -1, -1};

TEST_P(Dispatching, TheLinkTakesTheBusiestMissesUntilBothSidesEndTogether) {
  const Result result = run({.count = 8, .piece = 1}, kPicks, MissCosts{0, 2, 0, 1, 2}, true);
  EXPECT_THAT(result.fetches, ElementsAre(7, 2));
  EXPECT_THAT(result.ranks, ElementsAre(-1, -1, 1, -1, -1, -1, -1, 0));
  EXPECT_THAT(result.heat, ElementsAre(2, 1, 2, 1, 1, 0, 2, 3));
  EXPECT_EQ(result.report.hits, 3);
  EXPECT_EQ(result.report.linked, 5);
  EXPECT_GT(result.report.fetched_at, result.report.dispatched_at);
  EXPECT_LT(result.report.fetched_at - result.report.dispatched_at, 300e9);
}

TEST_P(Dispatching, CostsAndRoomBoundTheLinksShare) {
  const auto fetches = [&](int piece, std::optional<MissCosts> costs) {
    return run({.count = 8, .piece = piece}, kPicks, costs).fetches;
  };
  EXPECT_THAT(fetches(4, MissCosts{0, 0.1F, 0, 1, 0}), ElementsAre(7, 2, 6, 3));
  EXPECT_THAT(fetches(1, MissCosts{0, 0.1F, 0, 1, 0}), ElementsAre(7, 2));
  EXPECT_THAT(fetches(4, MissCosts{0, 0.1F, 1, 1, 0}), ElementsAre(7));
  EXPECT_THAT(fetches(4, MissCosts{0, 5, 0, 1, 0}), ElementsAre());
  EXPECT_THAT(fetches(4, MissCosts{2.5F, 0.1F, 0, 1, 0}), ElementsAre(7, 2));
  EXPECT_THAT(fetches(4, std::nullopt), ElementsAre());
}

TEST_P(Dispatching, StreamedExpertsAreFoundWhereTheHostPutsThem) {
  const Result result = run({.count = 12, .piece = 2}, kPicks, std::nullopt, false, {2, 3, 6, 7, 10});
  EXPECT_THAT(result.ranks, ElementsAre(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 0, -1));
  EXPECT_EQ(result.report.linked, 8);
  EXPECT_EQ(result.report.fetches, 0);
}

TEST_P(Dispatching, NoOtherSplitOfARandomLayerEndsSooner) {
  for (const auto& [count, rows] : {std::pair{5, 1}, {33, 40}, {128, 300}, {1024, 77}}) {
    std::vector<int32_t> picks(rows * kPerToken);
    std::vector<int> tokens(count);
    std::vector<Near> heat(count, {0, 1e-4});
    for (size_t i = 0; i < picks.size(); ++i) {
      picks[i] = static_cast<int32_t>(std::min(random() % count, random() % count));
      tokens[picks[i]] += static_cast<int>(home(picks[i]) == ExpertDispatch::kHost);
      const int rows_after = rows - 1 - static_cast<int>(i) / kPerToken;
      heat[picks[i]].value += std::exp2(-0.0625 * rows_after);
    }
    const MissCosts costs{0, 2, 0.125F, 1, 0.5F};
    const Result result = run({.count = count, .piece = count, .fading = 0.0625F}, picks, costs);
    EXPECT_TRUE(all_near(result.heat, heat));

    std::vector<int> busiest = tokens;
    std::erase(busiest, 0);
    std::ranges::sort(busiest, std::greater());
    const auto seconds = [&](int taken) {
      double link = 0, cpu = 0;
      for (int i = 0; i < std::ssize(busiest); ++i) {
        (i < taken ? link : cpu) += i < taken ? 2 + 0.125 * busiest[i] : 1 + 0.5 * (busiest[i] - 1);
      }
      return std::max(link, cpu);
    };
    for (int taken = 0; taken <= std::ssize(busiest); ++taken)
      EXPECT_LE(seconds(result.report.fetches), seconds(taken));
    for (int rank = 0; rank < result.report.fetches; ++rank) {
      EXPECT_EQ(tokens[result.fetches[rank]], busiest[rank]);
      EXPECT_EQ(result.ranks[result.fetches[rank]], rank);
    }
  }
}

}  // namespace
}  // namespace moraine::test::expert_dispatch_test
