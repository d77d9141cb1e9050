#pragma once

#include <deque>
#include <set>
#include <unordered_map>

#include "tiers/mover.h"
#include "tiers/prefix_tree.h"

namespace moraine {

// Decides which block each slot of each tier holds, and has the Mover carry that out. Only the step thread calls it.
//
// Terms, beyond those of block.h:
//   user     a running sequence that holds the block. A block with users keeps its home, which attention is reading.
//   rank     how likely the block is to be reused, from ReusePolicy. It takes the place of LRU's age.
//   flight   a copy between tiers that has started and not finished. Its source and its target are both left alone.
//   lent     a slot that take() has handed out for a step to write, and that is no block's yet.
//
// Every copy but the home of a block in use may be evicted, lowest rank first. On the way out it moves to a slower tier
// in which it outranks something. New blocks are written to disk in the background. A private block reaches the disk
// only if its sequence spills, and every slot that it leaves is wiped. Only the calls that say so wait for a copy.
//
// The VRAM tier's last slots may be *borrowed* from the expert cache. The tier grows into them only when running
// sequences hold all the others, and shrink() gives them back.
class Pager {
 public:
  // At most `depth` copies are started ahead of need, in each direction.
  Pager(PrefixTree& tree, Mover& mover, ByTier<int> capacity, int depth, int borrowed = 0);

  // Puts what an earlier process stored into the tree, ranked below all that is to come. `root` is the model's root
  // key.
  void restore(const BlockKey& root, std::span<const DiskStore::Stored> stored);

  int used(Tier tier) const { return pools_[tier].size - static_cast<int>(pools_[tier].free.size()); }
  int capacity(Tier tier) const { return pools_[tier].capacity; }
  // The slots of the VRAM tier that have memory now, and how many of those are borrowed.
  int vram_size() const { return pools_[kDeviceTier].size; }
  int borrowed() const { return vram_size() - own_slots_; }
  int depth() const { return depth_; }
  // Whether pump() has work.
  bool busy() const { return !flights_.empty() || !unsaved_.empty(); }

  // Lends an empty slot, and may wait for an eviction. None if running sequences hold the whole tier. The slot still
  // has its old bytes.
  std::optional<int> take(Tier tier) { return take(tier, std::nullopt); }
  void give_back(Place place) { pools_[place.tier].free.push_back(place.slot); }
  // Makes a taken slot a copy of `block`, or gives it back if that tier has one already.
  void assign(Block& block, Place place);

  // Adds a user, and raises the block's rank to at least `rank`. A block whose rank stays at minus infinity is never
  // saved.
  void use(Block& block, double rank);
  void release(Block& block);
  // Has the block written to disk in due course, if it is worth that.
  void want_saved(Block& block);
  // Tells the disk tier that the block's prompt ends have changed.
  void save_ends(const Block& block);
  // For a block whose contents were just computed again: drops its disk copy, unless that is known to be sound.
  void drop_if_unchecked(Block& block);
  // Zeroes a slot in memory that no block holds.
  void wipe(Place place) { mover_.wipe(place); }

  // Starts copying a block that is in use up to `tier`, unless it is on its way. Returns false if there is no room.
  bool promote(Block& block, Tier tier);
  // Moves the home of a block that is in use to a slower tier, and waits. Throws if none can take it.
  void demote(Block& block);
  // Waits until only writes to disk are under way.
  void finish_promotions();
  // Copies blocks into consecutive slots that no block holds, and waits. Returns whether that worked.
  bool copy_out(std::span<Block* const> blocks, Place first);
  // Copies block i from slot `first` + i into a new home, for each of `blocks` that has none, and waits. The blocks are
  // in use. Host RAM is preferred to VRAM. Returns whether every block has a home afterwards.
  bool copy_in(std::span<Block* const> blocks, Place first);

  // Drops a disk copy that proved to be damaged.
  void lose(Block& block);
  // Drops an unused block from every tier, unless it is being copied.
  void forget(Block& block);
  // Moves every unused block out of `tier`, and waits.
  void vacate(Tier tier);

  // Gives borrowed slots back, from the last, until the VRAM tier has `goal` or it has waited for `most_copies`. Unused
  // blocks there are evicted, and others move to earlier slots. It stops at a slot that is lent or being copied.
  void shrink(int goal, int most_copies);

  // Takes in finished copies and starts writes. With `wait`, waits for one copy if any is under way.
  void pump(bool wait);
  // If the disk tier's files were removed, waits for all flights, forgets the copies that were in those files, and
  // returns true.
  bool notice_disk_loss();

  // Every slot is exactly one of: free, a block's copy, the target of a flight, or among `lent`. The eviction orders
  // and each block's counts agree with that.
  void check_invariants(std::span<const Place> lent) const;

 private:
  struct EvictedSooner {
    bool operator()(const Block* a, const Block* b) const {
      return a->rank < b->rank || (!(b->rank < a->rank) && a->id < b->id);
    }
  };
  struct Pool {
    int capacity = 0;
    int size = 0;  // less than `capacity` by the slots that it could still borrow
    // Taken from the back, so that memory which was never needed is never touched. Slots that failed go to the front.
    std::deque<int> free;
    std::set<Block*, EvictedSooner> evictable;
  };
  struct Flight {
    Block* block;
    Place from;
    Place to;
    std::shared_ptr<bool> result;  // only for copy_out(), whose target does not become the block's; false on failure
    PromptEnds ends;               // the block's, when the copy started
  };

  template <class Change>
  void update(Block& block, const Change& change);
  std::optional<int> take(Tier tier, std::optional<BlockRank> rank_limit);
  std::optional<int> take_before_goal();
  bool move_before_goal(Block& block);
  static bool is_evictable(const Block& block, Tier tier);
  void evict(Block& victim, Tier tier);
  bool save(Block& block, Tier tier, std::optional<BlockRank> rank_limit);
  void drop(Block& block, Tier tier, bool suspect = false);
  std::optional<Place> take_anywhere(const Block& piece);
  void start(Block& block, Place to) { start({&block, block.home().value(), to, nullptr}); }
  void start(const Flight& flight);
  void wait_for(const Block& block);
  void complete(bool wait);
  void collect(Block& block);

  PrefixTree& tree_;
  Mover& mover_;
  int depth_;
  ByTier<Pool> pools_;
  int own_slots_;                // of the VRAM tier
  int goal_;                     // while that tier is larger, new blocks keep out of the slots from here on
  std::vector<Block*> holders_;  // by borrowed slot
  std::unordered_map<uint64_t, Flight> flights_;
  std::map<uint64_t, Block*> unsaved_;  // by id, so that parents reach the disk first
  uint64_t last_ticket_ = 0;
  int writes_ = 0;  // flights to disk
  bool said_disk_is_full_ = false;
};

}  // namespace moraine
