#include "engine/plan/plan.h"

#include "core/check.h"
#include "core/units.h"
#include "engine/plan/drafting.h"
#include "engine/plan/notes.h"
#include "engine/plan/placement.h"
#include "engine/plan/remedies.h"
#include "engine/plan/scratch.h"
#include "io/config/config_file.h"

namespace moraine {
namespace {

std::string explain(std::string reason, const std::vector<std::string>& settings) {
  if (!settings.empty()) reason += "; it fits with";
  for (const std::string& setting : settings) reason += " --set " + setting;
  return reason;
}

std::string describe(std::string_view name, const Plan::Budget& budget) {
  return fmt::format("{}: {} of {} (dense {}, experts {}, KV {}, scratch {}{})", name, format_bytes(budget.used()),
                     format_bytes(budget.capacity), format_bytes(budget.dense), format_bytes(budget.experts),
                     format_bytes(budget.kv), format_bytes(budget.scratch),
                     budget.drafter > 0 ? ", drafter " + format_bytes(budget.drafter) : "");
}

bool drafter_fits(const ModelOutline& model, const Machine& machine, const Config& config) {
  try {
    with_best_drafter(model, machine, config, place(model, machine, config));
    return true;
  } catch (const DoesNotFit&) {
    return false;
  }
}

// The remedies are found without a drafter, so one that the settings insist on may have to be turned off.
Plan plain_plan(const ModelOutline& model, const Machine& machine, const Config& config) {
  try {
    return place(model, machine, config);
  } catch (const Error& error) {
    if (error.fault() != Fault::kDoesNotFit) throw;
    std::vector<std::string> remedy = find_remedy(model, machine, config);
    if (!remedy.empty() && config.speculation.is_explicit() &&
        !drafter_fits(model, machine, with_settings(config, remedy)))
      remedy.emplace_back("speculation.drafter=off");
    throw DoesNotFit(error.what(), std::move(remedy));
  }
}

}  // namespace

DoesNotFit::DoesNotFit(std::string reason, std::vector<std::string> settings)
    : Error(Fault::kDoesNotFit, explain(reason, settings)),
      reason_(std::move(reason)),
      settings_(std::move(settings)) {}

std::vector<int> Plan::gpus_in_use() const {
  std::vector<int> places;
  for (int place = 0; place < std::ssize(gpus); ++place) {
    if (place < std::ssize(partitions) || gpus[place].experts > 0) places.push_back(place);
  }
  return places;
}

std::vector<int> Plan::secondary_gpus() const {
  std::vector<int> places = gpus_in_use();
  std::erase_if(places, [&](int place) { return place < std::ssize(partitions); });
  return places;
}

uint64_t Plan::experts_in_vram() const {
  uint64_t bytes = 0;
  for (const Budget& gpu : gpus) bytes += gpu.experts;
  return bytes;
}

std::vector<int> Plan::held_experts() const {
  std::vector<int> held;
  for (const Partition& partition : partitions) {
    const int layers = partition.layers.end.expert_layer - partition.layers.first.expert_layer;
    std::ranges::copy(partition.experts.held(layers), std::back_inserter(held));
  }
  return held;
}

std::optional<HostMode> Plan::host_mode() const {
  for (const Partition& partition : partitions) {
    if (partition.experts.host) return partition.experts.host;
  }
  return std::nullopt;
}

bool Plan::streams_experts() const {
  return std::ranges::any_of(partitions, [](const Partition& partition) { return partition.experts.piece_bytes > 0; });
}

uint64_t Plan::dense_in_ram() const {
  double bytes = 0;
  for (const Partition& partition : partitions)
    bytes += partition.dense.feed_forward_bytes + partition.dense.other_bytes;
  return static_cast<uint64_t>(bytes);
}

uint64_t Plan::lendable(int place) const {
  const auto found = std::ranges::find(partitions, place, &Partition::place);
  return found == partitions.end() ? 0 : found->experts.loans * found->experts.loan_bytes;
}

bool Plan::holds_everything() const {
  const bool has_experts = has_gpu() ? !host_mode() && secondary_gpus().empty() : experts_on_disk == 0;
  const bool has_kv = kv.primary_blocks() >= format.blocks_for(kv.context) && (!has_gpu() || kv.vram_blocks > 0);
  return has_experts && has_kv && dense_in_ram() == 0;
}

void Plan::check_invariants(const ModelOutline& model) const {
  Budget all_gpus;
  for (const Budget& gpu : gpus) {
    MORAINE_CHECK(gpu.used() <= gpu.capacity, "the plan takes {} bytes of a GPU's {}", gpu.used(), gpu.capacity);
    all_gpus.dense += gpu.dense;
  }
  MORAINE_CHECK(host.used() <= host.capacity, "the plan takes {} bytes of {}", host.used(), host.capacity);
  MORAINE_CHECK(all_gpus.dense + host.dense == model.dense_bytes, "the plan does not hold the dense weights once");
  int layers = 0;
  for (const Partition& partition : partitions) {
    const ExpertPlacement& experts = partition.experts;
    MORAINE_CHECK(partition.layers.first.layer == layers, "no partition starts at layer {}", layers);
    layers = partition.layers.end.layer;
    MORAINE_CHECK(partition.own_blocks + experts.loans == kv.vram_blocks && experts.loans <= kv.borrowed_blocks,
                  "a GPU lacks some slots of the VRAM tier");
    MORAINE_CHECK(experts.loans == 0 || experts.host, "experts may leave VRAM that the host lacks");
    const std::vector<int> held = experts.held(model.layers_in(partition.layers).size());
    MORAINE_CHECK(experts.fixed.empty() || std::ranges::equal(experts.fixed, held, std::less_equal()),
                  "experts that the host lacks have no slots in VRAM");
  }
  MORAINE_CHECK(layers == model.shape.all_layers().end.layer, "the partitions end at layer {}", layers);
  MORAINE_CHECK(experts_in_vram() + host.experts + experts_on_disk >= model.expert_bytes(),
                "some experts have no place");
  MORAINE_CHECK(host.table + table_on_disk == model.shape.table.bytes(), "the plan does not hold the table once");
  MORAINE_CHECK(kv.context >= 1 && kv.context <= kv.longest_context(format), "the KV tiers cannot hold {} tokens",
                kv.context);
  MORAINE_CHECK(limits.rows >= limits.sequences && limits.sequences >= kv.slots,
                "a step of {} rows cannot decode {} sequences", limits.rows, kv.slots);
}

Plan make_plan(const ModelOutline& model, const Machine& machine, const Config& config) {
  Plan plan = make_bare_plan(model, machine, config);
  add_notes(plan, model, machine, config);
  return plan;
}

Plan make_bare_plan(const ModelOutline& model, const Machine& machine, const Config& config) {
  Plan plan = with_best_drafter(model, machine, config, plain_plan(model, machine, config));
  give_spare_ram_to_requests(plan);
  plan.check_invariants(model);
  return plan;
}

std::vector<std::string> describe(const Plan& plan) {
  std::vector<std::string> lines;
  for (const int place : plan.gpus_in_use()) {
    lines.push_back(describe(plan.choice.label(place), plan.gpus[place]));
    if (plan.partitions.size() == 1 || place >= std::ssize(plan.partitions)) continue;
    const LayerRun& layers = plan.partitions[plan.partitions.size() - 1 - place].layers;
    lines.back() += fmt::format(", for layers {} to {}", layers.first.layer, layers.end.layer - 1);
  }
  lines.push_back(describe("host", plan.host));
  lines.push_back(fmt::format("disk: up to {} of KV, and {} of experts left in the model file",
                              format_bytes(plan.disk.kv), format_bytes(plan.experts_on_disk)));
  if (const uint64_t table = plan.host.table + plan.table_on_disk; table > 0) {
    lines.push_back(
        fmt::format("table: {} {}", format_bytes(table), plan.host.table > 0 ? "in RAM" : "left in the model file"));
  }
  lines.push_back(fmt::format(
      "predicted: decode {} tok/s, prefill {} tok/s, in chunks of up to {} tokens{}",
      format_speed(plan.predicted.decode), format_speed(plan.predicted.prefill), plan.limits.rows,
      plan.limits.pass_rows > plan.limits.rows ? fmt::format(" and passes of {}", plan.limits.pass_rows) : ""));
  lines.push_back(fmt::format("at depth: decode {} tok/s at {} tokens, and {} to the first token of a prompt of {}",
                              format_speed(plan.predicted.depths.back().decode), plan.predicted.depths.back().tokens,
                              format_wait(plan.predicted.first_token_seconds), plan.predicted.long_prompt));
  lines.push_back("drafts: " + describe_speculation(plan));
  return lines;
}

std::string format_wait(double seconds) {
  if (seconds < 100) return fmt::format("{:.{}f} s", seconds, seconds < 10 ? 1 : 0);
  return seconds < 6000 ? fmt::format("{:.0f} min", seconds / 60) : fmt::format("{:.1f} h", seconds / 3600);
}

std::string format_speed(double tokens_a_second) {
  return fmt::format("{:.{}f}", tokens_a_second, tokens_a_second < 1 ? 2 : tokens_a_second < 10 ? 1 : 0);
}

}  // namespace moraine
