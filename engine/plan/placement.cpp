#include "engine/plan/placement.h"

#include "core/units.h"
#include "cuda/footprint.h"
#include "engine/plan/drafting.h"
#include "engine/plan/gpu_experts.h"
#include "engine/plan/scratch.h"
#include "experts/vram/gpu_slots.h"
#include "tiers/disk/disk_store.h"

namespace moraine {
namespace {

// Tokens in a prefill chunk. A longer chunk reads each weight, and each staged key, for more tokens. A shorter one
// takes less scratch, and keeps other requests waiting less.
constexpr int kCpuChunk = 1024, kDeviceChunk = 2048, kStreamedChunk = 4096, kShortestChunk = 32;
// Tokens in a pass. Experts that are not in VRAM cross PCIe once a pass, which takes as long as a GPU does to compute
// ten or twenty thousand tokens. Without a GPU, reading them from disk takes as long as a few thousand.
constexpr int kStreamedPass = 32768, kDiskPass = 8192;
// A chunk gets no shorter than this for the sake of a longer pass.
constexpr int kShortestChunkOfPass = 1024;
constexpr int kDefaultParallel = 8;

constexpr int64_t kMostBlocks = 1 << 28;  // in a tier, so that their sum is an int
// In tokens. An automatic context must reach kLeastContext. KV for kUsefulTokens is worth more than keeping every
// expert in the same memory. A tier may hold kPrefixTokens, as a prefix cache, even if the running sequences need less.
constexpr int kLeastContext = 256, kUsefulTokens = 8192, kPrefixTokens = 65536;
// The cap on an automatic host tier beside a GPU, unless one sequence needs more. Pinning RAM delays the start, and
// takes that RAM from everything else for good.
constexpr uint64_t kMostPinnedKv = 8 * kGiB;
constexpr uint64_t kMostAutomaticDisk = 64 * kGiB;
constexpr int64_t kMostAutomaticDiskBlocks = 1 << 20;

uint64_t minus(uint64_t from, uint64_t taken) { return from - std::min(from, taken); }

// The default of server.parallel. Each slot's recurrent or windowed state is allocated whether or not a sequence runs
// there, so together the slots get at most an eighth of what the dense weights leave.
int automatic_parallel(const ModelOutline& model, const Plan& plan) {
  const uint64_t room = minus(plan.device.value_or(plan.host).capacity, model.dense_bytes) / 8;
  const uint64_t state = plan.format.state().bytes(kLongestContext);
  return static_cast<int>(std::clamp<uint64_t>(room / (state + 1), 1, kDefaultParallel));
}

// The lengths of prefill's steps, in tokens. Without a `pass` it is 0.
struct PrefillRows {
  int chunk = 0;
  int pass = 0;

  // The next to try, if these take too much memory.
  PrefillRows halved() const {
    if (pass > chunk) return chunk > kShortestChunkOfPass ? PrefillRows{chunk / 2, pass} : PrefillRows{chunk, pass / 2};
    return {chunk / 2, chunk / 2 == kShortestChunk ? 0 : pass / 2};
  }
};

// A plan that would fit, were it not for the VRAM that pinning takes.
struct NoRoomToPin : Error {
  NoRoomToPin(const Error& cause, uint64_t bytes)
      : Error(Fault::kDoesNotFit, fmt::format("{}, counting {} of VRAM for the driver's tables of pinned RAM",
                                              cause.what(), format_bytes(cuda::page_table_vram(bytes)))),
        pinned(bytes) {}
  uint64_t pinned;
};

// One try at a plan, for one PrefillRows and one number of sequences. Automatic sizes pin at most `most_pinned`
// bytes.
//
// The constructor makes the *floor*: the dense weights, scratch, the explicit sizes, and the least KV that works.
// finish() then grows the automatic sizes into what is left, VRAM first. Scratch depends on nearly every other size, so
// settle() recomputes the budgets after each change.
class Attempt {
 public:
  Attempt(const ModelOutline& model, const Machine& machine, const Config& config, Plan empty, PrefillRows rows,
          int sequences, uint64_t most_pinned)
      : model_(model),
        machine_(machine),
        config_(config),
        all_experts_(model.expert_bytes()),
        most_pinned_(most_pinned),
        plan_(std::move(empty)) {
    const int context = config.model.context.value_or(std::min(model.shape.trained_context, kLongestContext));
    plan_.limits = limits_for(model, rows.chunk, decode_rows(sequences), context, rows.pass);
    plan_.kv = {.slots = sequences, .context = context, .rows = plan_.limits.rows, .pass_rows = plan_.limits.pass_rows};
    least_context_ = config.model.context.value_or(std::min(context, kLeastContext));
    take_explicit_sizes();
  }

  // Whether the chunk's scratch leaves most of the memory to experts and KV: it may take a quarter of what the dense
  // weights leave. State and the driver's reserve do not count, since a shorter chunk would not shrink them.
  bool is_lean() {
    const uint64_t fixed =
        plan_.kv.state_blocks(plan_.format) * block_bytes() + (plan_.device ? gpu().driver_reserve : 0);
    const uint64_t scratch = minus(device_scratch(model_, plan_), fixed);
    // A streamed pass also has large buffers in RAM.
    if (plan_.limits.most_rows() > kDeviceChunk && plan_.host.scratch > plan_.host.capacity / 8) return false;
    return scratch <= minus(primary().capacity, model_.dense_bytes) / 4;
  }

  // How much RAM is pinned depends on what VRAM lacks, and the driver's page tables for pinned RAM take VRAM in turn.
  // So the memories are filled again from the floor until pin_allowance covers what is pinned, which one more round
  // nearly always does. An automatic context is then cut to what the tiers hold.
  Plan finish() {
    constexpr uint64_t kAllowanceUnit = 64 * kMiB;
    const Plan floor = plan_;
    fill();
    for (uint64_t pinned = 0; (pinned = pinned_bytes(model_, plan_)) > plan_.pin_allowance;) {
      plan_ = floor;
      plan_.pin_allowance = round_up(pinned, kAllowanceUnit);
      settle();
      try {
        fill();
      } catch (const Error& error) {
        throw NoRoomToPin(error, pinned);
      }
    }
    KvSizes& kv = plan_.kv;
    kv.context = static_cast<int>(std::min<int64_t>(kv.context, kv.longest_context(plan_.format)));
    plan_.limits = limits_for(model_, kv.rows, decode_rows(kv.slots), kv.context, kv.pass_rows);
    kv.rows = plan_.limits.rows;
    kv.pass_rows = plan_.limits.pass_rows;
    settle();
    place_table();
    return std::move(plan_);
  }

 private:
  // The most rows of a decode step.
  int decode_rows(int sequences) const {
    return std::max(sequences, std::min(kMostVerifiedRows, sequences * (plan_.speculation.most_drafts + 1)));
  }

  // A token reads a few rows of the table, and all of an expert. So the table gets only RAM that nothing else wanted.
  void place_table() {
    const uint64_t bytes = model_.shape.table.bytes();
    const bool is_spare = plan_.experts_on_disk == 0 && bytes + 2 * headroom() <= plan_.host.left();
    (is_spare ? plan_.host.table : plan_.table_on_disk) = bytes;
  }

  // Fills VRAM and then RAM and the disk. If the tiers together cannot hold the least context, it starts again with the
  // missing blocks forced into VRAM. So KV takes more than its share of VRAM only for tokens that nothing else can
  // hold.
  void fill() {
    const Plan floor = plan_;
    // VRAM gives up more than its share of experts only for tokens that nothing else can hold.
    for (int64_t least_vram = 0;; plan_ = floor) {
      if (plan_.device) fill_device(least_vram);
      fill_host();
      const int64_t missing = missing_blocks();
      if (missing == 0) break;
      if (!plan_.device || vram_kv_ || plan_.kv.vram_blocks < least_vram) refuse_context();
      least_vram = plan_.kv.vram_blocks + missing;
    }
  }

  Plan::Budget& primary() { return plan_.device ? *plan_.device : plan_.host; }
  const Machine::Gpu& gpu() const { return plan_.choice.gpus.front(); }
  uint64_t bytes_for(int64_t tokens) const { return ceil_div<int64_t>(tokens, plan_.format.tokens()) * block_bytes(); }
  uint64_t block_bytes() const { return plan_.format.bytes(); }
  int blocks_in(uint64_t bytes) const {
    return static_cast<int>(std::min<uint64_t>(bytes / block_bytes(), kMostBlocks));
  }
  uint64_t useful_kv() const { return bytes_for(std::min(plan_.kv.context, kUsefulTokens)); }
  // The most that an automatic tier in memory has a use for: a full context for every slot, or kPrefixTokens.
  uint64_t wanted_kv() const {
    return std::max(bytes_for(plan_.kv.context) * plan_.kv.slots, bytes_for(kPrefixTokens));
  }
  // The host memory that the store's index takes for a block of any tier.
  uint64_t index_bytes() const {
    KvSizes sizes{.vram_blocks = KvSizes::kLeastPrimaryBlocks};
    const uint64_t before = sizes.host_scratch(plan_.format);
    ++sizes.disk_blocks;
    return sizes.host_scratch(plan_.format) - before;
  }
  uint64_t host_block_bytes() const {
    return block_bytes() + index_bytes() + (plan_.pins() ? cuda::page_table_ram(block_bytes()) : 0);
  }
  int host_blocks_in(uint64_t bytes) const {
    return static_cast<int>(std::min<uint64_t>(bytes / host_block_bytes(), kMostBlocks));
  }

  // Brings the budgets in line with the sizes.
  void settle() {
    settle_drafter(model_, plan_);
    plan_.host.scratch = host_scratch(model_, plan_);
    plan_.host.kv = plan_.kv.host_blocks * block_bytes();
    plan_.disk.kv = plan_.kv.disk_blocks > 0 ? DiskStore::capacity_for(plan_.kv.disk_blocks, plan_.format) : 0;
    if (plan_.device) {
      plan_.device->scratch = device_scratch(model_, plan_);
      plan_.device->kv = plan_.kv.vram_blocks * block_bytes();
      for (const int place : plan_.further_in_use()) {
        plan_.further[place - 1].scratch = further_scratch(model_, plan_, plan_.choice.gpus[place]);
      }
    } else {
      plan_.host.scratch += device_scratch(model_, plan_);
    }
  }

  static std::optional<uint64_t> explicit_size(std::string_view key, const Size& size, const Plan::Budget& budget,
                                               std::string_view memory) {
    const auto bytes = size.resolve(budget.capacity);
    if (bytes > budget.capacity) {
      fail(Fault::kDoesNotFit, "{} asks for {}, but only {} of {} is available", key, format_bytes(*bytes),
           format_bytes(budget.capacity), memory);
    }
    return bytes;
  }

  // Automatic tiers start at the least that works.
  void take_explicit_sizes() {
    KvSizes& kv = plan_.kv;
    primary().dense = model_.dense_bytes;
    if (plan_.device) {
      vram_kv_ = explicit_size("kv.vram", config_.kv.vram, *plan_.device, "device memory");
      vram_experts_ = explicit_size("experts.vram", config_.experts.vram, *plan_.device, "device memory");
      kv.vram_blocks = vram_kv_ ? blocks_in(*vram_kv_) : KvSizes::kLeastPrimaryBlocks;
      place_gpu_experts(plan_, model_, vram_experts_.value_or(0), {});
    }
    host_kv_ = explicit_size("kv.host", config_.kv.host, plan_.host, "RAM");
    host_experts_ = explicit_size("experts.host", config_.experts.host, plan_.host, "RAM");
    kv.host_blocks = host_kv_ ? blocks_in(*host_kv_) : kv.vram_blocks == 0 ? KvSizes::kLeastPrimaryBlocks : 0;
    if (plan_.device && !gpu().pin_refusal.empty() && kv.device_blocks() == 0) {
      fail(Fault::kDoesNotFit, "with kv.vram at 0 the GPU must read its KV in pinned RAM, but it can pin none ({})",
           gpu().pin_refusal);
    }

    if (!machine_.disk.fault.empty() && config_.kv.disk.resolve(UINT32_MAX) > 0) {
      fail(Fault::kDoesNotFit, "kv.disk is set, but {}", machine_.disk.fault);
    }
    disk_kv_ = explicit_size("kv.disk", config_.kv.disk, plan_.disk, "disk");
    if (disk_kv_) kv.disk_blocks = disk_blocks_in(*disk_kv_, kMostBlocks);
    settle();
  }

  int disk_blocks_in(uint64_t bytes, int64_t most) const {
    return static_cast<int>(std::min<int64_t>(DiskStore::slots_in(bytes, plan_.format), most));
  }

  void require_room(const Plan::Budget& budget) const {
    if (budget.used() <= budget.capacity) return;
    const bool host = &budget == &plan_.host;
    const uint64_t index = host && disk_kv_ ? plan_.kv.disk_blocks * index_bytes() : 0;
    const char* experts = !host ? "experts.vram" : host_experts_ ? "experts.host" : "pinned experts";
    const char* kv = host ? (host_kv_ ? "kv.host" : "the least KV") : (vram_kv_ ? "kv.vram" : "the least KV");
    std::string parts;
    for (const auto& [what, bytes] : {std::pair{"dense weights", budget.dense},
                                      {"scratch", budget.scratch - index},
                                      {"the drafter", budget.drafter},
                                      {"the index of kv.disk", index},
                                      {kv, budget.kv},
                                      {experts, budget.experts}}) {
      if (bytes > 0) parts += fmt::format("{}{} {}", parts.empty() ? "" : ", ", what, format_bytes(bytes));
    }
    fail(Fault::kDoesNotFit, "the model needs {} of {} ({}), but only {} is available, which is {} too little",
         format_bytes(budget.used()),
         host                        ? "RAM"
         : &budget == &*plan_.device ? "device memory"
                                     : "a further GPU's memory",
         parts, format_bytes(budget.capacity), format_bytes(budget.used() - budget.capacity));
  }

  [[noreturn]] void refuse_context() const {
    const KvSizes& kv = plan_.kv;
    const bool off = kv.vram_blocks + kv.host_blocks + kv.disk_blocks == 0;
    fail(Fault::kDoesNotFit,
         "a context of {} tokens needs {} of KV cache, but its tiers hold {} tokens ({}kv.host {}, kv.disk {}){}{}",
         least_context_, format_bytes(bytes_for(least_context_)), off ? 0 : kv.longest_context(plan_.format),
         plan_.device ? fmt::format("kv.vram {}, ", format_bytes(plan_.device->kv)) : "", format_bytes(plan_.host.kv),
         format_bytes(plan_.disk.kv), machine_.disk.fault.empty() ? "" : ", since ", machine_.disk.fault);
  }

  // How many more blocks the least context needs, in any tier.
  int64_t missing_blocks() const {
    const KvSizes& kv = plan_.kv;
    const int64_t held = int64_t{kv.vram_blocks} + kv.host_blocks + kv.disk_blocks;
    const int needed = plan_.format.blocks_for(least_context_);
    if (held == 0) return needed;
    if (kv.longest_context(plan_.format) >= least_context_) return 0;
    // Tiers that the user sized set an automatic context, however short.
    if (!config_.model.context && (host_kv_ || vram_kv_)) return 0;
    const int64_t spilling = needed + kv.window_blocks(plan_.format) - held - kv.working_blocks();
    return std::clamp<int64_t>(spilling, 1, needed);
  }

  // Divides what the floor leaves of the primary GPU, in this order:
  //
  //   1. the staging buffers for experts that cross PCIe, if the GPUs will not hold every expert;
  //   2. an automatic KV tier, of at least `least_vram` blocks, whose index may take a quarter of the free RAM;
  //   3. the expert cache, which takes the rest and continues on the secondary GPUs.
  void fill_device(int64_t least_vram) {
    Plan::Budget& device = *plan_.device;
    require_room(device);
    const std::vector<uint64_t> further = further_rooms(plan_, model_, config_);
    // Whole experts leave a little of each GPU empty.
    const uint64_t slack = largest_expert(model_.layers);
    // The bytes of experts that the secondary GPUs leave to the primary one.
    uint64_t needed = all_experts_;
    for (const uint64_t room : further) needed = minus(needed, minus(room, slack));

    const uint64_t free = device.left();
    const uint64_t kv = vram_kv_ ? 0 : minus(std::max(useful_kv(), least_vram * block_bytes()), device.kv);
    if (const uint64_t held = vram_experts_.value_or(minus(free, kv)); held < needed) {
      const uint64_t spare = minus(free, minus(least_vram * block_bytes(), device.kv));
      const uint64_t expected = vram_experts_.value_or(vram_kv_ ? free : free - free / 4);
      plan_.experts.piece_bytes =
          piece_bytes_for(model_, minus(needed, std::min(held, expected)), spare, vram_experts_.has_value());
      settle();
    }
    if (!vram_kv_) {
      const uint64_t room = device.left() + device.kv;
      const uint64_t share = vram_kv_share(room, needed);
      const auto indexed = static_cast<int64_t>(plan_.host.left() / 4 / index_bytes());
      const int64_t blocks = std::min<int64_t>(blocks_in(std::min(share, wanted_kv())), indexed);
      plan_.kv.vram_blocks = static_cast<int>(
          std::clamp<int64_t>(std::max(blocks, least_vram), KvSizes::kLeastPrimaryBlocks, blocks_in(room)));
      settle();
    }
    place_gpu_experts(plan_, model_, vram_experts_.value_or(device.left()), further);
    settle();
    for (const Plan::Budget& budget : plan_.further) require_room(budget);
  }

  // How much of the `room` that KV and the expert cache compete for may go to KV. With `needed` bytes of experts on the
  // primary GPU, every expert is on some GPU.
  uint64_t vram_kv_share(uint64_t room, uint64_t needed) const {
    if (vram_experts_) return room;  // The cache has been paid for.
    if (all_experts_ + useful_kv() <= room) return room - all_experts_;
    if (needed + useful_kv() <= room) return std::min(room - needed, std::max(room / 4, useful_kv()));
    return all_experts_ > 0 ? room / 4 : room;
  }

  // Chooses how the host holds the experts, and sizes the automatic KV tiers in RAM and on disk. With experts.mode=auto
  // the choice is the first of these that works:
  //
  //   1. a pinned copy, from which the GPU can fetch misses itself. If RAM is a little short, the copy leaves out some
  //      of the experts that are in VRAM;
  //   2. an unpinned copy, if the driver refuses to pin or VRAM has no room for the page tables;
  //   3. the model's files, mapped, if the experts that no GPU holds fit the page cache;
  //   4. a cache of Moraine's own, which reads from the files on demand.
  //
  // A copy is paid for before the KV tiers are sized. Mapped or cached experts get what those tiers leave.
  void fill_host() {
    const uint64_t absent = all_experts_ - plan_.experts_in_vram();
    const bool capped = host_experts_ && *host_experts_ < all_experts_;
    const auto hold = [&](HostMode mode, uint64_t bytes) {
      plan_.experts.host = absent > 0 ? std::optional(mode) : std::nullopt;
      plan_.host.experts = absent > 0 ? bytes : 0;
      const bool cached = plan_.experts.host == HostMode::kCached;
      plan_.experts.host_cache_bytes = cached ? std::max(bytes, HostStore::least_cache_bytes(model_.layers)) : 0;
      settle();
    };
    // A copy holds every expert. With a mapping, only the experts that the GPUs lack need to stay in RAM.
    hold(HostMode::kPinned, all_experts_);
    const bool refused = plan_.device && !gpu().pin_refusal.empty();
    if (refused || (config_.experts.mode == "auto" && pinned_bytes(model_, plan_) > most_pinned_)) {
      hold(HostMode::kUnpinned, all_experts_);
    }
    const uint64_t kv_beside = (plan_.device || host_kv_ ? 0 : useful_kv()) + bytes_on_host_alone();
    const bool fits = plan_.host.used() + kv_beside + headroom() <= plan_.host.capacity;
    const bool pins_part = (capped || !fits) && pin_what_vram_lacks(kv_beside);
    const bool pin =
        pins_part || (!capped && (config_.experts.mode == "pinned" || (config_.experts.mode == "auto" && fits)));
    if (capped && !pin) hold(HostMode::kCached, *host_experts_);
    if (!capped && !pin) hold(HostMode::kMmap, std::min(absent, host_experts_.value_or(0)));
    require_room(plan_.host);

    const uint64_t mapped = pin || host_experts_ ? 0 : absent;
    if (!disk_kv_) plan_.kv.disk_blocks = automatic_disk_blocks(plan_.host.left());
    settle();
    if (!host_kv_) size_host_kv(mapped);
    if (mapped > 0) {
      // Unlike the page cache, a cache of our own gives nothing back, so it leaves more alone.
      const uint64_t budget = minus(plan_.host.left(), 2 * headroom());
      const bool pages = mapped <= plan_.host.left() || config_.experts.mode == "mmap" ||
                         budget < HostStore::least_cache_bytes(model_.layers);
      if (pages) {
        hold(HostMode::kMmap, std::min(mapped, plan_.host.left()));
      } else {
        hold(HostMode::kCached, budget);
      }
    }
    plan_.experts_on_disk =
        minus(absent, plan_.experts.host == HostMode::kCached
                          ? HostStore::cached_expert_bytes(model_.layers, plan_.experts.host_cache_bytes)
                          : plan_.host.experts);
  }

  // Shrinks a pinned copy until it fits, by fixing as few experts in VRAM as will do, and returns whether that worked.
  // The other slots stay a cache. With RAM to spare for it, KV gets its useful size too.
  bool pin_what_vram_lacks(uint64_t kv_beside) {
    if (plan_.experts.host != HostMode::kPinned || config_.experts.mode == "mmap") return false;
    const uint64_t over_ram = minus(plan_.host.used() + kv_beside + headroom(), plan_.host.capacity);
    const uint64_t least = std::max(over_ram, minus(all_experts_, host_experts_.value_or(all_experts_)));
    if (least == 0) return false;
    for (const uint64_t more : {over_ram > 0 && !host_kv_ ? useful_kv() : 0, uint64_t{0}}) {
      plan_.experts.fixed = fix_experts(model_, plan_, least + more);
      if (plan_.experts.fixed.empty()) continue;
      plan_.host.experts = all_experts_ - slot_bytes(model_.layers, plan_.experts.fixed);
      settle();
      if (plan_.host.used() + kv_beside <= plan_.host.capacity) return true;
    }
    plan_.experts.fixed.clear();
    plan_.host.experts = all_experts_;
    settle();
    return false;
  }

  // What automatic sizes leave for the rest of the machine.
  uint64_t headroom() const { return std::min(plan_.host.capacity / 32, 2 * kGiB); }

  // What an automatic host tier must hold, since the others cannot.
  uint64_t bytes_on_host_alone() const {
    if (host_kv_) return 0;
    const int64_t disk = disk_kv_ ? plan_.kv.disk_blocks : automatic_disk_blocks(plan_.host.left());
    const int64_t needed = plan_.format.blocks_for(least_context_ + plan_.kv.rows) + 1;
    return minus(needed, plan_.kv.vram_blocks + disk) * host_block_bytes();
  }

  // A small model's blocks are so small that their index, in RAM, can be the limit.
  int automatic_disk_blocks(uint64_t ram) const {
    if (!machine_.disk.fault.empty()) return 0;
    return disk_blocks_in(std::min(plan_.disk.capacity / 10, kMostAutomaticDisk),
                          std::min<int64_t>(static_cast<int64_t>(ram / 8 / index_bytes()), kMostAutomaticDiskBlocks));
  }

  // Sizes an automatic KV tier in RAM. `mapped` is the bytes of experts that want the same RAM as page cache.
  //
  // The tier starts from a share of the RAM that is spare, and grows to hold the part of a full context that VRAM
  // cannot. It is then capped by what may be pinned and by what failed loads have taught. Last, whatever the caps say,
  // it takes the blocks that the least context still lacks.
  void size_host_kv(uint64_t mapped) {
    KvSizes& kv = plan_.kv;
    const int least = kv.host_blocks;
    const uint64_t room = plan_.host.left() + least * host_block_bytes();
    const uint64_t spare = minus(room, mapped + headroom());
    const uint64_t pinned_cap = std::max(kMostPinnedKv, bytes_for(kv.context));
    // Where experts were left out of RAM, what is spare was made so for KV.
    const uint64_t share =
        !plan_.device ? spare / 2 : std::min(plan_.experts.fixed.empty() ? spare / 4 : spare, pinned_cap);
    uint64_t bytes = std::min(share, wanted_kv());
    if (kv.vram_blocks == 0) bytes = std::max(bytes, std::min(useful_kv(), std::max(spare, room / 8)));
    kv.host_blocks = std::min(blocks_in(bytes), host_blocks_in(room));
    if (const int beyond = plan_.format.blocks_for(kv.context) - kv.vram_blocks; beyond > 0) {
      // A context that was asked for stays out of the disk as far as RAM is spare. An automatic one takes only what the
      // disk cannot hold, and leaves half of that RAM alone.
      const int spilled = beyond + (kv.vram_blocks > 0 ? kv.window_blocks(plan_.format) : 0);
      const int in_ram = config_.model.context ? std::min(spilled, host_blocks_in(spare))
                                               : std::min(spilled - kv.disk_blocks, host_blocks_in(spare / 2));
      kv.host_blocks = std::max(kv.host_blocks, in_ram);
    }
    const uint64_t pinnable = minus(most_pinned_, plan_.experts.host == HostMode::kPinned ? plan_.host.experts : 0);
    kv.host_blocks = std::max(std::min(kv.host_blocks, blocks_in(std::min(machine_.host_kv_ceiling, pinnable))), least);

    const int most = host_blocks_in(room);
    while (kv.host_blocks < most && missing_blocks() > 0) {
      kv.host_blocks = static_cast<int>(std::min<int64_t>(kv.host_blocks + missing_blocks(), most));
    }
    settle();
  }

  const ModelOutline& model_;
  const Machine& machine_;
  const Config& config_;
  const uint64_t all_experts_;
  const uint64_t most_pinned_;
  int least_context_ = 0;
  std::optional<uint64_t> vram_kv_, host_kv_, disk_kv_, vram_experts_, host_experts_;  // the explicit sizes
  Plan plan_;
};

// Halves the prefill chunk or the pass, from `rows` down, until a plan is lean and fits. At the shortest chunk it
// halves an automatic number of sequences instead. If nothing fits, the error is that of the smallest attempt.
Plan fit_steps(const ModelOutline& model, const Machine& machine, const Config& config, const Plan& empty,
               PrefillRows rows, uint64_t most_pinned) {
  int sequences = config.server.parallel.value_or(automatic_parallel(model, empty));
  while (true) {
    Attempt attempt(model, machine, config, empty, rows, sequences, most_pinned);
    const bool shortest = rows.chunk == kShortestChunk;
    if (shortest && (config.server.parallel || sequences == 1)) return attempt.finish();
    try {
      if (shortest || attempt.is_lean()) return attempt.finish();
    } catch (const Error& error) {
      if (error.fault() != Fault::kDoesNotFit) throw;
    }
    if (shortest) {
      sequences /= 2;
    } else {
      rows = rows.halved();
    }
  }
}

}  // namespace

DType kv_type_for(const ModelShape& shape, const Config& config) {
  const DType type = config.kv.type == "q8_0" ? DType::kQ8_0 : DType::kF16;
  std::vector<KvShape> all = shape.kv;
  all.insert(all.end(), shape.state.windows.begin(), shape.state.windows.end());
  for (const KvShape& layer : all) {
    const int size = layer.head_size % info(type).block_weights == 0 ? layer.narrow_values : layer.head_size;
    if (size % info(type).block_weights == 0) continue;
    bad_input(R"(kv.type = "{}" needs heads of a multiple of {} values, and this model's have {}: use "f16")",
              config.kv.type, info(type).block_weights, size);
  }
  return type;
}

BlockFormat format_for(const ModelShape& shape, const Config& config) {
  return BlockFormat(shape.kv, kv_type_for(shape, config), BlockFormat::kDefaultTokens, shape.state, shape.kv_reads);
}

Plan place(const ModelOutline& model, const Machine& machine, const Config& config,
           const Plan::Speculation& speculation) {
  if (config.model.context > kLongestContext) {
    fail(Fault::kDoesNotFit, "model.context is {}, above the limit of {}", *config.model.context, kLongestContext);
  }
  Plan empty{.format = format_for(model.shape, config),
             .choice = choose_device(machine, config),
             .threads = config.cpu.threads.value_or(machine.host.cores),
             .speculation = speculation,
             .host = {machine.host.memory},
             .disk = {machine.disk.free}};
  // A rough figure, without scratch, only to tell whether prefill will stream experts over PCIe.
  uint64_t expert_room = 0;
  for (const Machine::Gpu& gpu : empty.choice.gpus) {
    const uint64_t taken = model.dense_bytes + std::min(config.kv.vram.resolve(gpu.memory).value_or(0), gpu.memory);
    const bool is_primary = !empty.device;
    const uint64_t room = minus(gpu.memory, is_primary ? taken : 0);
    expert_room += std::min(room, config.experts.vram.resolve(gpu.memory).value_or(room));
    Plan::Budget& budget = is_primary ? empty.device.emplace(Plan::Budget{}) : empty.further.emplace_back();
    budget.capacity = gpu.memory;
  }
  const uint64_t ram =
      config.experts.host.resolve(machine.host.memory).value_or(minus(machine.host.memory, model.dense_bytes));
  PrefillRows rows{empty.device ? kDeviceChunk : kCpuChunk};
  if (empty.device && expert_room < model.expert_bytes()) {
    rows = {empty.choice.kind == DeviceKind::kCuda ? kStreamedChunk : kDeviceChunk, kStreamedPass};
  } else if (!empty.device && ram < model.expert_bytes()) {
    rows.pass = kDiskPass;
  }
  // A card with no room for the page tables gets less and less pinned, until only what the settings demand is left.
  for (uint64_t most_pinned = UINT64_MAX;;) {
    try {
      return fit_steps(model, machine, config, empty, rows, most_pinned);
    } catch (const NoRoomToPin& refusal) {
      if (refusal.pinned > most_pinned) throw;
      most_pinned = refusal.pinned / 2;
    }
  }
}

}  // namespace moraine
