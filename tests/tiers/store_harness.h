#pragma once

#include <numeric>

#include "core/error.h"
#include "core/ops/sampling.h"
#include "tests/tiers/fake_mover.h"
#include "tiers/kv_store.h"

namespace moraine::test {

using Tokens = std::vector<TokenId>;

inline constexpr int kBlock = 16;

inline Tokens count_from(TokenId first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

inline Tokens operator+(Tokens head, const Tokens& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

// Drives a store as the engine does. A token's "keys" are a hash of its scope, it and all before it, so a step that
// reads any other block than the right one, whole, is caught. So is one that starts from any other state than its
// prefix's.
class Harness {
 public:
  Harness(ByTier<int> blocks, unsigned seed = 1, int state_blocks = 0, int borrowed = 0)
      : format(std::array{KvShape{1, 8}}, DType::kF16, kBlock,
               {.floats = state_blocks * BlockFormat::kSliceAlignment / sizeof(float)}),
        sizes{blocks[kDeviceTier], blocks[kHostTier], blocks[kDiskTier], 3, 0, 64, 0, borrowed},
        mover({sizes.device_blocks() + sizes.slots * format.state_blocks(sizes.context), sizes.host_blocks,
               sizes.disk_blocks},
              kBlock, seed) {
    restart();
  }

  void restart() {
    mover.lend_out(sizes.own_device_blocks(), sizes.device_blocks());
    store.emplace(format, sizes, BlockKey{1, 2}, mover, mover.crash());
  }

  // A request, from its admission on. Its `secret` seeds its keys, and is its own alone if it is private.
  struct Admitted {
    KvStore::Ticket ticket;
    uint64_t secret = 0;
  };
  Admitted admit(const Tokens& prompt, const KvStore::Sharing& sharing = {}) {
    const uint64_t secret = sharing.uses_cache ? std::hash<std::string_view>()(sharing.scope) : ++private_requests_;
    return {store->admit(prompt, sharing), secret};
  }
  void open(int slot, const Admitted& request) {
    secrets_[slot] = request.secret;
    is_private_[slot] = !request.ticket.scope;
    store->open(slot, request.ticket);
  }

  // Whether any slot, even a free one, has keys or state that a private request wrote.
  bool has_private_remains() const {
    return mover.any_value([&](uint64_t value) { return private_values_.contains(value); });
  }

  // One step of at most `most` tokens. Returns whether all of `tokens` are now cached.
  bool step(int slot, const Tokens& tokens, int most = 64, int others = 0) {
    const bool done = unchecked_step(slot, tokens, most, others);
    store->check_invariants();
    return done;
  }

  bool unchecked_step(int slot, const Tokens& tokens, int most, int others) {
    store->pump(false);
    const int count = std::min(most, store->prepare(slot, tokens, others));
    if (count == 0) {
      store->pump(store->busy());
      return false;
    }
    const int cached = store->cached(slot);
    const auto places = store->reserve(slot, count);
    EXPECT_EQ(std::ssize(places), ceil_div(cached + count, kBlock));
    advance_state(slot, tokens, cached, count);
    uint64_t keys = secrets_[slot];
    for (int position = 0; position < cached + count; ++position) {
      const Place place = places[position / kBlock];
      if (place.tier == kDiskTier && mover.is_damaged(place.slot)) {
        store->lose(slot, position / kBlock);
        return false;
      }
      if (!store->spills(slot) && place.tier != sizes.primary_tier())
        throw std::logic_error("a block is not in the primary tier");
      keys = random_bits(keys, tokens[position]);
      uint64_t& stored = mover.at(place)[position % kBlock];
      if (position >= cached) {
        EXPECT_EQ(place.tier, sizes.primary_tier());
        EXPECT_FALSE(mover.is_being_read(place) || mover.is_being_written(place));
        stored = keys;
        if (is_private_[slot]) private_values_.insert(keys);
      } else if (stored != keys) {
        throw std::logic_error(fmt::format("position {} in tier {} is wrong", position, static_cast<int>(place.tier)));
      }
    }
    store->commit(slot, tokens, count);
    if (count == 1) store->repay();
    return cached + count == std::ssize(tokens);
  }

  // As on a device, this is done even by a step that then fails.
  void advance_state(int slot, const Tokens& tokens, int cached, int count) {
    const auto after = [&](int length) {
      return std::accumulate(tokens.begin(), tokens.begin() + length, ~secrets_[slot], random_bits);
    };
    Place place = sizes.state_of(slot, format);
    for (int piece = 0; piece < format.state_blocks(1); ++piece, ++place.slot) {
      EXPECT_FALSE(mover.is_being_read(place) || mover.is_being_written(place));
      if (cached > 0 && mover.at(place)[0] != after(cached) + piece) throw std::logic_error("the state is wrong");
      mover.at(place)[0] = after(cached + count) + piece;
      if (is_private_[slot]) private_values_.insert(mover.at(place)[0]);
    }
  }

  // Runs a whole prompt and then `reply`, and returns the tokens of the prompt that were found in each tier.
  ByTier<int> run(Tokens tokens, const KvStore::Sharing& sharing = {}, const Tokens& reply = {}) {
    open(0, admit(tokens, sharing));
    while (!step(0, tokens)) {
    }
    const ByTier<int> found = store->found(0);
    for (const TokenId token : reply) {
      tokens.push_back(token);
      while (!step(0, tokens)) {
      }
    }
    store->close(0, tokens);
    settle();
    return found;
  }

  int reused(const Tokens& tokens, const KvStore::Sharing& sharing = {}, const Tokens& reply = {}) {
    const ByTier<int> found = run(tokens, sharing, reply);
    return std::reduce(found.begin(), found.end());
  }

  void settle() {
    do {
      store->pump(false);
    } while (store->busy());
    store->check_invariants();
  }

  const BlockFormat format;
  const KvSizes sizes;
  test::FakeMover mover;
  std::optional<KvStore> store;

 private:
  std::array<uint64_t, 3> secrets_{};
  std::array<bool, 3> is_private_{};
  uint64_t private_requests_ = 0;
  std::set<uint64_t> private_values_;
};

// Conversations that branch from each other, as a plain list of every sequence that was ever run.
class Histories {
 public:
  explicit Histories(std::mt19937& random) : random_(random) {}

  Tokens next(int longest) {
    Tokens tokens = seen_.empty() || random_() % 4 == 0 ? Tokens{} : seen_[random_() % seen_.size()];
    if (random_() % 2 == 0) tokens.resize(random_() % (tokens.size() + 1));
    const int added = 1 + static_cast<int>(random_() % (random_() % 8 == 0 ? longest : 40));
    for (int i = 0; i < added; ++i) tokens.push_back(static_cast<TokenId>(random_() % 3));
    tokens.resize(std::min<size_t>(tokens.size(), longest));
    return tokens;
  }

  void remember(const Tokens& tokens) { seen_.push_back(tokens); }

  // The hit that `tokens` are owed: all whole blocks in common with a sequence, or all of a sequence that they repeat.
  int longest_hit(const Tokens& tokens) const {
    const int findable = static_cast<int>(tokens.size()) - 1;
    int best = 0;
    for (const Tokens& old : seen_) {
      const auto common = static_cast<int>(std::ranges::mismatch(tokens, old).in1 - tokens.begin());
      const int hit = std::min(common, findable);
      best = std::max(best, common == std::ssize(old) ? hit : hit / kBlock * kBlock);
    }
    return best;
  }

 private:
  std::mt19937& random_;
  std::vector<Tokens> seen_;
};

}  // namespace moraine::test
