#include "engine/loading.h"

#include <algorithm>
#include <numeric>

#include "core/log.h"
#include "engine/plan/notes.h"
#include "tiers/pin_refused.h"

namespace moraine {
namespace {

constexpr int kMostShrinks = 10;

void announce(const Plan& plan) {
  for (const std::string& line : describe(plan)) log::info("{}", line);
  for (const std::string& note : plan.notes) log::info("{}", note);
  for (const std::string& warning : plan.warnings) log::warning("{}", warning);
}

// Lowers the machine's ceilings below what the `failed` plan used, so that the next plan is smaller. An error does not
// tell which memory ran out, so the host's KV tier shrinks as well as the memory that runs the model. The first `step`
// takes 1/32 off all but the dense weights, for a figure that was slightly off, and each later one takes twice the
// share, up to half. The caller probes the memories again too, which catches another process's large allocation.
void shrink(Devices& devices, const Plan& failed, int step) {
  Machine& machine = devices.machine();
  const auto less = [step](const Plan::Budget& budget) {
    return budget.used() - ((budget.used() - budget.dense) >> std::max(5 - step, 1));
  };
  machine.host_kv_ceiling = failed.host.kv / 2;
  if (!failed.has_gpu()) machine.host.memory = std::min(machine.host.memory, less(failed.host));
  for (const int place : failed.gpus_in_use()) {
    machine.device_ceilings[failed.choice.number(place)] = less(failed.gpus[place]);
  }
}

// Turns sizes that were given as percentages into bytes. A percentage is of the memory that was first reported, and
// must not shrink with each plan.
void fix_shares(Config& config, const Plan& plan, bool is_unified) {
  const auto fix = [](Size& size, const Plan::Budget& budget) {
    if (const auto bytes = size.resolve(budget.capacity)) size = {Size::Kind::kBytes, *bytes};
  };
  if (is_unified) return;  // The plan's capacities are only parts of the pool.
  fix(config.kv.host, plan.host);
  fix(config.experts.host, plan.host);
  if (!plan.has_gpu()) return;
  fix(config.kv.vram, std::ranges::max(plan.gpus, {}, &Plan::Budget::capacity));
  if (plan.gpus.size() == 1) fix(config.experts.vram, plan.gpus.front());  // No one size stands for a share of each.
}

// `failure` is the last reservation that failed, if any: without it, the lowered capacities in a DoesNotFit would be a
// riddle.
Plan plan_after(const std::string& failure, const ModelOutline& model, Devices& devices, const Config& config) {
  try {
    return plan_here(model, devices, config);
  } catch (const DoesNotFit& refusal) {
    if (failure.empty()) throw;
    throw DoesNotFit(fmt::format("{}, and no smaller plan fits: {}", failure, refusal.reason()), refusal.settings());
  }
}

}  // namespace

// Each card that is opened can change the ranking of all, so they are opened one at a time.
Plan plan_with_open_gpus(const ModelOutline& model, const Machine& machine, const Config& config,
                         const std::function<bool(int number)>& open) {
  const auto ranked = [&] { return machine.gpus.empty() ? std::vector<int>{0} : gpu_order(machine, config); };
  while (true) {
    if (const std::vector<int> cards = ranked(); !cards.empty() && open(cards.front())) continue;
    try {
      Plan plan = make_bare_plan(model, machine, config);
      if (std::ranges::any_of(plan.gpus_in_use(), [&](int place) { return open(plan.choice.number(place)); })) continue;
      add_notes(plan, model, machine, config);
      return plan;
    } catch (const DoesNotFit&) {
      if (std::ranges::none_of(ranked(), open)) throw;
    }
  }
}

Plan plan_here(const ModelOutline& model, Devices& devices, const Config& config) {
  return plan_with_open_gpus(model, devices.machine(), config, [&](int number) { return devices.open(number); });
}

void plan_and_load(const ModelOutline& model, Devices& devices, Config config,
                   const std::function<void(const Plan&, KeptCopies&)>& load) {
  std::string failure;
  KeptCopies kept;
  const auto reopen = [&] {
    devices.reopen();
    // The next plan uses each copy, or frees it.
    for (const KeptCopy& copy : kept) devices.machine().host.memory += copy ? copy->memory().size() : 0;
  };
  for (int shrinks = 0;;) {
    const Plan plan = plan_after(failure, model, devices, config);
    announce(plan);
    kept.resize(plan.partitions.size());
    for (size_t i = 0; i < kept.size(); ++i) {
      const Plan::Partition& partition = plan.partitions[i];
      const bool is_same = kept[i] && kept[i]->has_layers(model.layers_in(partition.layers));
      if (!is_same || !is_copy(partition.experts.host)) kept[i].reset();
    }
    try {
      return load(plan, kept);
    } catch (const DiskUnusable& error) {
      reopen();
      devices.machine().disk.fault = error.what();
    } catch (const PinRefused& refusal) {
      if (config.kv.vram.kind != Size::Kind::kAuto) {
        fail(
            Fault::kDoesNotFit,
            "with kv.vram at 0 the GPU must read its KV in pinned RAM, but the driver refused to pin kv.host ({}); set "
            "kv.vram=auto, or a smaller kv.host",
            refusal.what());
      }
      log::warning("the driver refused to pin kv.host ({}); planning again with KV in VRAM", refusal.what());
      config.kv.vram = {Size::Kind::kBytes, KvSizes::kLeastPrimaryBlocks * plan.format.bytes()};
      reopen();
    } catch (const Error& error) {
      if (error.fault() != Fault::kDoesNotFit || shrinks == kMostShrinks) throw;
      failure = error.what();
      log::warning("{}; planning again with less memory", failure);
      fix_shares(config, plan, devices.machine().host.is_unified);
      reopen();
      shrink(devices, plan, shrinks++);
    }
  }
}

}  // namespace moraine
