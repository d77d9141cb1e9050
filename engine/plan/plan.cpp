#include "engine/plan/plan.h"

#include "core/check.h"
#include "core/units.h"
#include "engine/plan/drafting.h"
#include "engine/plan/notes.h"
#include "engine/plan/placement.h"
#include "engine/plan/prediction.h"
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
    Plan plan = place(model, machine, config);
    predict(model, machine, plan);
    return plan;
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

void Plan::check_invariants(const ModelOutline& model) const {
  const Budget primary = device.value_or(Budget{});
  std::vector<Budget> memories = further;
  memories.insert(memories.end(), {primary, host});
  for (const Budget& memory : memories) {
    MORAINE_CHECK(memory.used() <= memory.capacity, "the plan takes {} bytes of {}", memory.used(), memory.capacity);
  }
  MORAINE_CHECK(primary.dense + host.dense == model.dense_bytes, "the plan does not hold the dense weights once");
  MORAINE_CHECK(experts_in_vram() + host.experts + experts_on_disk >= model.expert_bytes(),
                "some experts have no place");
  MORAINE_CHECK(host.table + table_on_disk == model.shape.table.bytes(), "the plan does not hold the table once");
  MORAINE_CHECK(primary.kv == kv.vram_blocks * format.bytes() && host.kv == kv.host_blocks * format.bytes(),
                "the KV tiers are not the sizes that their budgets pay for");
  MORAINE_CHECK(kv.context >= 1 && kv.context <= kv.longest_context(format), "the KV tiers cannot hold {} tokens",
                kv.context);
  const std::vector<int> held = experts.held(model.layers.size());
  MORAINE_CHECK(experts.fixed.empty() || std::ranges::equal(experts.fixed, held, std::less_equal()),
                "experts that the host lacks have no slots in VRAM");
  MORAINE_CHECK(limits.rows >= limits.sequences && limits.sequences >= kv.slots,
                "a step of {} rows cannot decode {} sequences", limits.rows, kv.slots);
}

Plan make_plan(const ModelOutline& model, const Machine& machine, const Config& config) {
  Plan plan = with_best_drafter(model, machine, config, plain_plan(model, machine, config));
  add_notes(plan, model, machine, config);
  give_spare_ram_to_requests(plan);
  plan.check_invariants(model);
  return plan;
}

std::vector<std::string> describe(const Plan& plan) {
  std::vector<std::string> lines;
  if (plan.device) lines.push_back(describe(plan.choice.label(0), *plan.device));
  for (const int place : plan.further_in_use()) {
    lines.push_back(describe(plan.choice.label(place), plan.further[place - 1]));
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
  lines.push_back("drafts: " + describe_speculation(plan));
  return lines;
}

std::string format_speed(double tokens_a_second) {
  return fmt::format("{:.{}f}", tokens_a_second, tokens_a_second < 1 ? 2 : tokens_a_second < 10 ? 1 : 0);
}

}  // namespace moraine
