#include "engine/plan/placement.h"

#include <set>

#include "engine/plan/climb.h"
#include "engine/plan/overall_speed.h"
#include "engine/plan/prediction.h"

namespace moraine {
namespace {

std::vector<Layout> checked_layouts(const PlanInputs& in, const Plan::Speculation& speculation) {
  if (in.config.model.context > kLongestContext) {
    fail(Fault::kDoesNotFit, "model.context is {}, above the limit of {}", *in.config.model.context, kLongestContext);
  }
  return list_layouts(in, format_for(in.model.shape, in.config), speculation);
}

// `first`, and then without what a larger machine takes up unasked, and may lack the RAM for: a place there for the
// embedding table, further GPUs for experts, and a copy of the experts.
std::vector<Appetite> with_thriftier(const PlanInputs& in, const Layout& layout, const Appetite& first) {
  std::vector<Appetite> appetites = {first};
  const auto vary = [&](auto Appetite::* choice, auto value) {
    for (Appetite appetite : std::vector(appetites)) {
      if (std::exchange(appetite.*choice, value) != value) appetites.push_back(appetite);
    }
  };
  const Plan& plan = layout.skeleton;
  if (plan.has_gpu() && plan.partitions.size() == 1) vary(&Appetite::keeps_lookup, true);
  if (in.model.layers.empty()) return appetites;
  if (plan.gpus.size() > plan.partitions.size() && is_automatic(in.config.experts.vram))
    vary(&Appetite::secondaries, 0);
  if (in.config.experts.mode == "auto") vary(&Appetite::host_experts, Appetite::HostExperts::kCached);
  return appetites;
}

// A climb for each way to run a layout's experts that fits. Those ways want such different appetites that one climb
// would not find its way from one to another. `refusal`, if given, gets the reason why the last did not fit.
std::vector<Climb> climbs_of(const PlanInputs& in, const Layout& layout, std::string* refusal) {
  using enum Appetite::HostExperts;
  std::vector<Climb> climbs;
  const auto add = [&](const Appetite& appetite) {
    for (const Appetite& start : with_thriftier(in, layout, appetite)) {
      try {
        climbs.emplace_back(in, layout, start);
        return true;
      } catch (const Error& error) {
        if (error.fault() != Fault::kDoesNotFit) throw;
        if (refusal != nullptr && start == appetite) *refusal = error.what();
      }
    }
    return false;
  };
  const bool has_choice = layout.skeleton.has_gpu() && !in.model.layers.empty();
  for (const bool streams : {true, false}) {
    for (const auto host : {kPinned, kUnpinned}) {
      Appetite appetite{.chunk = kShortestChunk,
                        .sequences = in.config.server.parallel.value_or(1),
                        .streams_experts = streams,
                        .host_experts = host};
      const bool fits = add(appetite);
      if (!has_choice) return climbs;
      bool is_pinned = !fits || climbs.back().lean().host_mode() == HostMode::kPinned;
      if (fits && may_lend(in) && climbs.back().lean().experts_in_vram() > 0) {
        appetite.lends = true;
        if (add(appetite)) is_pinned |= climbs.back().lean().host_mode() == HostMode::kPinned;
      }
      // With RAM too short for a copy of all that is lent, a cache lets it lend the most.
      if (appetite.lends && host == kPinned && climbs.back().lean().host.experts < in.model.expert_bytes()) {
        appetite.host_experts = kCached;
        add(appetite);
      }
      if (!is_pinned || !layout.skeleton.pins()) break;
    }
  }
  return climbs;
}

// Keeps their order, so that of equals the first wins.
void keep_fastest(std::vector<Climb>& climbs, size_t count) {
  while (climbs.size() > count) {
    auto slowest = climbs.begin();
    for (auto climb = climbs.begin(); climb != climbs.end(); ++climb) {
      if (climb->score() <= kTie * slowest->score()) slowest = climb;
    }
    climbs.erase(slowest);
  }
}

// Climbs from different starts often end at the same plan.
void drop_repeats(std::vector<Climb>& climbs) {
  std::set<std::pair<double, bool>> seen;
  std::erase_if(climbs, [&](const Climb& climb) { return !seen.emplace(climb.score(), climb.lends()).second; });
}

bool has_faster_card(const Plan& plan) {
  const std::vector<Machine::Gpu>& gpus = plan.choice.gpus;
  return std::ranges::any_of(gpus,
                             [&](const Machine::Gpu& gpu) { return gpu.bandwidth.value > gpus[0].bandwidth.value; });
}

// The best card alone, if it holds everything with the most scratch, so that no other layout needs a look.
std::optional<Climb> find_ideal(Climb climb) {
  if (!climb.lean().holds_everything() || has_faster_card(climb.lean())) return std::nullopt;
  climb.scout();
  climb.settle();
  climb.shake();
  return climb.is_ideal() ? std::optional(std::move(climb)) : std::nullopt;
}

// Each round gives fewer of the climbs more tries.
Climb race(std::vector<Climb> climbs, Goal goal) {
  constexpr size_t kScouted = 16, kSettled = 6, kShaken = 2;
  for (Climb& climb : climbs) climb.aim(goal);
  if (climbs.size() > kScouted) std::ranges::for_each(climbs, &Climb::glance);
  keep_fastest(climbs, kScouted);
  std::ranges::for_each(climbs, &Climb::scout);
  if (climbs.size() > kSettled) drop_repeats(climbs);
  keep_fastest(climbs, kSettled);
  std::ranges::for_each(climbs, &Climb::settle);
  drop_repeats(climbs);
  std::ranges::for_each(climbs, &Climb::recut);
  drop_repeats(climbs);
  keep_fastest(climbs, kShaken);
  std::ranges::for_each(climbs, &Climb::shake);
  keep_fastest(climbs, 1);
  return climbs.front();
}

struct Found {
  Climb best;
  double fastest_decode;
  std::optional<Climb> passed_over;
};

// The best plan overall usually decodes fast enough. If not, there is a last race, which the other winners join.
Found search(const PlanInputs& in, std::span<const Layout> layouts, std::optional<double> fastest_decode) {
  std::string refusal;
  std::vector<Climb> climbs = climbs_of(in, layouts.front(), &refusal);
  if (const std::optional<Climb> ideal = climbs.empty() ? std::nullopt : find_ideal(climbs.front())) {
    return {*ideal, fastest_decode.value_or(ideal->merit().decode)};
  }
  for (const Layout& layout : layouts.subspan(1)) {
    std::ranges::move(climbs_of(in, layout, nullptr), std::back_inserter(climbs));
  }
  if (climbs.empty()) throw Error(Fault::kDoesNotFit, refusal);

  const Climb best = race(climbs, {});
  climbs.push_back(best);
  if (!fastest_decode) {
    climbs.push_back(race(climbs, Goal::fastest_decode()));
    fastest_decode = climbs.back().merit().decode;
  }
  const Goal goal{kDecodeKept * *fastest_decode};
  if (goal.admits(best.merit())) return {best, *fastest_decode};
  return {race(std::move(climbs), goal), *fastest_decode, best};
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
           const Plan::Speculation& speculation, std::optional<double> fastest_decode) {
  const PlanInputs in{model, machine, config};
  const std::vector<Layout> layouts = checked_layouts(in, speculation);
  const auto [best, fastest, passed_over] = search(in, layouts, fastest_decode);
  Plan plan = best.plan();
  plan.imitates_gpu = false;
  predict(model, machine, plan);
  plan.predicted.mean_decode = mean_decode(in, plan);
  plan.predicted.overall = best.merit().overall;
  plan.predicted.fastest_decode = fastest;
  plan.predicted.decode_kept = best.merit().decode / fastest;
  if (passed_over && plan.has_gpu()) plan.passed_over = passed_over->plan().gpus.front();
  return plan;
}

bool can_place(const ModelOutline& model, const Machine& machine, const Config& config) {
  const PlanInputs in{model, machine, config};
  return std::ranges::any_of(checked_layouts(in, {}),
                             [&](const Layout& layout) { return !climbs_of(in, layout, nullptr).empty(); });
}

}  // namespace moraine
