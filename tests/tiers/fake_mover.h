#pragma once

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <utility>

#include "tiers/mover.h"

namespace moraine::test {

// Tiers whose slots hold a number for each token, and whose copies are late, out of order, and sometimes fail. It
// checks the rules that a real mover relies on.
class FakeMover final : public Mover {
 public:
  using Contents = std::vector<uint64_t>;

  FakeMover(ByTier<int> capacity, int block_tokens, unsigned seed) : random_(seed) {
    for (const Tier tier : kTiers) slots_[tier].assign(capacity[tier], Contents(block_tokens));
  }

  double failure_rate = 0;
  ByTier<int> copies_to = {};

  // The slots of the VRAM tier from `first` to `end` are borrowed, and have no memory until resize_vram() says so.
  void lend_out(int first, int end) {
    vram_size_ = first;
    vram_capacity_ = end;
  }
  int vram_size() const { return vram_size_; }

  Contents& at(Place place) {
    EXPECT_FALSE(place.tier == kDeviceTier && place.slot >= vram_size_ && place.slot < vram_capacity_)
        << "slot " << place.slot << " is the expert cache's";
    return slots_[place.tier].at(place.slot);
  }
  bool is_being_written(Place place) const {
    return std::ranges::any_of(under_way_, [&](const Copy& copy) { return same(copy.to, place); });
  }
  bool is_being_read(Place place) const {
    return std::ranges::any_of(under_way_, [&](const Copy& copy) { return same(copy.from, place); });
  }

  // Makes later reads of a disk slot fail, until it is written again.
  void damage(int disk_slot) {
    if (records_.contains(disk_slot)) damaged_.insert(disk_slot);
  }
  bool is_damaged(int disk_slot) const { return damaged_.contains(disk_slot) || removed_.contains(disk_slot); }
  // As when someone removes the disk tier's folder.
  void remove_files() {
    for (const auto& [slot, entry] : std::exchange(records_, {})) {
      removed_.insert(slot);
      std::ranges::fill(at({kDiskTier, slot}), 0);
    }
    lost_ = true;
  }
  // As if a release that kept no notes had written the disk.
  void forget_ends() {
    for (auto& [slot, entry] : records_) entry.record.ends = {.complete = false};
  }

  const std::map<int, DiskStore::Stored>& records() const { return records_; }
  // Whether any slot of any tier has such a value, used or not.
  template <class Predicate>
  bool any_value(const Predicate& predicate) const {
    return std::ranges::any_of(slots_, [&](const std::vector<Contents>& tier) {
      return std::ranges::any_of(tier, [&](const Contents& values) { return std::ranges::any_of(values, predicate); });
    });
  }

  // What a new process would find after this one was killed.
  std::vector<DiskStore::Stored> crash() {
    under_way_.clear();
    for (const Tier tier : {kDeviceTier, kHostTier}) {
      for (Contents& contents : slots_[tier]) std::ranges::fill(contents, 0);
    }
    std::vector<DiskStore::Stored> stored;
    stored.reserve(records_.size());
    for (auto at = records_.begin(); at != records_.end();) {
      const auto [slot, entry] = *at++;
      entry.record.is_transient() ? erase(slot) : stored.push_back(entry);
    }
    return stored;
  }

  void start(Copy copy) override {
    EXPECT_FALSE(is_being_written(copy.from) || is_being_written(copy.to) || is_being_read(copy.to));
    if (copy.from.tier == kDiskTier && is_unaffected(copy.from.slot)) {
      EXPECT_TRUE(records_.contains(copy.from.slot));
    }
    if (copy.to.tier == kDiskTier) void_record(copy.to.slot);
    std::ranges::fill(at(copy.to), 0);
    ++copies_to[copy.to.tier];
    under_way_.push_back(std::move(copy));
  }

  std::vector<Completion> poll(bool wait) override {
    EXPECT_TRUE(!wait || !under_way_.empty()) << "waiting for nothing";
    std::ranges::shuffle(under_way_, random_);
    std::vector<Completion> done;
    while (!under_way_.empty() && ((wait && done.empty()) || random_() % 3 == 0)) {
      const Copy copy = std::move(under_way_.back());
      under_way_.pop_back();
      const bool ok = !std::bernoulli_distribution(failure_rate)(random_) &&
                      !(copy.from.tier == kDiskTier && is_damaged(copy.from.slot));
      if (ok) at(copy.to) = at(copy.from);
      if (ok && copy.to.tier == kDiskTier) records_[copy.to.slot] = {copy.to.slot, copy.record, ++sequence_};
      done.push_back({copy.ticket, ok});
    }
    return done;
  }

  void wipe(Place place) override {
    EXPECT_FALSE(is_being_read(place) || is_being_written(place));
    std::ranges::fill(at(place), 0);
  }

  // What the experts write over a slot spares no private remains: those must have been wiped.
  void resize_vram(int slots) override {
    EXPECT_LE(slots, vram_capacity_);
    for (int slot = slots; slot < vram_size_; ++slot) {
      EXPECT_FALSE(is_being_read({kDeviceTier, slot}) || is_being_written({kDeviceTier, slot}));
    }
    for (int slot = vram_size_; slot < slots; ++slot) std::ranges::fill(slots_[kDeviceTier][slot], 0);
    vram_size_ = slots;
  }

  void erase(int disk_slot) override {
    EXPECT_FALSE(is_being_read({kDiskTier, disk_slot}) || is_being_written({kDiskTier, disk_slot}));
    if (holds(disk_slot) && records_[disk_slot].record.is_transient()) wipe({kDiskTier, disk_slot});
    void_record(disk_slot);
  }
  void touch(int disk_slot) override {
    if (is_unaffected(disk_slot)) records_.at(disk_slot).sequence = ++sequence_;
  }
  void set_ends(int disk_slot, const PromptEnds& ends) override {
    if (is_unaffected(disk_slot)) records_.at(disk_slot).record.ends = ends;
  }
  bool take_disk_loss() override { return std::exchange(lost_, false); }
  bool holds(int disk_slot) const override { return records_.contains(disk_slot); }

 private:
  bool is_unaffected(int disk_slot) const { return !removed_.contains(disk_slot); }
  static bool same(Place a, Place b) { return a.tier == b.tier && a.slot == b.slot; }
  void void_record(int disk_slot) {
    records_.erase(disk_slot);
    damaged_.erase(disk_slot);
    removed_.erase(disk_slot);
  }

  std::mt19937 random_;
  ByTier<std::vector<Contents>> slots_;
  std::vector<Copy> under_way_;
  std::map<int, DiskStore::Stored> records_;
  std::set<int> damaged_;
  std::set<int> removed_;
  bool lost_ = false;
  int vram_size_ = 0;
  int vram_capacity_ = 0;
  uint64_t sequence_ = 0;
};

}  // namespace moraine::test
