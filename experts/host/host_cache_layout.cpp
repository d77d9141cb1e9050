#include "experts/host/host_cache_layout.h"

#include <algorithm>

#include "core/units.h"

namespace moraine {
namespace {

// Transit and bounce slots beyond the first of each: enough reads in flight for any disk. They take at most a quarter
// of the budget.
constexpr uint64_t kMoreTransit = 31, kMoreBounce = 31;
// Large experts need fewer, since a ring only has to keep the disk busy.
constexpr uint64_t kTransitBytes = 384 * kMiB, kBounceBytes = 192 * kMiB;

}  // namespace

HostCacheLayout::HostCacheLayout(std::span<const ExpertLayer> layers, uint64_t budget) : kept(layers.size()) {
  uint64_t all = 0;
  for (size_t l = 0; l < layers.size(); ++l) {
    for (const uint64_t bytes : layers[l].matrix_bytes) kept[l].each += matrix_room(bytes);
    transit.each = std::max(transit.each, kept[l].each);
    all += layers[l].shape.count * kept[l].each;
  }
  if (all == 0) return;
  bounce.each = transit.each;

  uint64_t rest = budget - std::min(budget, transit.each + bounce.each);
  const uint64_t more_transit = std::clamp<uint64_t>(kTransitBytes / transit.each, 1, kMoreTransit);
  const uint64_t more_bounce = std::clamp<uint64_t>(kBounceBytes / bounce.each, 1, kMoreBounce);
  const uint64_t wanted = more_transit * transit.each + more_bounce * bounce.each, given = std::min(wanted, rest / 4);
  transit.count = 1 + more_transit * given / wanted;
  bounce.count = 1 + more_bounce * given / wanted;
  rest = std::min(rest - given, all);

  // Each layer keeps the same share of its experts, and what rounding leaves gives the first layers one more.
  const uint64_t shared = rest;
  for (size_t l = 0; l < layers.size(); ++l) {
    kept[l].count = layers[l].shape.count * shared / all;
    rest -= kept[l].bytes();
  }
  for (size_t l = 0; l < layers.size() && kept[l].each <= rest; ++l) {
    ++kept[l].count;
    rest -= kept[l].each;
  }
}

uint64_t HostCacheLayout::bytes() const {
  uint64_t total = transit.bytes() + bounce.bytes();
  for (const Slots& slots : kept) total += slots.bytes();
  return total;
}

}  // namespace moraine
