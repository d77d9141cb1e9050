#include "experts/host/host_cache_policy.h"

#include <algorithm>
#include <utility>

namespace moraine {
namespace {

constexpr float kDecay = 0.9576F;     // at each visit, so a use counts half after 16
constexpr float kForgotten = 1e-20F;  // keeps scores clear of denormals, which are slow

}  // namespace

HostCachePolicy::HostCachePolicy(int experts, int slots, int paged) : experts_(experts), slots_(slots + paged) {
  for (int i = 0; i < paged; ++i) {
    filled({experts - paged + i, slots + i});
    lend(experts - paged + i);  // for good
  }
}

void HostCachePolicy::visit(std::span<const int32_t> routes, Visit& visit) {
  score(routes);
  visit.hits.clear();
  visit.misses.clear();
  visit.admitted = 0;
  for (int e = 0; std::cmp_less(e, experts_.size()); ++e) {
    const Expert& expert = experts_[e];
    if (expert.routes > 0) (expert.slot == kNoSlot ? visit.misses : visit.hits).push_back({e, expert.slot});
  }
  if (!visit.misses.empty()) admit(visit);
}

void HostCachePolicy::filled(Place place) {
  slots_[place.slot].expert = place.expert;
  experts_[place.expert].slot = place.slot;
}

int HostCachePolicy::lend(int expert) {
  const int slot = experts_[expert].slot;
  if (slot != kNoSlot) ++slots_[slot].loans;
  return slot;
}

// A visit is worth one use to the expert with the most routes and a share of one to the others. So a prefill chunk
// shows its favourites, but however long it is, it weighs no more than one decoded token.
void HostCachePolicy::score(std::span<const int32_t> routes) {
  for (Expert& expert : experts_) expert.routes = 0;
  int most = 0;
  for (const int32_t expert : routes) {
    if (expert >= 0) most = std::max(most, ++experts_[expert].routes);
  }
  if (most == 0) return;
  for (Expert& expert : experts_) {
    expert.score = std::max(expert.score * kDecay, kForgotten) + static_cast<float>(expert.routes) / most;
  }
}

// Gives the highest-scoring misses the slots of the lowest-scoring idle experts, for as long as that is a gain.
void HostCachePolicy::admit(Visit& visit) {
  spare_.clear();
  for (int s = 0; std::cmp_less(s, slots_.size()); ++s) {
    const auto [expert, loans] = slots_[s];
    if (expert == kNoExpert || (loans == 0 && experts_[expert].routes == 0)) spare_.push_back(s);
  }
  const auto worth = [&](int expert) { return expert == kNoExpert ? 0 : experts_[expert].score; };
  const size_t pairs = std::min(spare_.size(), visit.misses.size());
  std::ranges::partial_sort(spare_, spare_.begin() + pairs, {}, [&](int slot) { return worth(slots_[slot].expert); });
  std::ranges::sort(visit.misses, {}, [&](Place miss) { return std::pair(-worth(miss.expert), miss.expert); });

  for (size_t& i = visit.admitted; i < pairs; ++i) {
    int& holder = slots_[spare_[i]].expert;
    if (worth(visit.misses[i].expert) <= worth(holder)) break;
    if (holder != kNoExpert) experts_[std::exchange(holder, kNoExpert)].slot = kNoSlot;
    visit.misses[i].slot = spare_[i];
  }
}

}  // namespace moraine
