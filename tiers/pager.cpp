#include "tiers/pager.h"

#include <cmath>
#include <unordered_set>
#include <utility>

#include "core/check.h"
#include "core/first_failure.h"
#include "core/log.h"
#include "tiers/format/scope_key.h"

namespace moraine {
namespace {

bool worth_saving(const Block& block) { return block.rank.rank > -INFINITY; }
bool worth_writing(const Block& block) { return worth_saving(block) && !block.memory_only; }

BlockRecord record_of(const Block& block) {
  if (block.is_private) return BlockRecord::transient(block.id);
  return {block.key, block.parent->key, block.tokens, block.ends};
}

}  // namespace

Pager::Pager(PrefixTree& tree, Mover& mover, ByTier<int> capacity, int depth, int borrowed)
    : tree_(tree),
      mover_(mover),
      depth_(depth),
      own_slots_(capacity[kDeviceTier] - borrowed),
      goal_(capacity[kDeviceTier]),
      holders_(borrowed) {
  for (const Tier tier : kTiers) {
    pools_[tier].capacity = capacity[tier];
    pools_[tier].size = tier == kDeviceTier ? own_slots_ : capacity[tier];
    for (int slot = 0; slot < pools_[tier].size; ++slot) pools_[tier].free.push_front(slot);
  }
}

bool Pager::is_evictable(const Block& block, Tier tier) {
  return block.is_in(tier) && (block.users == 0 || block.home()->tier != tier);
}

// Every change to a block's rank, users or copies goes through here, which keeps the eviction orders true.
template <class Change>
void Pager::update(Block& block, const Change& change) {
  for (Pool& pool : pools_) pool.evictable.erase(&block);
  if (block.slots[kDeviceTier] >= own_slots_) holders_[block.slots[kDeviceTier] - own_slots_] = nullptr;
  change();
  if (block.slots[kDeviceTier] >= own_slots_) holders_[block.slots[kDeviceTier] - own_slots_] = &block;
  for (const Tier tier : kTiers) {
    if (is_evictable(block, tier)) pools_[tier].evictable.insert(&block);
  }
}

// Rebuilds the tree from the disk's records. It starts at the scopes' roots and adopts children breadth first, so a
// record whose chain of parents is broken is never reached, and is erased. Ranks are negative and rise with the time of
// last use, which gives LRU order below every new block. A last pass, children first, raises each parent to the rank of
// its best descendant, so that leaves are evicted first.
void Pager::restore(const BlockKey& root, std::span<const DiskStore::Stored> stored) {
  std::unordered_multimap<BlockKey, const DiskStore::Stored*, BlockKey::Hash> by_parent;
  for (const DiskStore::Stored& entry : stored) {
    const BlockRecord& record = entry.record;
    const bool sound = entry.slot < capacity(kDiskTier) && record.key == chain(record.parent, record.tokens);
    if (sound) by_parent.emplace(record.parent, &entry);
  }
  std::vector<bool> kept(capacity(kDiskTier));
  std::vector<Block*> found;
  const auto adopt_children = [&](Block& parent) {
    for (auto [at, end] = by_parent.equal_range(parent.key); at != end; ++at) {
      const auto& [slot, record, sequence] = *at->second;
      Block& block = tree_.child(parent, record.tokens);
      if (block.is_in(kDiskTier)) continue;
      block.slots[kDiskTier] = slot;
      block.rank.rank = -1 / (static_cast<double>(sequence) + 1);
      for (const int offset : record.ends.offsets) tree_.add_end(block, offset);
      block.ends.complete = record.ends.complete;
      parent.has_unrecorded_children |= !block.ends.complete;
      kept[slot] = true;
      found.push_back(&block);
    }
    by_parent.erase(parent.key);
  };
  for (const DiskStore::Stored& entry : stored) {
    const BlockKey& parent = entry.record.parent;
    if (is_scope_key(root, parent) && by_parent.contains(parent)) adopt_children(tree_.root(parent));
  }
  for (size_t next = 0; next < found.size(); ++next) adopt_children(*found[next]);
  for (auto at = found.rbegin(); at != found.rend(); ++at) {
    Block& block = **at;
    block.parent->rank.rank = std::max(block.parent->rank.rank, block.rank.rank);
    pools_[kDiskTier].evictable.insert(&block);
  }
  std::erase_if(pools_[kDiskTier].free, [&](int slot) { return kept[slot]; });
  for (const DiskStore::Stored& entry : stored) {
    if (entry.slot >= capacity(kDiskTier) || !kept[entry.slot]) mover_.erase(entry.slot);
  }
  if (found.size() < stored.size()) {
    log::info("deleted {} stored KV blocks that no prompt leads to any more", stored.size() - found.size());
  }
}

// With a `rank_limit` the slot is for an optional copy, and only a block of lower rank is evicted for it.
std::optional<int> Pager::take(Tier tier, std::optional<BlockRank> rank_limit) {
  Pool& pool = pools_[tier];
  if (tier == kDeviceTier && pool.size > goal_ && !rank_limit) {
    if (const std::optional<int> slot = take_before_goal()) return slot;
    goal_ = pool.capacity;  // The running sequences have outgrown it.
  }
  while (pool.free.empty()) {
    Block* victim = pool.evictable.empty() ? nullptr : *pool.evictable.begin();
    if (victim == nullptr && !rank_limit && pool.size < pool.capacity) {
      mover_.resize_vram(++pool.size);
      return pool.size - 1;
    }
    if (victim == nullptr) {
      const bool a_copy_may_free_one = !flights_.empty() && pool.capacity > 0;
      if (rank_limit || !a_copy_may_free_one) return std::nullopt;  // An optional copy never waits for that.
    } else if (rank_limit && !(victim->rank < *rank_limit)) {
      return std::nullopt;  // All that is here is worth at least as much as the newcomer.
    }
    if (victim == nullptr || victim->flights > 0) {
      complete(true);
    } else {
      evict(*victim, tier);
    }
  }
  const int slot = pool.free.back();
  pool.free.pop_back();
  return slot;
}

std::optional<int> Pager::take_before_goal() {
  Pool& pool = pools_[kDeviceTier];
  while (true) {
    const auto free = std::ranges::find_if(pool.free, [&](int slot) { return slot < goal_; });
    if (free != pool.free.end()) {
      const int slot = *free;
      pool.free.erase(free);
      return slot;
    }
    const auto victim =
        std::ranges::find_if(pool.evictable, [&](const Block* block) { return block->slots[kDeviceTier] < goal_; });
    if (victim == pool.evictable.end()) return std::nullopt;
    (*victim)->flights > 0 ? complete(true) : evict(**victim, kDeviceTier);
  }
}

// For a block that is in use. Returns whether it has left its slot.
bool Pager::move_before_goal(Block& block) {
  const std::optional<int> slot = take_before_goal();
  if (!slot) return false;
  Place spare{kDeviceTier, *slot};
  bool is_copied = false;
  const std::exception_ptr failure = first_failure({[&] { is_copied = copy_out(std::array{&block}, spare); }});
  if (is_copied) update(block, [&] { std::swap(block.slots[kDeviceTier], spare.slot); });
  if (block.is_private) mover_.wipe(spare);
  give_back(spare);
  if (failure) std::rethrow_exception(failure);
  return is_copied;
}

void Pager::shrink(int goal, int most_copies) {
  Pool& pool = pools_[kDeviceTier];
  goal_ = std::max(goal, own_slots_);
  const int before = pool.size;
  const auto release = [&] {
    while (pool.size > goal_) {
      const int last = pool.size - 1;
      Block* block = holders_[last - own_slots_];
      if (block == nullptr) {
        const auto free = std::ranges::find(pool.free, last);
        if (free == pool.free.end()) return;
        pool.free.erase(free);
        --pool.size;
        continue;
      }
      if (block->flights > 0 || most_copies-- == 0) return;
      if (is_evictable(*block, kDeviceTier)) {
        evict(*block, kDeviceTier);
      } else if (!move_before_goal(*block)) {
        return;
      }
    }
  };
  const std::exception_ptr failure = first_failure({release});
  if (pool.size < before) mover_.resize_vram(pool.size);
  if (failure) std::rethrow_exception(failure);
}

// Frees the victim's slot in `tier`. If that was its home, the block first moves down as far as its rank earns.
void Pager::evict(Block& victim, Tier tier) {
  MORAINE_CHECK(is_evictable(victim, tier), "KV block {} is evicted from under a running sequence", victim.id);
  if (victim.home()->tier == tier && worth_saving(victim)) {
    if (tier == kDeviceTier) save(victim, kHostTier, victim.rank);
    const bool last_in_memory = tier == kHostTier || (tier == kDeviceTier && !victim.is_in(kHostTier));
    if (last_in_memory && worth_writing(victim)) save(victim, kDiskTier, victim.rank);
  }
  if (tier == kDiskTier && !std::exchange(said_disk_is_full_, true)) {
    log::info("the KV disk tier is full: from now on, new blocks replace those least likely to be reused");
  }
  drop(victim, tier);
}

// Copies the block to `tier`, waits, and returns whether the tier holds it afterwards. Nothing that this waits for can
// take the block's own home.
bool Pager::save(Block& block, Tier tier, std::optional<BlockRank> rank_limit) {
  if (block.arriving[tier]) wait_for(block);
  if (block.is_in(tier)) return true;
  if (const auto slot = take(tier, rank_limit)) {
    start(block, {tier, *slot});
    while (block.arriving[tier]) complete(true);
  }
  return block.is_in(tier);
}

// A `suspect` slot has failed a copy, so it is the last to be used again. The block may be destroyed.
void Pager::drop(Block& block, Tier tier, bool suspect) {
  MORAINE_CHECK(block.is_in(tier), "KV block {} is dropped from a tier that does not hold it", block.id);
  const int slot = block.slots[tier];
  update(block, [&] { block.slots[tier] = Block::kNowhere; });
  if (tier == kDiskTier) {
    mover_.erase(slot);
    block.disk_copy_checked = false;
  } else if (block.is_private) {
    mover_.wipe({tier, slot});
  }
  suspect ? pools_[tier].free.push_front(slot) : pools_[tier].free.push_back(slot);
  if (!block.home()) unsaved_.erase(block.id);
  tree_.prune(block);
}

void Pager::assign(Block& block, Place place) {
  if (block.is_in(place.tier)) return give_back(place);
  update(block, [&] { block.slots[place.tier] = place.slot; });
}

void Pager::want_saved(Block& block) {
  if (capacity(kDiskTier) > 0 && block.home() && !block.is_in(kDiskTier) && worth_writing(block)) {
    unsaved_.emplace(block.id, &block);
  }
}

void Pager::use(Block& block, double rank) {
  update(block, [&] {
    ++block.users;
    block.rank.rank = std::max(block.rank.rank, rank);
  });
  if (block.is_in(kDiskTier)) mover_.touch(block.slots[kDiskTier]);
  want_saved(block);
}

void Pager::release(Block& block) {
  MORAINE_CHECK(block.users > 0, "KV block {} was released twice", block.id);
  update(block, [&] { --block.users; });
  collect(block);
}

// Cleans up after a block has lost a user or a flight. The block may be destroyed.
void Pager::collect(Block& block) {
  if (block.is_private) return forget(block);
  tree_.prune(block);
}

void Pager::save_ends(const Block& block) {
  if (block.is_in(kDiskTier)) mover_.set_ends(block.slots[kDiskTier], block.ends);
}

// A disk copy that is being read stays, since the read is about to check it.
void Pager::drop_if_unchecked(Block& block) {
  if (block.is_unchecked() && block.flights == 0) drop(block, kDiskTier);
}

bool Pager::promote(Block& block, Tier tier) {
  MORAINE_CHECK(block.users > 0, "KV block {} is promoted for nobody", block.id);
  if (block.flights > 0) return true;  // Asked again once that copy has landed.
  const auto slot = take(tier);
  if (slot) start(block, {tier, *slot});
  return slot.has_value();
}

void Pager::demote(Block& block) {
  constexpr int kAttempts = 8;
  const Tier from = block.home().value().tier;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if ((from == kDeviceTier && save(block, kHostTier, std::nullopt)) || save(block, kDiskTier, std::nullopt)) {
      wait_for(block);
      return drop(block, from);
    }
    // On a full disk the files cannot grow, but the room of an idle block in them can be written again.
    const auto& idle = pools_[kDiskTier].evictable;
    if (!idle.empty() && (*idle.begin())->flights == 0) evict(**idle.begin(), kDiskTier);
  }
  fail(Fault::kInternal, "the sequence has outgrown memory, and the KV disk tier cannot be written: is its disk full?");
}

void Pager::finish_promotions() {
  while (std::ssize(flights_) > writes_) complete(true);
}

bool Pager::copy_out(std::span<Block* const> blocks, Place first) {
  const auto result = std::make_shared<bool>(true);
  for (Block* block : blocks) start({block, block->home().value(), {first.tier, first.slot++}, result});
  while (result.use_count() > 1) complete(true);
  return *result;
}

// Finds a slot for a piece of a state snapshot. The first pass evicts only blocks of lower rank. The second evicts any,
// because a recurrent model cannot reuse its KV blocks without the snapshot.
std::optional<Place> Pager::take_anywhere(const Block& piece) {
  for (const auto limit : {std::optional(piece.rank), std::optional<BlockRank>()}) {
    for (const Tier tier : {kHostTier, kDeviceTier, kDiskTier}) {
      if (tier == kDiskTier && piece.memory_only) continue;
      if (const auto slot = take(tier, limit)) return Place{tier, *slot};
    }
  }
  return std::nullopt;
}

bool Pager::copy_in(std::span<Block* const> blocks, Place first) {
  for (int i = 0; i < std::ssize(blocks); ++i) {
    drop_if_unchecked(*blocks[i]);
    if (blocks[i]->home() || blocks[i]->flights > 0) continue;
    const auto to = take_anywhere(*blocks[i]);
    if (!to) break;
    start({blocks[i], {first.tier, first.slot + i}, *to, nullptr});
  }
  for (Block* block : blocks) {
    while (!block->home() && block->flights > 0) complete(true);
    want_saved(*block);
  }
  return std::ranges::all_of(blocks, [](const Block* block) { return block->home().has_value(); });
}

void Pager::lose(Block& block) {
  wait_for(block);
  if (block.is_in(kDiskTier)) drop(block, kDiskTier, true);
}

void Pager::forget(Block& block) {
  if (block.users + block.flights > 0) return;
  ++block.flights;  // Keeps it in the tree until its last copy has gone.
  for (const Tier tier : kTiers) {
    if (block.is_in(tier)) drop(block, tier);
  }
  --block.flights;
  tree_.prune(block);
}

void Pager::vacate(Tier tier) {
  while (!pools_[tier].evictable.empty()) {
    Block& best = **pools_[tier].evictable.rbegin();
    best.flights > 0 ? complete(true) : evict(best, tier);
  }
}

void Pager::pump(bool wait) {
  while (writes_ < depth_ && !unsaved_.empty()) {
    Block& block = *unsaved_.extract(unsaved_.begin()).mapped();
    if (block.is_in(kDiskTier) || block.arriving[kDiskTier]) continue;
    if (const auto slot = take(kDiskTier, block.rank)) start(block, {kDiskTier, *slot});
  }
  if (!flights_.empty()) complete(wait);
}

// A block that was stored before the loss is written again only once it is needed, since the user may have removed the
// files to be rid of it.
bool Pager::notice_disk_loss() {
  if (!mover_.take_disk_loss()) return false;
  while (!flights_.empty()) complete(true);
  const std::vector<Block*> blocks = tree_.blocks();
  for (Block* block : blocks) ++block->flights;  // Keeps each in the tree until its turn.
  std::unordered_set<const Block*> needed_parents;
  for (auto at = blocks.rbegin(); at != blocks.rend(); ++at) {
    Block& block = **at;
    if (block.is_in(kDiskTier) && !mover_.holds(block.slots[kDiskTier])) drop(block, kDiskTier);
    const bool needed =
        block.users > 0 || block.is_in(kDiskTier) || unsaved_.contains(block.id) || needed_parents.contains(&block);
    if (needed) {
      want_saved(block);
      needed_parents.insert(block.parent);
    }
    --block.flights;
    tree_.prune(block);
  }
  return true;
}

void Pager::start(const Flight& flight) {
  Block& block = *flight.block;
  ++block.flights;
  if (!flight.result) block.arriving[flight.to.tier] = true;
  flights_.emplace(++last_ticket_, flight).first->second.ends = block.ends;
  Mover::Copy copy{last_ticket_, flight.from, flight.to, {}};
  if (flight.to.tier == kDiskTier) {
    ++writes_;
    copy.record = record_of(block);
  }
  mover_.start(std::move(copy));
}

void Pager::wait_for(const Block& block) {
  while (block.flights > 0) complete(true);
}

// Takes in the flights that have ended. Any of their blocks may be destroyed.
void Pager::complete(bool wait) {
  for (const auto& [ticket, ok] : mover_.poll(wait)) {
    const auto landed = flights_.extract(ticket);
    MORAINE_CHECK(!landed.empty(), "copy {} ended twice", ticket);
    const auto& [block, from, to, result, ends] = landed.mapped();
    if (to.tier == kDiskTier) --writes_;
    if (result) {
      *result &= ok;
    } else {
      block->arriving[to.tier] = false;
      ok ? assign(*block, to) : pools_[to.tier].free.push_front(to.slot);
    }
    if (ok && from.tier == kDiskTier) block->disk_copy_checked = true;
    if (ok && to.tier == kDiskTier && block->ends != ends) save_ends(*block);
    if (!ok && to.tier != kDiskTier && block->is_private) mover_.wipe(to);
    // A slot may not be erased while it is being read, so of two readers only the last condemns it.
    if (!ok && from.tier == kDiskTier && block->flights == 1) {
      drop(*block, kDiskTier, true);
      want_saved(*block);  // It may have been computed again meanwhile.
    }
    --block->flights;
    collect(*block);
  }
}

void Pager::check_invariants(std::span<const Place> lent) const {
  ByTier<std::vector<int>> owners;
  const auto own = [&](Place place) {
    MORAINE_CHECK(place.slot >= 0 && place.slot < pools_[place.tier].size, "tier {} has no slot {}", +place.tier,
                  place.slot);
    ++owners[place.tier][place.slot];
  };
  for (const Tier tier : kTiers) {
    owners[tier].resize(pools_[tier].size);
    for (const int slot : pools_[tier].free) own({tier, slot});
  }
  for (const Place place : lent) own(place);

  struct Copies {
    int flights = 0;
    ByTier<bool> arriving = {};
  };
  std::unordered_map<const Block*, Copies> copies;
  int writes = 0;
  for (const auto& [ticket, flight] : flights_) {
    ++copies[flight.block].flights;
    if (flight.to.tier == kDiskTier) ++writes;
    if (flight.result) continue;  // Its target is the caller's.
    copies[flight.block].arriving[flight.to.tier] = true;
    own(flight.to);
  }
  MORAINE_CHECK(writes == writes_, "{} writes are counted, and {} under way", writes_, writes);

  ByTier<size_t> evictable = {};
  for (Block* block : tree_.blocks()) {
    const Copies& seen = copies[block];
    MORAINE_CHECK(block->flights == seen.flights && block->arriving == seen.arriving, "block {} miscounts its copies",
                  block->id);
    MORAINE_CHECK(!block->is_private || block->users + block->flights > 0 || !block->home(),
                  "private block {} outlives its sequence", block->id);
    for (const Tier tier : kTiers) {
      if (block->is_in(tier)) own({tier, block->slots[tier]});
      if (!is_evictable(*block, tier)) continue;
      MORAINE_CHECK(pools_[tier].evictable.contains(block), "block {} is not in its eviction order", block->id);
      ++evictable[tier];
    }
  }

  for (const Tier tier : kTiers) {
    MORAINE_CHECK(evictable[tier] == pools_[tier].evictable.size(),
                  "tier {} could evict a block that is in use or gone", +tier);
    for (int slot = 0; slot < pools_[tier].size; ++slot) {
      MORAINE_CHECK(owners[tier][slot] == 1, "slot {} of tier {} has {} owners", slot, +tier, owners[tier][slot]);
    }
  }
  for (const auto& [id, block] : unsaved_) MORAINE_CHECK(block->home(), "block {} is to be saved, and has no copy", id);
}

}  // namespace moraine
