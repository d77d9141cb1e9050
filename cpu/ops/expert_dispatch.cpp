#include "cpu/ops/expert_dispatch.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "core/step_record.h"
#include "cpu/address.h"

namespace moraine::cpu {

// Counts each expert's routes, and gives cached and streamed experts their addresses. The other routed experts of the
// host are the misses. Those with the most tokens are fetched, for as long as staging has room and PCIe would finish
// before the CPU. cuda/ops/expert_dispatch.cu makes the same choice in parallel.
void dispatch_experts(const ExpertDispatch& dispatch, Routes routes, int rows) {
  std::vector<int> tokens(dispatch.count);
  std::fill_n(dispatch.heat, dispatch.count, 0.0F);
  for (int route = 0; route < rows * routes.per_token; ++route) {
    const int expert = routes.experts[route];
    if (expert < 0) continue;
    ++tokens[expert];
    dispatch.heat[expert] += std::exp2(dispatch.log_heat(rows - 1 - route / routes.per_token));
  }

  DispatchReport report{};
  std::vector<int> misses;
  int missed_tokens = 0;
  for (int expert = 0; expert < dispatch.count; ++expert) {
    const int32_t home = std::atomic_ref(const_cast<int32_t&>(dispatch.homes[expert])).load(std::memory_order_acquire);
    dispatch.addresses[expert] = {};
    if (home >= 0) {
      dispatch.addresses[expert] = dispatch.cache.at(home);
      report.hits += tokens[expert];
    } else if (home == ExpertDispatch::kHost && dispatch.streamed != nullptr &&
               dispatch.streamed[expert].gate != nullptr) {
      dispatch.addresses[expert] = dispatch.streamed[expert];
      report.linked += tokens[expert];
    } else if (home == ExpertDispatch::kHost && tokens[expert] > 0 && dispatch.costs != nullptr) {
      misses.push_back(expert);
      missed_tokens += tokens[expert];
    }
  }

  std::ranges::sort(misses, {}, [&](int expert) { return std::pair(-tokens[expert], expert); });
  for (const int expert : misses) {
    const int rank = report.fetches;
    if (rank == 2 * dispatch.piece) break;  // Staging is full.
    const int cpu_experts = static_cast<int>(misses.size()) - rank;
    const int cpu_tokens = missed_tokens - report.linked;
    if (!dispatch.costs->link_takes(rank + 1, report.linked + tokens[expert], cpu_experts, cpu_tokens)) break;
    dispatch.addresses[expert] = dispatch.staged(rank);
    dispatch.fetches[report.fetches++] = expert;
    report.linked += tokens[expert];
  }
  report.dispatched_at = report.fetched_at = host_time();
  *dispatch.report = report;
}

void fetch_experts(const ExpertDispatch& dispatch, const ExpertAddress* sources) {
  for (int rank = 0; rank < dispatch.report->fetches; ++rank) {
    const ExpertSlots& slots = dispatch.staging_of(rank);
    const ExpertAddress& source = sources[dispatch.fetches[rank]];
    int part = 0;
    for (const std::byte* from : {source.gate, source.up, source.down}) {
      std::memcpy(untagged(slots.matrix(rank % dispatch.piece, part)), from, slots.bytes[part]);
      ++part;
    }
  }
  dispatch.report->fetched_at = host_time();
}

}  // namespace moraine::cpu
