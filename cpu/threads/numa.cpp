#include "cpu/threads/numa.h"

#include <linux/mempolicy.h>
#include <oneapi/tbb/parallel_for.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace moraine::cpu {
namespace {

constexpr uintptr_t kHugePage = uintptr_t{2} << 20;

// 4 KiB on x86-64. On aarch64 it may also be 16 or 64.
uintptr_t small_page() { return getpagesize(); }

// Whether the process was given a NUMA memory policy, as by numactl. A process that may not ask cannot have set one.
bool has_memory_policy() {
  int mode = MPOL_DEFAULT;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0L, nullptr, 0L) == 0 && mode != MPOL_DEFAULT;
}

void touch_from(const Cpus& cpus, std::span<const PagePlan::Run> runs, std::span<std::byte> memory) {
  const ScopedBinding binding(cpus);
  const auto base = reinterpret_cast<uintptr_t>(memory.data());
  const uintptr_t page = small_page();
  for (const auto& [begin, end] : runs) {
    for (uintptr_t at = std::max(begin, base); at < std::min(end, base + memory.size()); at += page) {
      *static_cast<volatile std::byte*>(&memory[at - base]) = std::byte{0};
    }
  }
}

}  // namespace

void bind_thread(const Cpus& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
}

ScopedBinding::ScopedBinding(const Cpus& cpus)
    : bound_(!cpus.empty() && sched_getaffinity(0, sizeof before_, &before_) == 0) {
  if (bound_) bind_thread(cpus);
}

ScopedBinding::~ScopedBinding() {
  if (bound_) sched_setaffinity(0, sizeof before_, &before_);
}

PagePlan plan_pages(const Topology& topology, std::span<const Matrix> matrices) {
  // A border misplaces a quarter of a page on average, so shares of four huge pages are 94% local.
  const auto is_large = [&](const Matrix& matrix) { return matrix.bytes() >= 4 * kHugePage * topology.nodes(); };
  PagePlan plan{std::ranges::all_of(matrices, is_large), std::vector<std::vector<PagePlan::Run>>(topology.nodes())};
  const uintptr_t page = plan.huge ? kHugePage : small_page();
  for (const Matrix& matrix : matrices) {
    const auto border = [&](int node) {
      const std::byte* row = matrix.data + topology.first_row(node, matrix.rows) * matrix.row_bytes();
      return (reinterpret_cast<uintptr_t>(row) + page / 2) / page * page;
    };
    for (int node = 0; node < topology.nodes(); ++node) {
      if (border(node) < border(node + 1)) plan.runs[node].push_back({border(node), border(node + 1)});
    }
  }
  return plan;
}

// A page goes to the node of the thread that first touches it, or to another if that is full or outside the cpuset.
// Binding each run instead would take more mappings than a process may have, and a call that containers often deny.
bool spread_rows(const Topology& topology, std::span<std::byte> memory, std::span<const Matrix> matrices) {
  if (topology.nodes() == 1 || has_memory_policy()) return false;
  const PagePlan plan = plan_pages(topology, matrices);
  if (!plan.huge) madvise(memory.data(), memory.size(), MADV_NOHUGEPAGE);
  // The same policy as the default, but an explicit one keeps the kernel's NUMA balancer away. If it is refused, the
  // pages still start in the right place.
  syscall(SYS_mbind, memory.data(), memory.size(), long{MPOL_LOCAL}, nullptr, 0L, 0L);
  tbb::parallel_for(0, topology.nodes(), [&](int node) {
    const std::span runs = plan.runs[node];
    tbb::parallel_for(tbb::blocked_range<size_t>(0, runs.size(), 16), [&](const auto& some) {
      touch_from(topology.cpus(node), runs.subspan(some.begin(), some.size()), memory);
    });
  });
  return true;
}

}  // namespace moraine::cpu
