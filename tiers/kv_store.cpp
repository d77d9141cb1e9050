#include "tiers/kv_store.h"

#include <cmath>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "core/check.h"
#include "core/log.h"
#include "tiers/format/scope_key.h"

namespace moraine {
namespace {

constexpr int kLongestInterval = 8192;

// The tokens between periodic snapshots, chosen so that they take about a fifth of what a long prompt stores.
int snapshot_interval(const BlockFormat& format) {
  const int64_t tokens = int64_t{4} * format.state_blocks(kLongestInterval) * format.tokens();
  return static_cast<int>(std::clamp<int64_t>(tokens, 256, kLongestInterval));
}

// The length at which a request's state is snapshotted for the next turn. A repeat of the prompt must still compute the
// last token.
int stable_point(const KvStore::Ticket& ticket) { return std::min(ticket.stable_tokens, ticket.prompt_tokens - 1); }

[[noreturn]] void overcommitted() {
  fail(Fault::kInternal, "the running sequences hold more of the KV cache than was scheduled");
}

}  // namespace

KvStore::KvStore(const BlockFormat& format, const KvSizes& sizes, const BlockKey& root, Mover& mover,
                 const std::vector<DiskStore::Stored>& stored, bool host_is_mapped)
    : root_(root),
      block_tokens_(format.tokens()),
      primary_(sizes.primary_tier()),
      window_(sizes.window_blocks(format)),
      keeps_idle_blocks_(sizes.working_blocks() == 0),
      snapshot_interval_(snapshot_interval(format)),
      longest_interval_(std::max(kLongestInterval, sizes.pass_rows)),
      has_passes_(sizes.pass_rows > sizes.rows),
      writes_to_host_(has_passes_ && host_is_mapped && primary_ == kDeviceTier),
      pager_(tree_, mover, {sizes.device_blocks(), sizes.host_blocks, sizes.disk_blocks},
             KvSizes::bounce_blocks(format), sizes.borrowed_blocks),
      snapshots_(format, sizes, tree_, pager_),
      // The disk mostly duplicates what memory holds, so the capacity is the larger of the two and not their sum.
      policy_(int64_t{block_tokens_} * std::max({sizes.vram_blocks + sizes.host_blocks, sizes.disk_blocks, 1}),
              block_tokens_),
      leases_(sizes.slots),
      repaid_at_once_(4 * KvSizes::bounce_blocks(format)) {
  pager_.restore(root, stored);
}

KvStore::Ticket KvStore::admit(Tokens prompt, const Sharing& sharing) {
  if (!sharing.uses_cache) return {};
  const BlockKey scope = scope_key(root_, sharing.scope);
  std::vector<BlockKey> keys;
  for (Tokens rest = prompt; std::ssize(rest) >= block_tokens_; rest = rest.subspan(block_tokens_)) {
    keys.push_back(chain(keys.empty() ? scope : keys.back(), rest.first(block_tokens_)));
  }
  const auto length = static_cast<int>(prompt.size());
  return {.scope = scope,
          .ranks = policy_.observe(keys),
          .prompt_tokens = length,
          .stable_tokens = std::min(sharing.stable_tokens, length)};
}

double KvStore::rank_at(const Lease& lease, size_t index) {
  const std::vector<double>& ranks = lease.ticket.ranks;
  return ranks.empty() ? -INFINITY : ranks[std::min(index, ranks.size() - 1)];
}

KvStore::Lease& KvStore::open_lease(int slot) {
  MORAINE_CHECK(leases_[slot].root != nullptr, "KV slot {} is not open", slot);
  return leases_[slot];
}

void KvStore::open(int slot, Ticket ticket) {
  MORAINE_CHECK(leases_[slot].root == nullptr, "KV slot {} was opened twice", slot);
  Block& root = ticket.scope ? tree_.root(*ticket.scope) : tree_.private_root();
  pager_.use(root, -INFINITY);
  leases_[slot] = {.ticket = std::move(ticket), .root = &root};
}

void KvStore::close(int slot, Tokens tokens) { leave(slot, tokens, /*finished=*/true); }

KvStore::Ticket KvStore::page_out(int slot, Tokens tokens) {
  Ticket ticket = leases_[slot].ticket;
  ticket.computed = std::max(ticket.computed, leases_[slot].length);
  leave(slot, tokens, /*finished=*/false);
  return ticket;
}

void KvStore::leave(int slot, Tokens tokens, bool finished) {
  Lease& lease = open_lease(slot);
  if (lease.is_private()) {
    snapshots_.wipe_state(slot, static_cast<int>(tokens.size()));
  } else {
    try {
      take_snapshot(slot, tokens);
    } catch (const std::exception& error) {
      log::warning("a finished sequence's state was not kept: {}", error.what());
    }
    keep_part_of_block(lease, tokens.first(lease.length).subspan(lease.blocks.size() * block_tokens_), finished);
  }
  truncate(lease, 0);
  pager_.release(*lease.root);
  lease = {};
}

// Stores `rest`, the tokens after the last whole block. They are stored even if they are the start of another
// sequence's block. Otherwise the tiers' sizes would tell a client that its guess at that block was right.
void KvStore::keep_part_of_block(Lease& lease, Tokens rest, bool finished) {
  if (rest.empty()) return;
  const bool reply_ends = finished && lease.length >= lease.ticket.prompt_tokens;
  Block* repeated = tree_.ending_at(tip(lease), rest);
  const bool is_held = repeated != nullptr && repeated->tokens.size() > rest.size() && !repeated->is_unchecked();
  if (!is_held) seal(lease, rest);
  add_ends(lease, is_held ? *repeated : tip(lease), static_cast<int>(rest.size()), reply_ends);
}

// Records the request's ends that lie within the first `covered` tokens of one of its blocks.
void KvStore::add_ends(const Lease& lease, Block& block, int covered, bool reply_ends) {
  const int start = (block.rank.depth - 1) * block_tokens_;
  bool changed = false;
  for (const int end : {lease.ticket.stable_tokens, lease.ticket.prompt_tokens, reply_ends ? lease.length : 0}) {
    if (end > start && end <= start + covered) changed |= tree_.add_end(block, end - start);
  }
  if (changed) pager_.save_ends(block);
}

void KvStore::give_back_last(Lease& lease) {
  const Place place = lease.writing.back();
  if (lease.is_private()) pager_.wipe(place);
  pager_.give_back(place);
  lease.writing.pop_back();
}

// Cuts the sequence back to its first `blocks` whole blocks, and gives back the slots that were being written.
void KvStore::truncate(Lease& lease, size_t blocks) {
  while (!lease.writing.empty()) give_back_last(lease);
  for (; lease.blocks.size() > blocks; lease.blocks.pop_back()) pager_.release(*lease.blocks.back());
  lease.length = static_cast<int>(blocks) * block_tokens_;
  lease.found.resize(std::min(blocks, lease.found.size()));
  lease.placed = false;
}

// The step loop calls this before every step, so each phase picks up where it left off:
//   1. A model with state restores the latest snapshot that its tokens reach.
//   2. The sequence takes up the stored whole blocks that continue it.
//   3. place() gives each block a tier, and promotions start. Until all have landed the answer is 0.
//   4. The start of one more stored block may be copied, to extend the hit within a block.
//   5. The tokens that are left are capped by the next snapshot, and by a spilled sequence's write window.
int KvStore::prepare(int slot, Tokens tokens, int others) {
  Lease& lease = open_lease(slot);
  // What a step that failed, or a pass that was given up, has reserved may be wanted by the others now.
  while (lease.writing.size() > 1 || (!lease.writing.empty() && lease.writing.back().tier != primary_)) {
    give_back_last(lease);
  }
  if (snapshots_.needed()) resume(slot, tokens);
  // A model with state can use no block past its snapshot. Any other must compute the last token, for its logits.
  const Tokens findable = tokens.first(snapshots_.needed() ? lease.absorbed : tokens.size() - 1);

  const bool spills = ceil_div(static_cast<int>(tokens.size()), block_tokens_) + others > pager_.capacity(primary_);
  // While it shares the primary tier, the others may have promoted some of its blocks, or have let go of some.
  const bool shares_while_spilling = lease.yielded > 0 || (spills && others > 0);
  if (spills != lease.spills || shares_while_spilling) lease.placed = false;
  lease.spills = spills;
  lease.yielded = spills ? others : 0;

  if (!lease.is_private()) take_whole_blocks(lease, findable);
  if (!lease.placed) place(lease);
  if (!advance_promotions(lease)) return 0;
  if (lease.length < std::ssize(findable)) take_part_of_block(lease, tokens);

  int left = static_cast<int>(tokens.size()) - lease.length;
  if (snapshots_.needed()) {
    if (lease.length != lease.absorbed) {  // A block that the state relies on was lost on its way.
      restart(lease);
      return 0;
    }
    left = std::min(left, next_snapshot(lease) - lease.length);
  }
  if (!spills) return left;
  const int64_t room = int64_t{primary_room(lease) + host_room(lease)} * block_tokens_ - lease.length % block_tokens_;
  return static_cast<int>(std::min<int64_t>(left, room));
}

// The slots of `tier` that no other sequence can have: its blocks' homes, and those that it is writing.
int KvStore::held_in(const Lease& lease, Tier tier) {
  const auto is_home = [&](const Block* block) { return block->home() && block->home()->tier == tier; };
  return static_cast<int>(std::ranges::count_if(lease.blocks, is_home) +
                          std::ranges::count(lease.writing, tier, &Place::tier));
}

// The blocks that a spilled sequence may be writing, in the primary tier and in host RAM.
int KvStore::primary_room(const Lease& lease) const {
  if (!has_passes_) return window_;
  const auto writing = static_cast<int>(std::ranges::count(lease.writing, primary_, &Place::tier));
  return std::max(window_, pager_.capacity(primary_) - lease.yielded - held_in(lease, primary_) + writing);
}

// The others may have blocks there that are on their way to the primary tier.
int KvStore::host_room(const Lease& lease) const {
  return writes_to_host_ ? std::max(pager_.capacity(kHostTier) - lease.yielded - held_in(lease, kHostTier), 0) : 0;
}

bool KvStore::leaves_room(int slot, Tokens tokens, int others) const {
  const Lease& lease = leases_[slot];
  if (lease.spills) return others <= lease.yielded;
  return ceil_div(static_cast<int>(tokens.size()), block_tokens_) + others <= pager_.capacity(primary_);
}

// A block that several hold counts for each, which errs on the safe side.
bool KvStore::has_room(int slot, Tokens tokens) const {
  int room = pager_.capacity(primary_);
  for (const Lease& lease : leases_) {
    if (&lease == &leases_[slot]) continue;
    room -= lease.spills ? held_in(lease, primary_) : static_cast<int>(lease.blocks.size() + lease.writing.size()) + 1;
  }
  return ceil_div(static_cast<int>(tokens.size()), block_tokens_) + 1 <= room;
}

void KvStore::restart(Lease& lease) {
  truncate(lease, 0);
  lease.absorbed = lease.snapshot = lease.durable = lease.found_durable = 0;
  lease.unsettled = false;
}

// Restores the slot's state from the latest snapshot that `tokens` reach, if that is ahead of it. A restore that fails
// spoils the state and removes the snapshot, so the loop starts the sequence afresh and tries the next best.
void KvStore::resume(int slot, Tokens tokens) {
  Lease& lease = leases_[slot];
  while (true) {
    if (lease.unsettled) restart(lease);
    const Snapshots::Match match = snapshots_.find(tip(lease), tokens, lease.absorbed, lease.ticket.computed);
    // A snapshot that saved less than a block would not pay for itself.
    lease.branch =
        match.shared >= std::max(match.tokens, lease.snapshot) + BlockFormat::kDefaultTokens ? match.shared : 0;
    if (match.parent == nullptr) return;
    truncate(lease, lease.blocks.size());
    lease.unsettled = true;
    if (!snapshots_.restore(slot, match, tokens, rank_at(lease, std::max(match.parent->rank.depth - 1, 0)))) continue;
    lease.unsettled = false;
    lease.absorbed = lease.snapshot = match.tokens;
    lease.found_durable = std::max(lease.found_durable, match.durable);
    lease.durable = std::max(lease.durable, match.durable);
    return;
  }
}

// The next length at which a step must end, so that a snapshot can be taken. Periodic snapshots lie on blocks'
// boundaries, where other sequences may use them.
int KvStore::next_snapshot(const Lease& lease) const {
  if (lease.is_private()) return INT32_MAX;
  const int boundary = round_up(lease.length + 1, block_tokens_);
  const int latest = (lease.snapshot + longest_interval_) / block_tokens_ * block_tokens_;
  const bool overdue = lease.length >= lease.snapshot + snapshot_interval_;
  int next = overdue ? boundary : std::max(boundary, latest);
  for (const int point : {stable_point(lease.ticket), lease.branch}) {
    if (point > lease.length) next = std::min(next, point);
  }
  return next;
}

// A snapshot ranks with the last whole block before it, since whoever shares that block can use the snapshot.
void KvStore::take_snapshot(int slot, Tokens tokens) {
  Lease& lease = leases_[slot];
  if (!snapshots_.needed() || lease.is_private() || lease.unsettled || lease.length != lease.absorbed) return;
  if (std::exchange(lease.snapshot, lease.length) == lease.length) return;
  // The stable point is the likeliest to be used, so a snapshot taken just before it must not keep it off the disk.
  const int before = lease.length == stable_point(lease.ticket) ? lease.found_durable : lease.durable;
  const bool durable = snapshots_.is_worth_the_disk(lease.length, before);
  if (durable) lease.durable = lease.length;
  snapshots_.save(slot, tip(lease), tokens.first(lease.length),
                  rank_at(lease, std::max<size_t>(lease.blocks.size(), 1) - 1), durable);
}

// Extends the sequence to `length` tokens, all within one block, with tokens that were found in `tier`.
void KvStore::note_found(Lease& lease, Tier tier, int length) const {
  lease.found.resize(ceil_div(length, block_tokens_));
  lease.found.back() = {tier, lease.found.back().tokens + length - lease.length};
  lease.length = length;
}

// Takes up the stored whole blocks that continue the sequence. This also runs between prefill chunks, and so finds what
// another sequence has computed since, and what follows a block that had to be recomputed.
void KvStore::take_whole_blocks(Lease& lease, Tokens tokens) {
  for (size_t index = lease.blocks.size(); (index + 1) * block_tokens_ <= tokens.size(); ++index) {
    const auto [block, common] =
        PrefixTree::best_match(tip(lease), tokens.subspan(index * block_tokens_, block_tokens_));
    if (common < block_tokens_) return;
    note_found(lease, block->home().value().tier, static_cast<int>(index + 1) * block_tokens_);
    pager_.use(*block, rank_at(lease, index));
    lease.blocks.push_back(block);
    add_ends(lease, *block, block_tokens_);
    truncate(lease, index + 1);  // Whatever was being written is now behind.
  }
}

// Extends the prefix hit into the next block, by copy-on-write: the sequence will write after the tokens that it takes.
// Getting a slot may evict the block that was matched, so the match is made again afterwards.
void KvStore::take_part_of_block(Lease& lease, Tokens tokens) {
  if (!lease.writing.empty() || lease.is_private()) return;
  const PrefixTree::Match before = find_part_of_block(lease, tokens);
  if (before.block == nullptr) return;
  const Place home = before.block->home().value();
  lease.writing.push_back(take(primary_));
  if (home.tier == primary_ && home.slot == lease.writing.back().slot) {
    return note_found(lease, primary_, lease.length + before.tokens);  // It was evicted for us, and its bytes remain.
  }
  const auto [source, common] = find_part_of_block(lease, tokens);
  if (source == nullptr) return;
  const Tier tier = source->home().value().tier;
  if (pager_.copy_out({&source, 1}, lease.writing.back())) note_found(lease, tier, lease.length + common);
}

// The block from which the sequence may take tokens after its last whole block, and how many.
PrefixTree::Match KvStore::find_part_of_block(Lease& lease, Tokens tokens) {
  const int left = static_cast<int>(tokens.size()) - lease.length;
  const Tokens rest = tokens.subspan(lease.length, std::min(left, block_tokens_));
  PrefixTree::Match match = tree_.longest_end(tip(lease), rest);
  if (snapshots_.needed()) {  // The snapshot has decided how far the hit goes.
    const int wanted = lease.absorbed - lease.length;
    if (wanted >= block_tokens_) return {};
    if (match.tokens < wanted) return PrefixTree::best_match(tip(lease), rest.first(wanted));
    return {match.block, wanted};
  }
  const bool prompt_ends_here = left <= block_tokens_ && std::ssize(tokens) == lease.ticket.prompt_tokens;
  if (prompt_ends_here && match.tokens < left) {
    if (Block* block = guess_end(lease, rest)) match = {block, left};
  }
  match.tokens = std::min({match.tokens, left - 1, block_tokens_ - 1});
  return match.tokens > 0 ? match : PrefixTree::Match{};
}

// Blocks from a disk that did not record their ends must still serve a repeat of their prompts, so any prompt that such
// a block holds whole is taken for a repeat. That would let a client extend a guess a token at a time, so after a few
// wrong guesses these blocks are taken to have no further ends.
Block* KvStore::guess_end(Lease& lease, Tokens rest) {
  constexpr int kMostWrongGuesses = 4;
  if (lease.has_guessed) return nullptr;
  Block& parent = tip(lease);
  Block* block = PrefixTree::guess_end(parent, rest);
  lease.has_guessed = block == nullptr;
  if (parent.has_unrecorded_children && parent.wrong_guesses >= kMostWrongGuesses) {
    parent.has_unrecorded_children = false;
    for (const auto& [tokens, child] : parent.children) {
      if (!std::exchange(child->ends.complete, true)) pager_.save_ends(*child);
    }
  }
  return block;
}

// Decides which tier each of the sequence's blocks is to be read from. Blocks that are in the primary tier stay as far
// as there is room, and the rest of them are demoted at once. Blocks that should move up a tier are listed in
// `promotions`. The sequence is first cut back to before any block that was lost.
void KvStore::place(Lease& lease) {
  // A spilled sequence counts what each tier holds of it, so promotions that are under way must land first.
  if (lease.spills) pager_.finish_promotions();
  const auto lost = std::ranges::find_if(lease.blocks, [](const Block* block) { return !block->home(); });
  if (lost != lease.blocks.end()) truncate(lease, lost - lease.blocks.begin());

  // Blocks shared with other sequences must stay. They count against this one's room, since the others may leave at any
  // time.
  int room = pager_.capacity(primary_) - (lease.spills ? window_ : 0) - lease.yielded;
  for (const Block* block : lease.blocks) {
    if (block->is_in(primary_) && block->users > 1) --room;
  }
  for (Block* block : lease.blocks) {
    if (!block->is_in(primary_) || block->users > 1) continue;
    if (room <= 0) pager_.demote(*block);
    --room;
  }

  // The other blocks fill what is left of the primary tier, and then those on disk fill what is left of host RAM.
  lease.promotions.clear();
  int room_on_host = primary_ == kHostTier ? 0 : pager_.capacity(kHostTier);
  std::vector<int> on_disk;
  for (int index = 0; index < std::ssize(lease.blocks); ++index) {
    const Block& block = *lease.blocks[index];
    if (block.is_in(primary_)) continue;
    if (room-- > 0) {
      lease.promotions.push_back({index, primary_});
    } else if (block.is_in(kHostTier)) {
      --room_on_host;
    } else {
      on_disk.push_back(index);
    }
  }
  for (int i = 0; i < std::min<int64_t>(room_on_host, std::ssize(on_disk)); ++i)
    lease.promotions.push_back({on_disk[i], kHostTier});
  lease.placed = true;
}

// Starts the lease's promotions, a few at a time. Returns whether all have arrived.
bool KvStore::advance_promotions(Lease& lease) {
  int under_way = 0;
  for (auto at = lease.promotions.begin(); at != lease.promotions.end() && under_way < pager_.depth();) {
    Block& block = *lease.blocks[at->index];
    const auto home = block.home();
    if (!home) {
      lease.placed = false;
      return false;
    }
    const bool arrived = home->tier <= at->tier;
    if (!arrived && pager_.promote(block, at->tier)) {
      ++under_way;
      ++at;
    } else if (!arrived && at->tier == primary_) {
      overcommitted();
    } else {
      at = lease.promotions.erase(at);
    }
  }
  return lease.promotions.empty();
}

// Blocks form a tree, so two sequences that have parted never meet again.
int KvStore::common_blocks(int slot, int other) const {
  const std::vector<Block*>& own = leases_[slot].blocks;
  const std::vector<Block*>& others = leases_[other].blocks;
  const auto indices = std::views::iota(size_t{0}, std::min(own.size(), others.size()));
  const auto parting = std::ranges::partition_point(indices, [&](size_t i) { return own[i] == others[i]; });
  return static_cast<int>(parting - indices.begin());
}

int KvStore::reusable_blocks(int slot, int tokens) const {
  const std::vector<Block*>& blocks = leases_[slot].blocks;
  int count = std::min(tokens / block_tokens_, static_cast<int>(blocks.size()));
  while (snapshots_.needed() && count > 0 && !blocks[count - 1]->has_snapshot()) --count;
  return count;
}

Place KvStore::take(Tier tier) {
  const auto slot = pager_.take(tier);
  if (!slot) overcommitted();
  return {tier, *slot};
}

// A pass that outgrows the primary tier puts its first blocks in host RAM, and if it can, so many that the window stays
// free for other sequences meanwhile. Its last blocks are always in the primary tier, where decode goes on writing.
std::span<const Place> KvStore::reserve(int slot, int count) {
  constexpr int kLeastInPrimary = 2;
  Lease& lease = open_lease(slot);
  const int wanted = ceil_div(lease.length + count, block_tokens_) - static_cast<int>(lease.blocks.size());
  int to_host = 0;
  if (lease.spills && std::ssize(lease.writing) < wanted && wanted > primary_room(lease)) {
    to_host = std::min(wanted - std::max(kLeastInPrimary, primary_room(lease) - window_), host_room(lease));
  }
  while (std::ssize(lease.writing) < wanted) lease.writing.push_back(take(to_host-- > 0 ? kHostTier : primary_));
  lease.places.clear();
  for (const Block* block : lease.blocks) {
    const std::optional<Place> home = block->home();
    if (!home) throw BlockLost(static_cast<int>(lease.places.size()));
    lease.places.push_back(*home);
  }
  lease.places.insert(lease.places.end(), lease.writing.begin(), lease.writing.end());
  lease.unsettled = true;
  return lease.places;
}

int KvStore::most_rows(int slot, bool may_take_block) const {
  const Lease& lease = leases_[slot];
  const int rows = (may_take_block && !lease.spills ? 2 : 1) * block_tokens_ - lease.length % block_tokens_;
  return snapshots_.needed() ? std::min(rows, next_snapshot(lease) - lease.length) : rows;
}

void KvStore::trim(int slot) {
  Lease& lease = open_lease(slot);
  while (lease.writing.size() > 1) give_back_last(lease);
}

void KvStore::commit(int slot, Tokens tokens, int count) {
  Lease& lease = open_lease(slot);
  const auto room = static_cast<int>(lease.blocks.size() + lease.writing.size()) * block_tokens_;
  MORAINE_CHECK(lease.length + count <= std::min<int64_t>(room, std::ssize(tokens)),
                "slot {} commits {} tokens that it did not reserve", slot, count);
  const int due = next_snapshot(lease);
  lease.absorbed = lease.length += count;
  lease.unsettled = false;
  while (std::ssize(lease.blocks) < lease.length / block_tokens_) {
    seal(lease, tokens.subspan(lease.blocks.size() * block_tokens_, block_tokens_));
  }
  const bool ends_interval = lease.length % block_tokens_ == 0 && lease.length >= lease.snapshot + snapshot_interval_;
  if (lease.length >= due || ends_interval) take_snapshot(slot, tokens);
}

// Turns the first slot that is being written into an immutable block of the tree. If another sequence got there first,
// the two share its copy, unless that is only on disk and may be damaged: then the new one replaces it.
void KvStore::seal(Lease& lease, Tokens tokens) {
  MORAINE_CHECK(!lease.writing.empty(), "a block is sealed that nothing wrote");
  const double rank = rank_at(lease, lease.blocks.size());
  Block& block = tree_.child(tip(lease), tokens);
  pager_.use(block, rank);
  lease.blocks.push_back(&block);
  pager_.drop_if_unchecked(block);
  pager_.assign(block, lease.writing.front());
  lease.writing.pop_front();
  pager_.want_saved(block);
  if (lease.spills) lease.placed = false;
  add_ends(lease, block, static_cast<int>(tokens.size()));
  absorb_shorter_siblings(block);
}

// A block replaces the sibling blocks that hold only a prefix of its tokens, and inherits their prompt ends.
void KvStore::absorb_shorter_siblings(Block& block) {
  bool changed = false;
  for (size_t length = 1; length < block.tokens.size(); ++length) {
    Block* shorter = PrefixTree::shorter_sibling(block, length);
    if (shorter == nullptr) continue;
    for (const int offset : shorter->ends.offsets) changed |= tree_.add_end(block, offset);
    pager_.forget(*shorter);
  }
  if (changed) pager_.save_ends(block);
}

void KvStore::lose(int slot, int index) {
  constexpr int kMostLosses = 64;
  Lease& lease = leases_[slot];
  pager_.lose(*lease.blocks[index]);
  lease.placed = false;
  if (++lease.losses > kMostLosses + lease.length / block_tokens_) {
    fail(Fault::kInternal, "the KV disk tier keeps returning damaged blocks: check its disk");
  }
}

ByTier<int> KvStore::found(int slot) const {
  ByTier<int> tokens{};
  for (const Found& part : leases_[slot].found) tokens[part.tier] += part.tokens;
  return tokens;
}

void KvStore::pump(bool wait) {
  pager_.pump(wait);
  if (pager_.notice_disk_loss()) {
    for (Lease& lease : leases_) lease.placed = false;
  }
  if (!keeps_idle_blocks_) pager_.vacate(primary_);
}

// A long conversation has no sequence between its turns, and a short request may come between them. Waiting some steps
// spares it a round trip to RAM, and by then the missing experts have cost about as much as that trip.
void KvStore::repay() {
  constexpr int kPatience = 32;
  if (borrowed() == 0) return;
  int needed = 0;
  for (const Lease& lease : leases_) {
    if (lease.spills) needed += pager_.capacity(kDeviceTier);
    if (lease.root != nullptr) needed += static_cast<int>(lease.blocks.size() + lease.writing.size()) + 2;
    needed = std::min(needed, pager_.capacity(kDeviceTier));
  }
  spare_steps_ = needed < pager_.vram_size() ? spare_steps_ + 1 : 0;
  if (spare_steps_ >= kPatience) pager_.shrink(needed, repaid_at_once_);
}

void KvStore::check_invariants() const {
  std::vector<Place> lent;
  std::unordered_map<const Block*, int> users;
  for (int slot = 0; slot < std::ssize(leases_); ++slot) {
    const Lease& lease = leases_[slot];
    const auto whole = static_cast<int>(lease.blocks.size());
    const auto held = whole + static_cast<int>(lease.writing.size());
    MORAINE_CHECK(lease.root != nullptr || held == 0, "slot {} is closed, and holds blocks", slot);
    MORAINE_CHECK(lease.length >= whole * block_tokens_ && lease.length <= held * block_tokens_,
                  "slot {} has {} tokens in {} blocks, of which {} are whole", slot, lease.length, held, whole);
    const Block* parent = lease.root;
    for (const Block* block : lease.blocks) {
      MORAINE_CHECK(block->parent == parent && std::ssize(block->tokens) == block_tokens_,
                    "block {} does not continue the sequence in slot {}", block->id, slot);
      ++users[block];
      parent = block;
    }
    lent.insert(lent.end(), lease.writing.begin(), lease.writing.end());
  }
  for (const Block* block : tree_.blocks()) {
    MORAINE_CHECK(block->users == users[block], "block {} counts {} users, and has {}", block->id, block->users,
                  users[block]);
  }
  tree_.check_invariants();
  pager_.check_invariants(lent);
}

}  // namespace moraine
