#pragma once

#include <string_view>

#include "tiers/block_lost.h"
#include "tiers/reuse/reuse_policy.h"
#include "tiers/snapshots.h"

namespace moraine {

// The paged KV cache, with prefix reuse, as the step loop sees it. Only the step thread calls it. It decides where each
// sequence's blocks are (see block.h for the terms), and KvView shows the result to the device.
//
// Each running sequence has a *slot* here, which is its row in the block table and no slot of a tier. Its life is:
//
//   admit -> open -> ( prepare -> reserve -> the step runs -> commit )... -> close
//             ^------------------------ page_out <----------------------'
//
// A sequence finds the longest stored prefix of its tokens, and closing leaves its blocks to be found again. So
// resuming a sequence that was paged out is the same thing as reusing a prefix. Only blocks of its own cache scope are
// found. A hit ends on a block's boundary, or where an earlier request ended that this one repeats whole: see
// PromptEnds.
//
// The open sequences fit the primary tier together, by their whole lengths, except that one may *spill*. A fixed set of
// its blocks then stays in the primary tier, the next stay in host RAM, and the rest on disk. Attention scans them all
// at every step, which would defeat LRU. It writes to a *window* of the primary tier. A pass of its prompt that is
// longer than that writes most of its blocks straight to host RAM.
//
// A model with recurrent or windowed state cannot rewind, so it resumes only where a *snapshot* of that state was
// taken: after a prompt's stable tokens, at the last block that a prompt shares with a stored one, at intervals, and on
// closing.
//
// If a call for one slot throws, the store stays sound. That slot must be closed before another is prepared, since it
// may hold more of the primary tier than its share.
class KvStore {
 public:
  using Tokens = std::span<const TokenId>;

  // What a request shares with others.
  struct Sharing {
    std::string_view scope;  // only its hash is kept
    int stable_tokens = 0;   // the prompt's leading tokens that a later request is likely to start with
    bool uses_cache = true;  // if not, the request is private: it finds nothing, and leaves nothing in any tier
  };
  // What the store knows of a request while the request has no slot.
  struct Ticket {
    std::optional<BlockKey> scope;  // none if the request is private
    std::vector<double> ranks;      // see ReusePolicy::observe
    int prompt_tokens = 0;
    int stable_tokens = 0;
    int computed = 0;  // the most tokens that it had when it was paged out
  };

  // With `host_is_mapped`, steps can write to the host tier too.
  KvStore(const BlockFormat& format, const KvSizes& sizes, const BlockKey& root, Mover& mover,
          const std::vector<DiskStore::Stored>& stored = {}, bool host_is_mapped = false);

  // Call it once for each request, since it teaches the ReusePolicy.
  Ticket admit(Tokens prompt, const Sharing& sharing);

  void open(int slot, Ticket ticket);
  // Closes the slot of a request that has ended. Waits only for a snapshot, and never throws.
  void close(int slot, Tokens tokens);
  // Closes the slot of a request that will go on, and returns the ticket with which to open another.
  Ticket page_out(int slot, Tokens tokens);

  // Takes up stored blocks and starts bringing them into the primary tier. Returns how many tokens the next step may
  // add: 0 while blocks are on their way. The last token is never found, since its logits are needed.
  //
  // The sequence that may spill is prepared first, and leaves `others` blocks of the primary tier to the other
  // sequences. If it does spill, `others` is at most a quarter of the tier.
  int prepare(int slot, Tokens tokens, int others = 0);
  // For the time in which the sequence that may spill is not prepared, as during a pass: whether it already leaves
  // `others` blocks to the others and, in case it does not, whether another can still have room for all its tokens.
  bool leaves_room(int slot, Tokens tokens, int others) const;
  bool has_room(int slot, Tokens tokens) const;
  // Whether the sequence has outgrown the primary tier. If so, it takes its steps alone.
  bool spills(int slot) const { return leases_[slot].spills; }
  // The tokens whose keys and values the sequence has.
  int cached(int slot) const { return leases_[slot].length; }
  // Of the cached() tokens, those that were prefix hits and not computed, by the tier in which they were found.
  ByTier<int> found(int slot) const;

  // The leading blocks that two open sequences both hold.
  int common_blocks(int slot, int other) const;
  // How many of the slot's blocks a newcomer that repeats its first `tokens` would probably take up. A model with state
  // takes up only those before a snapshot.
  int reusable_blocks(int slot, int tokens) const;

  // Makes room for `count` more tokens, and returns where all of the sequence's blocks are. Valid until the next call
  // for this slot. Throws BlockLost if another sequence has found one of them damaged since prepare().
  std::span<const Place> reserve(int slot, int count);
  // The most rows that the sequence may have in a step that verifies drafts: none may pass the next snapshot. They
  // reach into a further block only with `may_take_block`, which says that the primary tier has one to spare.
  int most_rows(int slot, bool may_take_block) const;
  // Takes in the first `count` tokens of a step that succeeded. What the step wrote after them is never read.
  void commit(int slot, Tokens tokens, int count);
  // Gives back what reserve() took for tokens beyond the next.
  void trim(int slot);
  // A step could not read the sequence's block `index` from disk. It will be recomputed. Throws if that keeps
  // happening.
  void lose(int slot, int index);

  // See Pager. Only a failure of the device makes pump() throw.
  bool busy() const { return pager_.busy(); }
  void pump(bool wait);
  // Call it after a step that decoded. Once the running sequences have done without some of the blocks that the VRAM
  // tier has borrowed for a while, this gives those back, a few at a time. Only a failure of the device makes it throw.
  void repay();
  int borrowed() const { return pager_.borrowed(); }
  int used(Tier tier) const { return pager_.used(tier); }
  size_t known_blocks() const { return tree_.size(); }
  size_t known_scopes() const { return tree_.roots(); }

  // Each open sequence holds a chain of blocks from its root with room for its tokens, and blocks have no other users.
  // It checks the tree and the pager too. Call it between the other calls.
  void check_invariants() const;

 private:
  struct Found {
    Tier tier = kDeviceTier;
    int tokens = 0;
  };
  struct Promotion {
    int index;
    Tier tier;
  };
  // What an open slot holds.
  struct Lease {
    Ticket ticket;
    Block* root = nullptr;
    std::vector<Block*> blocks;  // its complete blocks, in order
    std::deque<Place> writing;   // slots lent by the pager, for the incomplete blocks after `blocks`
    int length = 0;              // tokens whose keys and values it has
    std::vector<Found> found;    // by block
    bool spills = false;
    int yielded = 0;     // primary blocks that it leaves to other sequences by spilling
    bool placed = true;  // `promotions` is up to date
    std::deque<Promotion> promotions;
    int losses = 0;             // blocks that the disk has failed to give back
    bool has_guessed = false;   // see PrefixTree::guess_end
    std::vector<Place> places;  // what reserve() last returned

    // For a model with state. Each int is a length in tokens.
    int branch = 0;          // where the sequence parts from stored blocks, if that is worth a snapshot; else 0
    int absorbed = 0;        // what the slot's state has taken in
    int snapshot = 0;        // the last snapshot that was taken or restored
    int durable = 0;         // the last snapshot that is worth the disk
    int found_durable = 0;   // the last durable snapshot that the sequence found, and did not take itself
    bool unsettled = false;  // the state is being changed, or a failure left it half changed

    bool is_private() const { return !ticket.scope; }
  };

  static Block& tip(const Lease& lease) { return lease.blocks.empty() ? *lease.root : *lease.blocks.back(); }
  static double rank_at(const Lease& lease, size_t index);
  Lease& open_lease(int slot);
  void note_found(Lease& lease, Tier tier, int length) const;
  void give_back_last(Lease& lease);
  void truncate(Lease& lease, size_t blocks);
  void restart(Lease& lease);
  void resume(int slot, Tokens tokens);
  void leave(int slot, Tokens tokens, bool finished);
  int next_snapshot(const Lease& lease) const;
  void take_snapshot(int slot, Tokens tokens);
  void take_whole_blocks(Lease& lease, Tokens tokens);
  void take_part_of_block(Lease& lease, Tokens tokens);
  PrefixTree::Match find_part_of_block(Lease& lease, Tokens tokens);
  Block* guess_end(Lease& lease, Tokens rest);
  void add_ends(const Lease& lease, Block& block, int covered, bool reply_ends = false);
  void keep_part_of_block(Lease& lease, Tokens rest, bool finished);
  void absorb_shorter_siblings(Block& block);
  void place(Lease& lease);
  bool advance_promotions(Lease& lease);
  Place take(Tier tier);
  static int held_in(const Lease& lease, Tier tier);
  int primary_room(const Lease& lease) const;
  int host_room(const Lease& lease) const;
  void seal(Lease& lease, Tokens tokens);

  const BlockKey root_;
  const int block_tokens_;
  const Tier primary_;
  const int window_;
  const bool keeps_idle_blocks_;  // whether idle blocks stay in the primary tier; a working pool is no cache
  const int snapshot_interval_;
  const int longest_interval_;  // between the snapshots of a prompt
  const bool has_passes_;
  const bool writes_to_host_;
  PrefixTree tree_;
  Pager pager_;
  Snapshots snapshots_;
  ReusePolicy policy_;
  std::vector<Lease> leases_;
  const int repaid_at_once_;  // blocks that repay() may copy
  int spare_steps_ = 0;       // in a row, in which borrowed blocks were not needed
};

}  // namespace moraine
