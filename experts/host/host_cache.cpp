#include "experts/host/host_cache.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "core/check.h"
#include "core/error.h"
#include "core/pages.h"
#include "core/units.h"
#include "experts/host/bulk_copy.h"

namespace moraine {
namespace {

constexpr int kNoSlot = HostCachePolicy::kNoSlot;

ExpertAddress address_in(const SlotArray::Parts& parts) { return {parts[0].memory, parts[1].memory, parts[2].memory}; }

}  // namespace

HostCache::HostCache(std::span<const ExpertLayer> layers, HostCacheBudget budget, std::unique_ptr<IoQueue> queue,
                     std::span<const std::vector<ExpertAddress>> mapped)
    : mapped_(mapped), queue_(std::move(queue)) {
  MORAINE_CHECK(budget.paged_share == 0 || mapped.size() == layers.size(), "paged experts have no addresses");
  const HostCacheLayout layout(layers, budget.bytes);
  if (layout.bytes() > budget.bytes) {
    fail(Fault::kDoesNotFit, "a host cache of {} is too small to read one expert, which takes {}",
         format_bytes(budget.bytes), format_bytes(layout.bytes()));
  }
  memory_ = allocate_pages(layout.bytes());
  auto take = [next = memory_.get()](HostCacheLayout::Slots slots) mutable {
    return SlotArray{std::exchange(next, next + slots.bytes()), slots};
  };
  transit_ = take(layout.transit);
  uses_.emplace(layers, *queue_, transit_);
  copies_.emplace(layers, *queue_, take(layout.bounce));
  double owed = 0;  // to the page cache, in experts
  for (size_t l = 0; l < layers.size(); ++l) {
    const int experts = layers[l].shape.count;
    const auto paged = static_cast<int>(owed += budget.paged_share * experts);
    owed -= paged;
    layers_.push_back({layers[l], take(layout.kept[l]), {experts, static_cast<int>(layout.kept[l].count), paged}});
  }
}

// The layers of a loop are left out, since what is cached may change between their visits.
void HostCache::expect_uses(std::span<const ExpertId> experts) {
  std::vector<ExpertId> absent;
  {
    const std::lock_guard lock(policy_mutex_);
    for (const ExpertId id : experts) {
      const Layer& cached = layers_[id.layer];
      if (cached.source.passes == 1 && !cached.policy.holds(id.expert)) absent.push_back(id);
    }
  }
  uses_.value().start(std::move(absent));
}

void HostCache::expect_nothing() {
  uses_.value().stop();
  expect_copies({});
}

void HostCache::with_experts(int layer, std::span<const int32_t> routes, const Use& use, ExpertOrder order) {
  {
    const std::lock_guard lock(policy_mutex_);
    layers_[layer].policy.visit(routes, visit_);
  }
  if (order == ExpertOrder::kAscending || !uses_.value().left().empty()) {
    std::ranges::sort(visit_.misses, {}, &HostCachePolicy::Place::expert);
  }
  is_read_ahead(layer) ? use_read_ahead(layer, use) : read_and_use(layer, use, order);
}

// Whether the visit's misses are all on their way. If not, the reader gives up the transit slots.
bool HostCache::is_read_ahead(int layer) {
  ExpertReader& reader = uses_.value();
  for (; !reader.left().empty() && reader.left().front().layer < layer; reader.release()) reader.take();
  const auto is_expected = [&](HostCachePolicy::Place miss) {
    return std::ranges::binary_search(reader.left(), ExpertId{layer, miss.expert});
  };
  if (!reader.left().empty() && std::ranges::all_of(visit_.misses, is_expected)) return true;
  reader.stop();
  return false;
}

ExpertAddress HostCache::address_of(int layer, HostCachePolicy::Place hit) const {
  const Layer& cached = layers_[layer];
  const bool is_paged = std::cmp_greater_equal(hit.slot, cached.kept.slots.count);
  return is_paged ? mapped_[layer][hit.expert] : address_in(cached.kept.parts(hit.slot, cached.source, hit.expert));
}

// Each call of `use` takes the next few experts of the reader, and the hits that lie before the rest.
void HostCache::use_read_ahead(int layer, const Use& use) {
  Layer& cached = layers_[layer];
  ExpertReader& reader = uses_.value();
  const auto next_expert = [&] {
    return reader.left().empty() || reader.left().front().layer != layer ? INT32_MAX : reader.left().front().expert;
  };
  auto hit = visit_.hits.begin();
  auto miss = visit_.misses.begin();
  do {
    addresses_.assign(cached.source.shape.count, {});
    for (size_t taken = 0; taken < reader.batch() && next_expert() != INT32_MAX; ++taken) {
      const int expert = next_expert();
      const SlotArray::Parts parts = reader.take();
      ++disk_reads_;
      if (miss == visit_.misses.end() || miss->expert != expert) continue;  // No token was routed to it.
      addresses_[expert] = address_in(parts);
      if (const HostCachePolicy::Place place = *miss++; place.slot != kNoSlot) {
        const SlotArray::Parts kept = cached.kept.parts(place.slot, cached.source, expert);
        for (size_t i = 0; i < parts.size(); ++i) std::copy_n(parts[i].memory, parts[i].bytes, kept[i].memory);
        const std::lock_guard lock(policy_mutex_);
        cached.policy.filled(place);
      }
    }
    for (; hit != visit_.hits.end() && hit->expert < next_expert(); ++hit) {
      addresses_[hit->expert] = address_of(layer, *hit);
    }
    use(addresses_.data());
    reader.release();
  } while (next_expert() != INT32_MAX);
}

// Overlaps the disk with the CPU. Reads start for all the misses that have room, and the hits are computed meanwhile:
// all of them, or in ascending order those that precede the first miss still to come. Each further call of `use` takes
// the older half of what is in flight, so that there are few calls, the disk stays busy during each, and little is left
// to compute after the last read. A miss that was given no slot of its own passes through the transit ring, which
// bounds how far the reads run ahead. The groups do not depend on timing, and so neither does the rounding of their
// sum.
void HostCache::read_and_use(int layer, const Use& use, ExpertOrder order) {
  using Place = HostCachePolicy::Place;
  Layer& cached = layers_[layer];
  const std::vector<Place>& misses = visit_.misses;
  std::vector<size_t> passed(misses.size() + 1);  // how many of the misses before each go through the ring
  for (size_t i = 0; i < misses.size(); ++i) passed[i + 1] = passed[i] + static_cast<size_t>(misses[i].slot == kNoSlot);
  const auto parts_of_miss = [&](size_t i) {
    const auto [expert, slot] = misses[i];
    return slot == kNoSlot ? transit_.parts(passed[i], cached.source, expert)
                           : cached.kept.parts(slot, cached.source, expert);
  };

  // Computes the misses [first, last), and the hits whose turn has come.
  auto hit = visit_.hits.begin();
  const auto compute = [&](size_t first, size_t last) {
    const bool holds_back = order == ExpertOrder::kAscending && last < misses.size();
    const auto hits_end =
        holds_back ? std::ranges::lower_bound(visit_.hits, misses[last].expert, {}, &Place::expert) : visit_.hits.end();
    if (first == last && hit == hits_end && !misses.empty()) return;
    addresses_.assign(cached.source.shape.count, {});
    for (; hit != hits_end; ++hit) addresses_[hit->expert] = address_of(layer, *hit);
    for (size_t i = first; i < last; ++i) addresses_[misses[i].expert] = address_in(parts_of_miss(i));
    use(addresses_.data());
  };

  if (misses.empty()) return compute(0, 0);
  std::deque<PendingRead> reads;  // one for each matrix of the misses from `done` to `started`
  for (size_t done = 0, started = 0; done < misses.size();) {
    for (; started < misses.size() && passed[started + 1] - passed[done] <= transit_.slots.count; ++started) {
      start_reads(*queue_, parts_of_miss(started), reads);
    }
    if (done == 0) compute(0, 0);

    const size_t first = done;
    for (const size_t last = (done + started + 1) / 2; done < last; ++done) {
      finish_reads(parts_of_miss(done), reads);
      ++disk_reads_;
      const std::lock_guard lock(policy_mutex_);
      if (misses[done].slot != kNoSlot) cached.policy.filled(misses[done]);
    }
    compute(first, done);
  }
}

void HostCache::expect_copies(std::span<const ExpertId> experts) {
  const std::lock_guard lock(copy_mutex_);
  plan_copies(experts);
}

void HostCache::plan_copies(std::span<const ExpertId> experts) {
  forget_copies(expected_.size());
  std::vector<ExpertId> absent;
  {
    const std::lock_guard lock(policy_mutex_);
    for (const ExpertId id : experts) {
      expected_.push_back({id, layers_[id.layer].policy.lend(id.expert)});
      if (expected_.back().slot == kNoSlot) absent.push_back(id);
    }
  }
  copies_.value().start(std::move(absent));
}

// Ends the loans of the first `count` expected copies.
void HostCache::forget_copies(size_t count) {
  const std::lock_guard lock(policy_mutex_);
  for (; count > 0; --count, expected_.pop_front()) {
    const auto [id, slot] = expected_.front();
    if (slot != kNoSlot) layers_[id.layer].policy.give_back(slot);
  }
}

// Cached experts are copied from their slots. The others are read through the ring of bounce slots, and are not
// admitted.
void HostCache::copy_out(int layer, std::span<const HostStore::Copy> copies, int threads) {
  const std::lock_guard lock(copy_mutex_);
  std::vector<ExpertId> wanted;
  for (const HostStore::Copy& copy : copies) wanted.push_back({layer, copy.expert});
  if (std::ranges::mismatch(wanted, expected_, {}, {}, &ExpectedCopy::id).in1 != wanted.end()) plan_copies(wanted);

  ExpertReader& reader = copies_.value();
  std::vector<ByteCopy> matrices;
  try {
    for (size_t c = 0, held = 0; c < copies.size(); ++c) {
      const int slot = expected_[c].slot;
      const ExpertAddress from =
          slot == kNoSlot ? address_in(reader.take()) : address_of(layer, {copies[c].expert, slot});
      copies[c].add_to(matrices, layers_[layer].source, from);
      if (slot == kNoSlot) ++disk_reads_, ++held;
      if (held < reader.batch() && c + 1 < copies.size()) continue;
      copy_all(std::exchange(matrices, {}), threads);
      reader.release();
      held = 0;
    }
  } catch (...) {
    plan_copies({});
    throw;
  }
  forget_copies(copies.size());
}

}  // namespace moraine
