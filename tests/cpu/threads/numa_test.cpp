// Placement on made-up topologies, which any machine can run.

#include "cpu/threads/numa.h"

#include <gmock/gmock.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <numeric>
#include <thread>

#include "cpu/ops/expert_runner.h"
#include "io/probe/processors.h"
#include "tests/support/denied_calls.h"
#include "tests/support/random_weights.h"

namespace moraine::cpu::numa_test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

const size_t kPage = getpagesize();
constexpr size_t kHugePage = 2 << 20;

// Nodes of these sizes, whose processors no machine has: binding to them is refused.
std::vector<Cpus> made_up(std::initializer_list<int> sizes) {
  std::vector<Cpus> nodes;
  int next = 100000;
  for (const int size : sizes) {
    Cpus& cpus = nodes.emplace_back(size);
    std::iota(cpus.begin(), cpus.end(), std::exchange(next, next + size));
  }
  return nodes;
}

std::vector<int> borders(const Topology& topology, int rows) {
  std::vector<int> found;
  for (int node = 0; node <= topology.nodes(); ++node) found.push_back(topology.first_row(node, rows));
  return found;
}

TEST(TopologyTest, OneNodeBindsNobodyUnasked) {
  for (const auto& nodes : {made_up({}), made_up({8})}) {
    const Topology topology(3, {5}, nodes);
    EXPECT_THAT(borders(topology, 100), ElementsAre(0, 100));
    EXPECT_THAT(topology.affinity(0), ElementsAre(5));
    EXPECT_THAT(topology.affinity(2), IsEmpty());
  }
}

TEST(TopologyTest, SharesFollowTheMembers) {
  // The second node has no member, and processor 9 has no node.
  const Topology topology(4, {4, 0, 9, 2}, {{0, 2}, {1, 3}, {4, 5}});
  EXPECT_THAT(borders(topology, 768), ElementsAre(0, 576, 768));
  EXPECT_THAT((std::array{topology.home(0), topology.home(1), topology.home(2)}), ElementsAre(1, 0, 0));
  EXPECT_THAT(topology.cpus(1), ElementsAre(4, 5));
  EXPECT_THAT(topology.affinity(0), ElementsAre(4));
}

TEST(TopologyTest, UnboundMembersAreDealtToNodes) {
  const auto nodes = made_up({12, 4});
  const Topology topology(8, {}, nodes);
  EXPECT_THAT(borders(topology, 2048), ElementsAre(0, 1536, 2048));
  for (int member = 0; member < 8; ++member) EXPECT_EQ(topology.affinity(member), nodes[topology.home(member)]);
  EXPECT_EQ(Topology(2, {}, made_up({4, 4, 4, 4})).nodes(), 2);
}

TEST(TopologyTest, RangesCoverEachRowOnceWithinItsShare) {
  for (const auto& nodes : {made_up({7}), made_up({4, 4}), made_up({5, 1, 2}), made_up({1, 1, 1, 1, 1, 1, 1, 1})}) {
    const Topology topology(8, {}, nodes);
    for (const auto& [rows, step] : {std::pair{8, 32}, {40, 16}, {768, 32}, {768, 448}, {2880, 96}}) {
      const RowRanges ranges(topology, 3, rows, step);
      std::vector<int> visits(3 * rows);
      int index = 0;
      for (int node = 0; node < topology.nodes(); ++node) {
        for (int i = 0; i < ranges.size(node); ++i) {
          const auto [matrix, first, count] = ranges[index++];
          ASSERT_GE(first, topology.first_row(node, rows));
          ASSERT_LE(first + count, topology.first_row(node + 1, rows));
          EXPECT_TRUE(count > 0 && count <= step && first % std::min(step, 32) == 0);
          for (int row = first; row < first + count; ++row) ++visits[matrix * rows + row];
        }
      }
      EXPECT_EQ(index, ranges.size());
      EXPECT_THAT(visits, Each(1));
    }
  }
}

TEST(TopologyTest, TheProbeGroupsProcessorsByTheirNearestNode) {
  // Each package has a second node, of memory only.
  setenv("HWLOC_SYNTHETIC", "package:2 [numa] [numa] core:2 pu:2", 1);
  const Processors processors = probe_processors();
  unsetenv("HWLOC_SYNTHETIC");
  EXPECT_THAT(processors.nodes, ElementsAre(ElementsAre(0, 2, 1, 3), ElementsAre(4, 6, 5, 7)));
}

TEST(TeamOnNodesTest, MembersDoTheirOwnRangesThenTheirNodesThenTheRest) {
  Team team(4, {}, made_up({2, 2}));  // Members 0 and 2 share a node.
  // All begin before any goes on, and then the workers stall while the caller does what is left.
  std::atomic<int> begun = 0, done = 0;
  std::array<std::vector<int>, 4> taken;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  team.run(RowRanges(team.topology(), 1, 12 * 32, 32), [&](const RowRange& range, int member) {
    if (taken[member].empty()) ++begun;
    taken[member].push_back(range.first / 32);
    while ((begun < 4 || (member > 0 && done < 9)) && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
    ++done;
  });
  EXPECT_THAT(taken,
              ElementsAre(ElementsAre(0, 1, 2, 4, 5, 7, 8, 10, 11), ElementsAre(6), ElementsAre(3), ElementsAre(9)));
}

TEST(TeamOnNodesTest, JobsOfEveryKindDoEachItemOnce) {
  Team team(4, {}, made_up({2, 1, 1}));
  for (int job = 0; job < 3000; ++job) {
    std::vector<int> visits(1 + job % 11);
    const auto count = static_cast<int>(visits.size());
    if (job % 3 == 0) {
      team.run(count, [&](int item, int) { ++visits[item]; });
    } else if (job % 3 == 1) {
      team.deal(count, [&](int item, int) { ++visits[item]; });
    } else {
      team.run(RowRanges(team.topology(), 1, 32 * count, 32), [&](RowRange range, int) { ++visits[range.first / 32]; });
    }
    ASSERT_THAT(visits, Each(1));
  }
}

TEST(TeamOnNodesTest, ExpertsGiveTheSameBitsOnAnyTopology) {
  constexpr int kWidth = 512, kHidden = 352, kExperts = 3, kPerToken = 2;
  std::mt19937 random(3);
  std::vector<std::vector<std::byte>> weights;
  const auto matrix = [&](DType type) {
    return weights.emplace_back(test::random_weights(type, kWidth * kHidden, random)).data();
  };
  std::vector<ExpertAddress> addresses(kExperts);
  for (ExpertAddress& at : addresses) at = {matrix(DType::kQ4_K), matrix(DType::kQ6_K), matrix(DType::kQ8_0)};
  const ExpertTable table{addresses.data(), kExperts, kWidth, kHidden, DType::kQ4_K, DType::kQ6_K, DType::kQ8_0};

  for (const int tokens : {1, 25}) {
    std::vector<float> x = test::random_floats(tokens * kWidth, random);
    std::vector<float> shares = test::random_floats(tokens * kPerToken, random);
    std::vector<int32_t> chosen(shares.size());
    for (int i = 0; i < std::ssize(chosen); ++i) chosen[i] = i % kExperts;
    const auto run_on = [&](int members, const std::vector<Cpus>& nodes) {
      Team team(members, {}, nodes);
      ExpertRunner runner(team, select_kernels("auto"),
                          {.rows = tokens, .width = kWidth, .experts_per_token = kPerToken, .expert_hidden = kHidden});
      std::vector<float> out(x.size());
      runner.run({out.data(), tokens, kWidth}, {x.data(), tokens, kWidth}, {chosen.data(), shares.data(), kPerToken},
                 table);
      return out;
    };
    const std::vector<float> alone = run_on(1, {});
    EXPECT_THAT(alone, Each(testing::Ne(0)));
    EXPECT_EQ(run_on(2, made_up({1, 1})), alone);
    EXPECT_EQ(run_on(4, made_up({1, 2, 1})), alone);
  }
}

// Matrices end to end, starting part of the way into a page, as a tensor of a file does.
struct Stack {
  Stack(int count, int rows, int cols) : bytes(round_up(1056 + count * bytes_of(DType::kQ4_K, rows * cols), kPage)) {
    for (int i = 0; i < count; ++i) {
      matrices.push_back({&memory[1056 + i * bytes_of(DType::kQ4_K, rows * cols)], DType::kQ4_K, rows, cols});
    }
  }

  size_t committed_pages() const {
    std::vector<unsigned char> resident(bytes / kPage);
    mincore(memory.get(), bytes, resident.data());
    return std::ranges::count(resident, 1);
  }

  bool spread(const Topology& topology) const { return spread_rows(topology, {memory.get(), bytes}, matrices); }

  size_t bytes;
  Buffer memory = allocate_pages(bytes);
  std::vector<Matrix> matrices;
};

// The share of rows that start in a page of their own node. Also checks that runs are whole pages and never overlap.
double local_share(const Topology& topology, const Stack& stack, size_t page) {
  const PagePlan plan = plan_pages(topology, stack.matrices);
  EXPECT_EQ(plan.huge, page == kHugePage);
  std::map<uintptr_t, int> owners;
  for (int node = 0; node < topology.nodes(); ++node) {
    for (const auto& [begin, end] : plan.runs[node]) {
      EXPECT_EQ((begin | end) % page, 0);
      for (uintptr_t at = begin; at < end; at += page) EXPECT_TRUE(owners.emplace(at / page, node).second);
    }
  }
  double local = 0;
  for (const Matrix& matrix : stack.matrices) {
    for (int row = 0, node = 0; row < matrix.rows; ++row) {
      while (row >= topology.first_row(node + 1, matrix.rows)) ++node;
      const auto owner = owners.find(reinterpret_cast<uintptr_t>(matrix.data + row * matrix.row_bytes()) / page);
      if (owner != owners.end() && owner->second == node) local += 1.0 / matrix.rows;
    }
  }
  return local / static_cast<double>(stack.matrices.size());
}

TEST(PagePlanTest, SmallMatricesGiveUpHugePagesToBeLocal) {
  if (kPage != 4096) GTEST_SKIP() << "these shares are for pages of 4 KiB";
  EXPECT_GT(local_share({2, {}, made_up({1, 1})}, {16, 768, 2048}, kPage), 0.99);
  EXPECT_GT(local_share({8, {}, made_up({3, 1, 2, 2})}, {16, 2048, 768}, kPage), 0.98);
}

TEST(PagePlanTest, LargeMatricesKeepHugePages) {
  const Stack mixtral(8, 14336, 4096);
  EXPECT_GT(local_share({2, {}, made_up({1, 1})}, mixtral, kHugePage), 0.94);
  EXPECT_GT(local_share({8, {}, made_up({1, 1, 1, 1, 1, 1, 1, 1})}, mixtral, kPage), 0.99);
}

TEST(SpreadRowsTest, LeavesOneNodeAlone) {
  const Stack stack(4, 768, 2048);
  EXPECT_FALSE(stack.spread({4, {}, made_up({4})}));
  EXPECT_EQ(stack.committed_pages(), 0);
}

TEST(SpreadRowsTest, CommitsThePagesAndRestoresTheThread) {
  const Cpus cpus = probe_processors().cpus;
  const Stack stack(40, 768, 2048);
  cpu_set_t before, after;
  sched_getaffinity(0, sizeof before, &before);
  EXPECT_TRUE(stack.spread({2, {}, {{cpus.front()}, {cpus.back()}}}));
  sched_getaffinity(0, sizeof after, &after);
  EXPECT_TRUE(CPU_EQUAL(&before, &after));
  // The last page holds too little to be planned. A huge page would have brought it in with the rest.
  EXPECT_EQ(stack.committed_pages(), stack.bytes / kPage - 1);
}

TEST(SpreadRowsTest, YieldsToThePolicyOfTheProcess) {
  std::thread([] {
    if (syscall(SYS_set_mempolicy, long{MPOL_LOCAL}, nullptr, 0L) != 0) GTEST_SKIP() << "no memory policy is allowed";
    const Stack stack(4, 768, 2048);
    EXPECT_FALSE(stack.spread({2, {}, made_up({1, 1})}));
    EXPECT_EQ(stack.committed_pages(), 0);
  }).join();
}

// In a child process that denies itself the calls, as a container would.
TEST(SpreadRowsDeathTest, NeedsNoPermissionForMemoryPolicies) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto spread_when_denied = [] {
    if (!test::deny_system_call(SYS_mbind, EPERM) || !test::deny_system_call(SYS_get_mempolicy, EPERM)) return 2;
    const Stack stack(4, 768, 2048);
    return stack.spread({2, {}, made_up({1, 1})}) && stack.committed_pages() == stack.bytes / kPage - 1 ? 0 : 1;
  };
  EXPECT_EXIT(_exit(spread_when_denied()), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace moraine::cpu::numa_test
