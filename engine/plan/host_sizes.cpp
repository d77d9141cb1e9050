// The part of size_plan() that divides RAM and the disk.
#include "cuda/footprint.h"
#include "engine/plan/overall_speed.h"
#include "engine/plan/scratch.h"
#include "engine/plan/sizing_terms.h"
#include "experts/vram/gpu_slots.h"
#include "tiers/disk/disk_store.h"

namespace moraine::sizing {
namespace {

using HostExperts = Appetite::HostExperts;
using KvRam = Appetite::KvRam;
using Partition = Plan::Partition;

// Beside a GPU, the most that an automatic host tier takes beyond one sequence's needs. Pinning RAM delays the start,
// and takes that RAM from everything else for good.
constexpr uint64_t kPinnedPrefixBytes = 8 * kGiB;
constexpr uint64_t kMostAutomaticDisk = 64 * kGiB;

uint64_t free_ram(const Terms& terms, const Plan& plan) { return host_budget(terms.model, plan).left(); }

uint64_t host_block_bytes(const Plan& plan) {
  return plan.format.bytes() + index_bytes(plan) + (plan.pins() ? cuda::page_table_ram(plan.format.bytes()) : 0);
}

int host_blocks_in(const Plan& plan, uint64_t bytes) {
  return static_cast<int>(std::min<uint64_t>(bytes / host_block_bytes(plan), kMostBlocks));
}

// A partition's experts as the host sees them, in bytes.
struct Lacking {
  uint64_t all = 0;       // 0 if the GPUs always hold them
  uint64_t absent = 0;    // on no GPU
  uint64_t lendable = 0;  // on a GPU until the KV cache borrows their slots
};

Lacking lacking_in(const Terms& terms, const Partition& partition) {
  const std::span<const ExpertLayer> layers = terms.model.layers_in(partition.layers);
  const ExpertPlacement& experts = partition.experts;
  const uint64_t all = bytes_of(layers);
  const uint64_t absent = all - slot_bytes(layers, experts.held(layers.size()));
  return {absent > 0 || experts.loans > 0 ? all : 0, absent, experts.loans * experts.loan_bytes};
}

// The host's stores of experts: one for each partition that lacks any, and all in one mode.
class Stores {
 public:
  Stores(const Terms& terms, Plan& plan) : terms_(terms), plan_(plan) {
    for (Partition& partition : plan.partitions) {
      const Lacking& own = each_.emplace_back(lacking_in(terms, partition));
      total = {total.all + own.all, total.absent + own.absent, total.lendable + own.lendable};
      if (own.all == 0) partition.experts.piece_bytes = 0;
    }
  }

  // A cache's bytes are shared out by what each partition may lack. It leaves `paged` bytes more to the page cache.
  void hold(HostMode mode, uint64_t bytes, uint64_t paged = 0) {
    plan_.host.experts = total.all > 0 ? bytes : 0;
    uint64_t kept = 0;
    for (size_t i = 0; i < each_.size(); ++i) {
      ExpertPlacement& experts = plan_.partitions[i].experts;
      experts.host = each_[i].all > 0 ? std::optional(mode) : std::nullopt;
      experts.host_cache = {};
      if (experts.host != HostMode::kCached) continue;
      const auto lacking = static_cast<double>(total.absent + total.lendable);
      const double share = static_cast<double>(each_[i].absent + each_[i].lendable) / lacking;
      const auto own = static_cast<uint64_t>(share * static_cast<double>(bytes));
      experts.host_cache = {std::max(own, HostStore::least_cache_bytes(layers_of(i))),
                            std::min(static_cast<double>(paged) / lacking, 1.0)};
      kept += std::min(HostStore::cached_expert_bytes(layers_of(i), experts.host_cache.bytes), each_[i].absent);
    }
    plan_.experts_on_disk = minus(total.absent, mode == HostMode::kCached ? kept : plan_.host.experts);
    plan_.paged_experts = std::min(paged, plan_.experts_on_disk + total.lendable);
  }

  uint64_t least_cache_bytes() const {
    uint64_t bytes = 0;
    for (size_t i = 0; i < each_.size(); ++i)
      bytes += each_[i].all > 0 ? HostStore::least_cache_bytes(layers_of(i)) : 0;
    return bytes;
  }

  // Leaves at least `bytes` of the experts in VRAM out of a copy, as evenly over the layers as their slots allow.
  // Returns whether the GPUs hold so many. With 0 the copy is whole again.
  bool fix_in_vram(uint64_t bytes) {
    if (bytes > total.all - total.absent) return false;
    std::vector<std::vector<int>> held;
    for (size_t i = 0; i < each_.size(); ++i) {
      ExpertPlacement& experts = plan_.partitions[i].experts;
      held.push_back(each_[i].all > 0 && bytes > 0 ? experts.held(layers_of(i).size()) : std::vector<int>());
      experts.fixed.assign(held.back().size(), 0);
    }
    uint64_t fixed = 0;
    while (fixed < bytes) {
      for (size_t i = 0; i < held.size(); ++i) {
        std::vector<int>& counts = plan_.partitions[i].experts.fixed;
        for (size_t l = 0; l < counts.size() && fixed < bytes; ++l) {
          if (counts[l] == held[i][l]) continue;
          ++counts[l];
          fixed += layers_of(i)[l].expert_bytes();
        }
      }
    }
    plan_.host.experts = total.all - fixed;
    return true;
  }

  Lacking total;

 private:
  std::span<const ExpertLayer> layers_of(size_t i) const { return terms_.model.layers_in(plan_.partitions[i].layers); }

  const Terms& terms_;
  Plan& plan_;
  std::vector<Lacking> each_;
};

int automatic_disk_blocks(const Terms& terms, const Plan& plan, uint64_t bytes) {
  if (!terms.machine.disk.fault.empty()) return 0;
  return static_cast<int>(std::min<int64_t>(DiskStore::slots_in(bytes, plan.format), kMostAutomaticBlocks));
}

// The most that the disk tier may take for a context that memory cannot hold. A small model's blocks are so small that
// their index can be the limit. It gets an eighth of the free RAM.
int64_t most_disk_blocks(const Terms& terms, const Plan& plan) {
  if (terms.disk_kv) return plan.kv.disk_blocks;
  const auto indexed = static_cast<int64_t>(free_ram(terms, plan) / 8 / index_bytes(plan));
  return std::min<int64_t>(automatic_disk_blocks(terms, plan, plan.disk.capacity / 2), plan.index_allowance + indexed);
}

// The RAM that an automatic host tier must have beside a copy of the experts.
uint64_t needed_for_kv(const Terms& terms, const Plan& plan) {
  if (terms.host_kv) return 0;
  const int64_t needed = plan.format.blocks_for(terms.least_context + plan.kv.rows) + 1;
  const int claimed = terms.appetite.kv_ram >= KvRam::kExperts ? likely_context(terms.model, terms.config)
                                                               : terms.appetite.kv_in_memory;
  const uint64_t alone = std::max(minus(needed, plan.kv.vram_blocks + most_disk_blocks(terms, plan)),
                                  minus(plan.format.blocks_for(claimed), plan.kv.vram_blocks));
  const int64_t tokens =
      plan.kv.vram_blocks > 0 ? 0 : std::min<int64_t>(terms.appetite.kv_before_dense, plan.kv.context);
  return std::max<uint64_t>(alone, tokens / plan.format.tokens()) * host_block_bytes(plan);
}

// With experts.mode=auto the choice is the first of these that works:
//
//   1. a pinned copy, from which the GPU can fetch misses itself. If RAM is a little short, the copy leaves out some of
//      the experts that are in VRAM;
//   2. an unpinned copy, if the driver refuses to pin, or the layout spares VRAM the page tables;
//   3. the model's files, mapped, if the experts that no GPU holds fit the page cache;
//   4. a cache of Moraine's own, which reads from the files on demand.
//
// Returns whether it is a copy, which is paid for before the KV tiers are sized. Where VRAM is RAM too, a copy would
// hold the GPU's experts twice.
bool hold_copy(const Terms& terms, Plan& plan, Stores& stores) {
  const std::string& mode = terms.config.experts.mode;
  const uint64_t all = stores.total.all;
  const bool is_wasteful = terms.machine.host.is_unified && stores.total.absent < all;
  if (mode == "mmap" || (mode == "auto" && (is_wasteful || terms.appetite.host_experts >= HostExperts::kMapped)))
    return false;
  const bool may_pin = mode == "pinned" || terms.appetite.host_experts == HostExperts::kPinned;
  const bool pins = may_pin && (!plan.has_gpu() || plan.choice.gpus.front().pin_refusal.empty());
  stores.hold(HostMode::kMmap, 0);
  const uint64_t kv = needed_for_kv(terms, plan);
  stores.hold(pins ? HostMode::kPinned : HostMode::kUnpinned, all);

  const auto over = [&](uint64_t more) {
    return minus(host_budget(terms.model, plan).used() + more, plan.host.capacity);
  };
  const uint64_t over_ram = over(kv + headroom(plan.host.capacity));
  const uint64_t over_cap = minus(all, terms.host_experts.value_or(all));
  if (over_ram == 0 && over_cap == 0) return true;
  if (pins && stores.fix_in_vram(std::max(over_ram, over_cap))) {
    allow_loans(terms, plan);
    // A partition that can lend nothing now, and lacks nothing, would keep a store that it never uses.
    const auto is_idle = [&](const Partition& partition) {
      return partition.experts.host && lacking_in(terms, partition).all == 0;
    };
    if (over(needed_for_kv(terms, plan)) == 0 && std::ranges::none_of(plan.partitions, is_idle)) return true;
    stores.fix_in_vram(0);
    allow_loans(terms, plan);
  }
  return over_cap == 0 && mode == "pinned";
}

// Sizes an automatic KV tier in RAM. `mapped` is the bytes of experts that want the same RAM.
//
// The tier starts from a share of the RAM that is spare, and grows to hold the part of a full context that VRAM cannot.
// It is then capped by what may be pinned and by what failed loads have taught. It gets what the appetite claims
// even at the experts' expense.
void size_host_kv(const Terms& terms, Plan& plan, uint64_t mapped) {
  KvSizes& kv = plan.kv;
  const int least = kv.host_blocks;
  const uint64_t room = free_ram(terms, plan) + least * host_block_bytes(plan);
  const int spare = host_blocks_in(plan, minus(room, mapped + 2 * headroom(plan.host.capacity)));
  const int context =
      plan.format.blocks_for(std::min(kv.context, terms.machine.company.most_kv_tokens.value_or(kv.context)));
  int64_t blocks = std::min<int64_t>(spare / 2, wanted_blocks(terms, plan));
  if (plan.has_gpu()) {
    blocks = std::min<int64_t>({spare / 4, wanted_blocks(terms, plan),
                                std::max(blocks_in(plan, kPinnedPrefixBytes), std::min(context, kv.borrowed_blocks))});
    if (terms.machine.host.is_unified) blocks = 0;
  }
  if (const int beyond = context - kv.vram_blocks; beyond > 0) {
    blocks =
        std::max<int64_t>(blocks, std::min(beyond + (kv.vram_blocks > 0 ? kv.window_blocks(plan.format) : 0), spare));
  }
  const Appetite& appetite = terms.appetite;
  const auto claim = [&](int tokens, uint64_t bytes) {
    const int lacking = std::min(plan.format.blocks_for(tokens), context) - kv.vram_blocks;
    blocks = std::max<int64_t>(blocks, std::min(lacking, host_blocks_in(plan, bytes)));
  };
  if (appetite.kv_ram != KvRam::kAmple) {
    const uint64_t kept = std::max(appetite.kv_ram == KvRam::kSpare ? mapped : 0, headroom(plan.host.capacity));
    claim(likely_context(terms.model, terms.config),
          minus(room, appetite.kv_ram == KvRam::kHeadroom ? headroom(plan.host.capacity) / 2 : kept));
  }
  if (plan.pins()) blocks = std::min<int64_t>(blocks, appetite.pinned_blocks);
  claim(std::max(appetite.kv_in_memory, kv.vram_blocks == 0 ? appetite.kv_before_dense : 0), room);
  kv.host_blocks =
      std::max(least, static_cast<int>(std::min<int64_t>(blocks, blocks_in(plan, terms.machine.host_kv_ceiling))));
}

// Adds the blocks that the least context still lacks: on disk, where they cost no expert its place, and then in RAM.
void cover_context(const Terms& terms, Plan& plan) {
  const auto grow = [&](int& blocks, int64_t most) {
    while (blocks < most && missing_blocks(terms, plan) > 0) {
      blocks = static_cast<int>(std::min(blocks + missing_blocks(terms, plan), most));
    }
  };
  if (missing_blocks(terms, plan) == 0) return;
  grow(plan.kv.disk_blocks, most_disk_blocks(terms, plan));
  if (!terms.host_kv) grow(plan.kv.host_blocks, plan.kv.host_blocks + host_blocks_in(plan, free_ram(terms, plan)));
}

// Experts that are not copied get what the KV tiers leave. Unlike the page cache, a cache of our own gives nothing
// back, so the headroom holds experts only as the page cache's.
void hold_rest(const Terms& terms, Plan& plan, Stores& stores) {
  stores.hold(HostMode::kMmap, 0);
  const uint64_t free = free_ram(terms, plan);
  const uint64_t budget = minus(free, headroom(plan.host.capacity));
  const HostExperts first = terms.appetite.host_experts;
  const bool is_asked_for = terms.config.experts.mode == "mmap" || first == HostExperts::kMapped;
  const uint64_t lacking = stores.total.absent + stores.total.lendable;
  const bool suits_map = first == HostExperts::kCached
                             ? lacking <= free
                             : stores.total.absent <= free || budget < stores.least_cache_bytes();
  if (is_asked_for || suits_map) {
    return stores.hold(HostMode::kMmap, std::min(lacking, free));
  }
  stores.hold(HostMode::kCached, 0);
  const uint64_t least = stores.least_cache_bytes();
  stores.hold(HostMode::kCached, minus(free_ram(terms, plan) + least, headroom(plan.host.capacity)));
  // Rounding up each partition's share may have overdrawn it.
  const Plan::Budget host = host_budget(terms.model, plan);
  if (host.used() > host.capacity) stores.hold(HostMode::kCached, minus(plan.host.experts, least));
  stores.hold(HostMode::kCached, plan.host.experts, free_ram(terms, plan));
}

}  // namespace

void fill_host(const Terms& terms, Plan& plan) {
  Stores stores(terms, plan);
  const Lacking& lacking = stores.total;
  const bool is_copied = lacking.all > 0 && hold_copy(terms, plan, stores);
  if (!is_copied && terms.host_experts && *terms.host_experts < lacking.all) {
    stores.hold(HostMode::kCached, *terms.host_experts);
  } else if (!is_copied && !terms.host_experts && terms.appetite.host_experts == HostExperts::kCached) {
    stores.hold(HostMode::kCached, 0);
  } else if (!is_copied) {
    stores.hold(HostMode::kMmap, terms.host_experts ? lacking.absent + lacking.lendable : 0);
  }
  require_room(terms, plan, host_budget(terms.model, plan), std::nullopt);

  const bool takes_rest = lacking.all > 0 && !is_copied && !terms.host_experts;
  const uint64_t mapped = takes_rest ? lacking.absent + lacking.lendable : 0;
  if (!terms.disk_kv) {
    const uint64_t bytes = std::min(plan.disk.capacity / 10, kMostAutomaticDisk);
    plan.kv.disk_blocks = std::min(automatic_disk_blocks(terms, plan, bytes), plan.index_allowance);
  }
  const KvSizes least = plan.kv;
  if (!terms.host_kv) size_host_kv(terms, plan, mapped);
  cover_context(terms, plan);
  // The tier in RAM may have left too little for the disk's index, which holds far more tokens for its size.
  if (!terms.host_kv && missing_blocks(terms, plan) > 0) {
    plan.kv = least;
    cover_context(terms, plan);
    size_host_kv(terms, plan, mapped);
  }
  plan.disk.kv = plan.kv.disk_blocks > 0 ? DiskStore::capacity_for(plan.kv.disk_blocks, plan.format) : 0;
  if (takes_rest) hold_rest(terms, plan, stores);
}

}  // namespace moraine::sizing
