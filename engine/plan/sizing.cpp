#include "engine/plan/sizing.h"

#include "cuda/footprint.h"
#include "engine/plan/drafting.h"
#include "engine/plan/placement.h"
#include "engine/plan/scratch.h"
#include "engine/plan/sizing_terms.h"
#include "tiers/disk/disk_store.h"

namespace moraine::sizing {

int blocks_in(const Plan& plan, uint64_t bytes) {
  return static_cast<int>(std::min<uint64_t>(bytes / plan.format.bytes(), kMostBlocks));
}

// A full context for every slot. A tier may hold more than that, as a prefix cache, if the context is short.
int64_t wanted_blocks(const Terms& terms, const Plan& plan) {
  if (const std::optional<int> most = terms.machine.company.most_kv_tokens) return plan.format.blocks_for(*most);
  constexpr int kPrefixTokens = 65536;
  const int64_t running = int64_t{plan.format.blocks_for(plan.kv.context)} * plan.kv.slots;
  return std::clamp<int64_t>(running, plan.format.blocks_for(kPrefixTokens), kMostBlocks);
}

uint64_t index_bytes(const Plan& plan) {
  KvSizes sizes{.vram_blocks = KvSizes::kLeastPrimaryBlocks};
  const uint64_t before = sizes.host_scratch(plan.format);
  ++sizes.disk_blocks;
  return sizes.host_scratch(plan.format) - before;
}

int64_t missing_blocks(const Terms& terms, const Plan& plan) {
  const KvSizes& kv = plan.kv;
  const int64_t held = int64_t{kv.vram_blocks} + kv.host_blocks + kv.disk_blocks;
  const int needed = plan.format.blocks_for(terms.least_context);
  if (held == 0) return needed;
  if (kv.longest_context(plan.format) >= terms.least_context) return 0;
  // Tiers that the user sized set an automatic context, however short.
  if (!terms.config.model.context && (terms.host_kv || (terms.vram_kv && terms.appetite.has_vram_kv))) return 0;
  const int64_t spilling = needed + kv.window_blocks(plan.format) - held - kv.working_blocks();
  return std::clamp<int64_t>(spilling, 1, needed);
}

void require_room(const Terms& terms, const Plan& plan, const Plan::Budget& budget, std::optional<int> place) {
  if (budget.used() <= budget.capacity) return;
  const uint64_t index = !place && terms.disk_kv ? plan.kv.disk_blocks * index_bytes(plan) : 0;
  const char* experts = place ? "experts.vram" : terms.host_experts ? "experts.host" : "pinned experts";
  const char* kv = place && terms.vram_kv ? "kv.vram" : !place && terms.host_kv ? "kv.host" : "the least KV";
  const bool has_rest_in_ram = place && plan.host.dense > 0;
  std::string parts;
  for (const auto& [what, bytes] :
       {std::pair{has_rest_in_ram ? "dense weights that RAM cannot take" : "dense weights", budget.dense},
        {"scratch", budget.scratch - index},
        {"the drafter", budget.drafter},
        {"the index of kv.disk", index},
        {kv, budget.kv},
        {experts, budget.experts}}) {
    if (bytes > 0) parts += fmt::format("{}{} {}", parts.empty() ? "" : ", ", what, format_bytes(bytes));
  }
  const char* memory = !place ? "RAM" : *place == 0 ? "device memory" : "a further GPU's memory";
  fail(Fault::kDoesNotFit, "the model needs {} of {} ({}), but only {} is available, which is {} too little",
       format_bytes(budget.used()), memory, parts, format_bytes(budget.capacity),
       format_bytes(budget.used() - budget.capacity));
}

namespace {

constexpr int kLeastContext = 256;  // that an automatic context must reach

std::optional<uint64_t> explicit_size(std::string_view key, const Size& size, uint64_t whole, uint64_t available,
                                      std::string_view memory) {
  const auto bytes = size.resolve(whole);
  if (bytes > available) {
    fail(Fault::kDoesNotFit, "{} asks for {}, but only {} of {} is available", key, format_bytes(*bytes),
         format_bytes(available), memory);
  }
  return bytes;
}

// kv.vram is of all the GPUs that run layers together, and a share of it is of the largest card.
Terms make_terms(const PlanInputs& in, const Layout& layout, const Appetite& appetite) {
  const Plan& plan = layout.skeleton;
  const Config& config = in.config;
  Terms terms{in.model, in.machine, config, layout, appetite};
  terms.least_context = config.model.context.value_or(std::min(planned_context(in.model, config), kLeastContext));
  if (plan.has_gpu()) {
    uint64_t together = 0;
    for (const Plan::Partition& partition : plan.partitions) together += plan.gpus[partition.place].capacity;
    const uint64_t largest = std::ranges::max(plan.gpus, {}, &Plan::Budget::capacity).capacity;
    terms.vram_kv = explicit_size("kv.vram", config.kv.vram, largest, together, "device memory");
    if (!appetite.has_vram_kv) terms.vram_kv = 0;
    const uint64_t primary = plan.gpus.front().capacity;
    explicit_size("experts.vram", config.experts.vram, primary, primary, "device memory");
  }
  const uint64_t ram = plan.host.capacity;
  terms.host_kv = explicit_size("kv.host", config.kv.host, ram, ram, "RAM");
  terms.host_experts = explicit_size("experts.host", config.experts.host, ram, ram, "RAM");
  if (!in.machine.disk.fault.empty() && config.kv.disk.resolve(UINT32_MAX) > 0) {
    fail(Fault::kDoesNotFit, "kv.disk is set, but {}", in.machine.disk.fault);
  }
  terms.disk_kv = explicit_size("kv.disk", config.kv.disk, plan.disk.capacity, plan.disk.capacity, "disk");
  return terms;
}

void set_steps(const Terms& terms, Plan& plan, int context) {
  const int sequences = terms.appetite.sequences;
  const int decode_rows =
      std::max(sequences, std::min(kMostVerifiedRows, sequences * (plan.speculation.most_drafts + 1)));
  plan.limits = limits_for(terms.model, terms.appetite.chunk, decode_rows, context, terms.appetite.pass);
  plan.kv.slots = sequences;
  plan.kv.context = context;
  plan.kv.rows = plan.limits.rows;
  plan.kv.pass_rows = plan.limits.pass_rows;
  settle_drafter(terms.model, plan);
}

// The steps and the explicit tiers. An automatic tier starts at the least that works.
Plan make_floor(const Terms& terms) {
  Plan plan = terms.layout.skeleton;
  set_steps(terms, plan, planned_context(terms.model, terms.config));
  KvSizes& kv = plan.kv;
  if (plan.has_gpu()) kv.vram_blocks = terms.vram_kv ? blocks_in(plan, *terms.vram_kv) : KvSizes::kLeastPrimaryBlocks;
  kv.host_blocks = terms.host_kv         ? blocks_in(plan, *terms.host_kv)
                   : kv.vram_blocks == 0 ? KvSizes::kLeastPrimaryBlocks
                                         : 0;
  if (terms.disk_kv) {
    kv.disk_blocks = static_cast<int>(std::min<int64_t>(DiskStore::slots_in(*terms.disk_kv, plan.format), kMostBlocks));
  }
  if (!terms.disk_kv) plan.index_allowance = terms.appetite.disk_blocks;
  if (plan.has_gpu() && !plan.choice.gpus.front().pin_refusal.empty() && kv.device_blocks() == 0) {
    fail(Fault::kDoesNotFit, "with kv.vram at 0 the GPU must read its KV in pinned RAM, but it can pin none ({})",
         plan.choice.gpus.front().pin_refusal);
  }
  if (plan.has_gpu()) return plan;

  plan.host.dense = terms.model.dense_bytes;
  plan.partitions.front().dense = {static_cast<double>(terms.model.dense_bytes_a_step()),
                                   static_cast<double>(terms.model.dense_weights)};
  return plan;
}

[[noreturn]] void refuse_context(const Terms& terms, const Plan& plan) {
  const KvSizes& kv = plan.kv;
  const auto size = [&](int64_t blocks) { return format_bytes(blocks * plan.format.bytes()); };
  const bool is_off = kv.vram_blocks + kv.host_blocks + kv.disk_blocks == 0;
  const std::string& fault = terms.machine.disk.fault;
  fail(Fault::kDoesNotFit,
       "a context of {} tokens needs {} of KV cache, but its tiers hold {} tokens ({}kv.host {}, kv.disk {}){}{}",
       terms.least_context, size(plan.format.blocks_for(terms.least_context)),
       is_off ? 0 : kv.longest_context(plan.format),
       plan.has_gpu() ? fmt::format("kv.vram {}, ", size(kv.vram_blocks)) : "", size(kv.host_blocks),
       format_bytes(plan.disk.kv), fault.empty() ? "" : ", since ", fault);
}

// Where VRAM and RAM are one pool, the GPU may have all that the host can spare, and the host then has the rest.
uint64_t unified_share(const Terms& terms, const Plan& floor) {
  Plan plan = floor;
  Plan::Partition& partition = plan.partitions.front();
  if (!terms.model.layers.empty()) {
    partition.experts = {.slots = {std::vector<int>(terms.model.layers.size())},
                         .host = HostMode::kCached,
                         .host_cache = {HostStore::least_cache_bytes(terms.model.layers)}};
  }
  const uint64_t pool = plan.host.capacity;
  const uint64_t kept = host_budget(terms.model, plan).used() + terms.host_experts.value_or(0) + 2 * headroom(pool);
  return std::min(plan.gpus.front().capacity, minus(pool, kept));
}

Plan fill_memories(const Terms& terms, Plan plan, int64_t least_vram_blocks) {
  if (plan.has_gpu()) {
    const bool is_unified = terms.machine.host.is_unified && plan.choice.kind == DeviceKind::kCuda;
    if (is_unified) plan.gpus.front().capacity = unified_share(terms, plan);
    fill_gpus(terms, plan, least_vram_blocks);
    if (is_unified) {
      plan.gpus.front().capacity = gpu_budget(terms.model, plan, 0).used();
      plan.host.capacity -= plan.gpus.front().capacity;
    }
    allow_loans(terms, plan);
  }
  fill_host(terms, plan);
  return plan;
}

// If the tiers together cannot hold the least context, or memory what the appetite claims, the missing blocks are
// forced into VRAM. That may push weights into RAM, and so shrink the other tiers, so it is tried again a few times,
// with more to spare each time, unless that was too much.
Plan hold_context(const Terms& terms, const Plan& floor) {
  constexpr int kMostTries = 8;
  Plan plan = fill_memories(terms, floor, 0);
  const auto missing = [&] {
    const bool may_grow = plan.has_gpu() && !terms.vram_kv;
    const int claimed = may_grow ? plan.format.blocks_for(terms.appetite.kv_in_memory) : 0;
    return std::max<int64_t>(missing_blocks(terms, plan), claimed - plan.kv.vram_blocks - plan.kv.host_blocks);
  };
  bool has_overshot = false;
  for (int tries = 0; missing() > 0; ++tries) {
    if (!plan.has_gpu() || terms.vram_kv || tries == kMostTries) refuse_context(terms, plan);
    const int times = has_overshot ? 1 : 1 + tries;
    try {
      plan = fill_memories(terms, floor, plan.kv.vram_blocks + missing() * times);
    } catch (const Error&) {
      if (times == 1) refuse_context(terms, plan);
      has_overshot = true;
    }
  }
  return plan;
}

// With all that more RAM would add to it, so that more RAM leaves the GPU no less room.
uint64_t bytes_to_pin(const Terms& terms, Plan plan) {
  if (!terms.host_kv) plan.kv.host_blocks = std::max(plan.kv.host_blocks, terms.appetite.pinned_blocks);
  for (Plan::Partition& partition : plan.partitions) partition.experts.fixed.clear();
  return pinned_bytes(terms.model, plan);
}

}  // namespace
}  // namespace moraine::sizing

namespace moraine {

// How much RAM is pinned depends on what VRAM lacks, and the driver's page tables for pinned RAM take VRAM in turn. So
// the memories are filled again until pin_allowance covers what is pinned, which one more round nearly always does. An
// automatic context is then cut to what the tiers hold.
Plan size_plan(const PlanInputs& in, const Layout& layout, const Appetite& appetite) {
  using namespace sizing;
  const Terms terms = make_terms(in, layout, appetite);
  Plan floor = make_floor(terms);
  Plan plan = hold_context(terms, floor);
  for (uint64_t pinned = 0; (pinned = bytes_to_pin(terms, plan)) > plan.pin_allowance;) {
    floor.pin_allowance = round_up(pinned + pinned / 128, 64 * kMiB);
    try {
      plan = hold_context(terms, floor);
    } catch (const Error& error) {
      fail(Fault::kDoesNotFit, "{}, counting {} of VRAM for the driver's tables of pinned RAM", error.what(),
           format_bytes(cuda::page_table_vram(pinned)));
    }
  }

  set_steps(terms, plan, static_cast<int>(std::min<int64_t>(plan.kv.context, plan.kv.longest_context(plan.format))));
  for (int place = 0; place < std::ssize(plan.gpus); ++place) {
    require_room(terms, plan, plan.gpus[place] = gpu_budget(in.model, plan, place), place);
  }
  require_room(terms, plan, plan.host = host_budget(in.model, plan), std::nullopt);

  // A token reads a few rows of the table, and all of an expert. So the table gets only RAM that nothing else wanted.
  const uint64_t table = in.model.shape.table.bytes();
  const bool is_spare = plan.experts_on_disk == 0 && table + 2 * headroom(plan.host.capacity) <= plan.host.left();
  (is_spare ? plan.host.table : plan.table_on_disk) = table;
  return plan;
}

}  // namespace moraine
