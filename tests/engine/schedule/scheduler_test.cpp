#include "engine/schedule/scheduler.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>
#include <set>

namespace moraine::scheduler_test {
namespace {

using testing::ElementsAre;

constexpr ScheduleLimits kLimits{
    .slots = 3, .blocks = 10, .block_tokens = 16, .rows = 100, .busy_rows = 20, .all_blocks = 100};

std::vector<int> chosen(std::vector<Demand> sequences) { return choose_running(sequences, kLimits).running; }
int running(std::vector<Demand> sequences) { return static_cast<int>(chosen(std::move(sequences)).size()); }
std::vector<int> share(std::vector<int> wanted) { return share_step(wanted, kLimits); }

TEST(SchedulerTest, StartsSequencesInOrderWhileThereIsRoom) {
  EXPECT_EQ(running({}), 0);
  EXPECT_THAT(chosen({{5}, {5}, {5}, {5}}), ElementsAre(0, 1, 2));
}

TEST(SchedulerTest, ShortSequencesPassOneThatWaitsForRoom) {
  EXPECT_THAT(chosen({{64, true}, {100}, {5}}), ElementsAre(0, 2));
  EXPECT_THAT(chosen({{1000, true}, {1000}, {5}, {33}, {5}, {5}}), ElementsAre(0, 2, 4));
}

TEST(SchedulerTest, NoSequenceIsKeptWaitingByAYoungerOne) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 5000; ++trial) {
    std::vector<Demand> sequences(1 + random() % 8);
    for (Demand& each : sequences) each = {1 + static_cast<int>(random() % (16 << random() % 5)), random() % 2 == 0};
    std::vector<int> older = chosen(sequences);
    sequences.pop_back();
    std::erase(older, std::ssize(sequences));
    ASSERT_EQ(older, chosen(sequences));
  }
}

TEST(SchedulerTest, PagesOutTheYoungestAndDoesNotTakeItStraightBack) {
  EXPECT_EQ(running({{80, true}, {80, true}}), 2);
  EXPECT_EQ(running({{81, true}, {80, true}}), 1);
  EXPECT_EQ(running({{80, true}, {80, false}}), 1);
}

TEST(SchedulerTest, ShortSequencesRunBesideOneThatSpills) {
  EXPECT_EQ(running({{1000}, {5}, {16}}), 3);
  EXPECT_EQ(running({{1000}, {20}, {16}}), 2);
  EXPECT_EQ(running({{1000}, {33}}), 1);
  EXPECT_EQ(running({{1590}, {5}}), 1);  // The slower tiers are full.
  EXPECT_EQ(running({{5, true}, {1000}}), 1);
}

TEST(SchedulerTest, ANewcomerTakesASlotFromTheClientThatHasMost) {
  const Demand choice{.length = 5, .running = true, .client = 1};
  EXPECT_THAT(chosen({choice, choice, choice, {.length = 5, .client = 2}}), ElementsAre(0, 3, 1));
  EXPECT_THAT(chosen({choice, choice, choice, {5}, {5}, {5}}), ElementsAre(0, 3, 4));
  // A client's only sequence is never put out.
  EXPECT_THAT(chosen({choice, {5, true, 2}, {5, true, 3}, {5, false, 4}}), ElementsAre(0, 1, 2));
}

TEST(SchedulerTest, OneThatCouldNotYieldIsNotDisplacedAgain) {
  EXPECT_EQ(running({{160, true}, {5}}), 2);
  EXPECT_EQ(running({{.length = 160, .running = true, .may_yield = false}, {5}}), 1);
}

TEST(SchedulerTest, SharedBlocksCountOnce) {
  const std::vector<Demand> agents(3, {.length = 7 * 16, .running = true});
  EXPECT_THAT(chosen(agents), ElementsAre(0));
  const Admission admission = choose_running(agents, kLimits, [](int, int) { return 6; });
  EXPECT_THAT(admission.running, ElementsAre(0, 1, 2));
  EXPECT_EQ(admission.others, 2);
}

// Each sequence is a random path in a tree of blocks, so that what the chosen ones hold can simply be counted.
TEST(SchedulerTest, TheChosenSequencesFitThePrimaryTier) {
  std::mt19937 random(11);
  const ScheduleLimits limits{.slots = 6, .blocks = 24, .block_tokens = 1, .all_blocks = 200};
  int spilled = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::vector<std::string> paths(1 + random() % 9);
    std::vector<Demand> sequences;
    for (std::string& path : paths) {
      for (size_t left = 1 + random() % (4 << random() % 4); left > 0; --left) path += random() % 8 == 0 ? 'b' : 'a';
      sequences.push_back({static_cast<int>(path.size()), random() % 2 == 0, random() % 4});
    }
    const Admission admission = choose_running(sequences, limits, [&](int one, int other) {
      return static_cast<int>(std::ranges::mismatch(paths[one], paths[other]).in1 - paths[one].begin());
    });
    std::set<std::string> others;
    for (const int i : std::span(admission.running).subspan(1)) {
      for (size_t size = 1; size <= paths[i].size(); ++size) others.insert(paths[i].substr(0, size));
    }
    if (sequences[0].length + admission.others > limits.blocks) {
      ++spilled;
      ASSERT_EQ(admission.others, std::ssize(others));
      ASSERT_LE(admission.others, limits.blocks / 4);
    } else {
      std::erase_if(others, [&](const std::string& block) { return paths[0].starts_with(block); });
      ASSERT_EQ(admission.others, std::ssize(others));
    }
  }
  EXPECT_GT(spilled, 100);
}

TEST(SchedulerTest, ASpilledSequenceAndTheOthersGetEqualTime) {
  Turns turns;
  std::array<double, 2> seconds{};
  for (int step = 0; step < 1000; ++step) {
    std::vector<int> granted = {64, 1, 0};
    turns.choose(granted, true);
    ASSERT_NE(granted[0] > 0, granted[1] > 0);
    const double took = granted[0] > 0 ? 1 : 0.02;
    turns.charge(took);
    seconds[granted[1]] += took;
  }
  EXPECT_NEAR(seconds[0], seconds[1], 1);

  std::vector<int> granted = {64, 0};
  turns.choose(granted, true);
  EXPECT_THAT(granted, ElementsAre(64, 0));
  granted = {64, 1};
  turns.choose(granted, false);
  EXPECT_THAT(granted, ElementsAre(64, 1));
}

TEST(SchedulerTest, PromptsShareAStepWithoutFreezingStreams) {
  EXPECT_THAT(share({500}), ElementsAre(100));
  EXPECT_THAT(share({500, 10, 0}), ElementsAre(90, 10, 0));
  EXPECT_THAT(share({500, 1, 500}), ElementsAre(10, 1, 10));
}

TEST(SchedulerTest, LongPromptsShareAPassUnlessOneWouldFitAStep) {
  const ScheduleLimits limits{.slots = 4, .rows = 1000, .busy_rows = 100, .pass_rows = 8000};
  EXPECT_EQ(share_pass(std::vector{1, 9000, 100}, limits), (std::vector{0, 8000, 0}));
  EXPECT_EQ(share_pass(std::vector{9000, 3000}, limits), (std::vector{5000, 3000}));
  EXPECT_EQ(share_pass(std::vector{9000, 300}, limits), (std::vector{700, 300}));
}

TEST(SchedulerTest, EveryReadySequenceAdvancesWithinTheStepsLimit) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 5000; ++trial) {
    const int slots = 1 + static_cast<int>(random() % 40);
    const ScheduleLimits limits{slots, 0, 16, slots + static_cast<int>(random() % 200),
                                1 + static_cast<int>(random() % 50)};
    std::vector<int> wanted(random() % (slots + 1));
    for (int& count : wanted) count = static_cast<int>(random() % 2 == 0 ? random() % 3 : random() % 1000);
    const std::vector<int> granted = share_step(wanted, limits);
    ASSERT_LE(std::reduce(granted.begin(), granted.end()), limits.rows);
    for (size_t i = 0; i < wanted.size(); ++i) {
      ASSERT_LE(granted[i], wanted[i]);
      ASSERT_EQ(granted[i] > 0, wanted[i] > 0);
    }
  }
}

}  // namespace
}  // namespace moraine::scheduler_test
