#include "engine/plan/placement.h"

#include <cmath>

#include "engine/plan/appetites.h"
#include "engine/plan/prediction.h"

namespace moraine {
namespace {

// The share of the best decode speed that a plan must keep. The rest pays for faster prompts, for more sequences at
// once, and for the drafter.
constexpr double kDecodeKept = 0.96;
// As that, for the steps that every plan has where there is hardly an expert cache. See least_steps().
constexpr double kDecodeKeptForSteps = 0.92;

// A plan's cost is the logarithm of a time, so these are shares of that time.
constexpr double kWorthOfSequences = 0.01;  // of being able to run twice as many
constexpr double kPriceOfCard = 0.005;      // which a further card must earn
constexpr double kPriceOfIdleCard = 0.02;   // while anything spills
constexpr double kLeastGain = 0.002;
// What it takes to depart from the highest rung within the margin. Long passes are worth more than their price on a GPU
// that is faster than was assumed, and a choice that turned on a small gain would turn back with a little more memory.
constexpr double kClearGain = 0.03;

// A plan that fits, and how fast it decodes.
struct Candidate {
  Plan plan;
  double decode = 0;
};

// `refusal`, if given, gets the reason why the plan does not fit.
std::optional<Candidate> attempt(const PlanInputs& in, const Layout& layout, const Appetite& appetite,
                                 std::string* refusal = nullptr) {
  try {
    Plan plan = size_plan(in, layout, appetite);
    const double decode = predict_short_decode(in.model, in.machine, plan);
    return Candidate{std::move(plan), decode};
  } catch (const Error& error) {
    if (error.fault() != Fault::kDoesNotFit) throw;
    if (refusal != nullptr) *refusal = error.what();
    return std::nullopt;
  }
}

double cost_of(const PlanInputs& in, const Plan& plan) {
  const auto cards = static_cast<double>(plan.gpus_in_use().size());
  const bool wastes_card = plan.gpus_in_use().size() < plan.gpus.size() && !plan.holds_everything();
  return std::log(predict_turn(in.model, in.machine, plan, planned_context(in.model, in.config))) -
         kWorthOfSequences * std::log2(plan.kv.slots) + kPriceOfCard * cards + (wastes_card ? kPriceOfIdleCard : 0);
}

// Whether more memory would change nothing.
bool is_ideal(const PlanInputs& in, const Plan& plan) {
  return plan.holds_everything() && plan.kv.context == planned_context(in.model, in.config);
}

struct Rung {
  int number = 0;
  Plan plan;
};

// The highest rung up to `top` whose plan decodes at `least` or more, by bisection.
std::optional<Rung> highest_rung(const PlanInputs& in, const Layout& layout, int top, double least,
                                 const std::function<Appetite(int)>& appetite_at) {
  std::optional<Rung> best;
  for (int low = 0, high = top, next = top; low <= high; next = (low + high + 1) / 2) {
    std::optional<Candidate> found = attempt(in, layout, appetite_at(next));
    if (found && found->decode >= least) {
      best = {next, std::move(found->plan)};
      low = next + 1;
    } else {
      high = next - 1;
    }
  }
  return best;
}

struct Priced {
  Plan plan;
  double cost = 0;
};

// A layout's cheapest plan that decodes at `least` or more. It starts from the highest rung that does, steps down from
// there while that is clearly cheaper, and then tries to give what is left of the margin to KV.
std::optional<Priced> best_of(const PlanInputs& in, const Layout& layout, const Ladder& ladder, double least) {
  std::optional<Rung> highest =
      highest_rung(in, layout, Ladder::kTop, least, [&](int rung) { return ladder.at(rung); });
  if (!highest) return std::nullopt;
  int rung = highest->number;
  const double cost = cost_of(in, highest->plan);
  Priced best{std::move(highest->plan), cost};
  if (is_ideal(in, best.plan)) return best;

  const auto improves = [&](const Appetite& appetite, double gain) {
    std::optional<Candidate> found = attempt(in, layout, appetite);
    const double other = found && found->decode >= least ? cost_of(in, found->plan) : INFINITY;
    if (!found || other > best.cost - gain) return false;
    best = {std::move(found->plan), other};
    return true;
  };
  for (const int step : {24, 12, 4}) {
    while (rung >= step && improves(ladder.at(rung - step), kClearGain)) rung -= step;
  }
  const int context = planned_context(in.model, in.config);
  Appetite appetite = ladder.at(rung);
  const uint64_t capped = appetite.most_pinned_kv;
  const BlockFormat& format = layout.skeleton.format;
  for (uint64_t bytes = 2 * format.bytes() * format.blocks_for(context); bytes > capped; bytes /= 4) {
    appetite.most_pinned_kv = bytes;
    if (improves(appetite, 0)) break;
    appetite.most_pinned_kv = capped;
  }
  for (const double factor : {4.0, 2.0, 1.25}) {
    for (bool goes_on = !layout.lends; goes_on;) {
      const double held = 1.0 * best.plan.kv.primary_blocks() * best.plan.format.tokens();
      appetite.kv_tokens = std::llround(std::min<double>(factor * held, context));
      goes_on = held < context && improves(appetite, kLeastGain);
    }
  }
  return best;
}

std::vector<Layout> checked_layouts(const PlanInputs& in, const Plan::Speculation& speculation) {
  if (in.config.model.context > kLongestContext) {
    fail(Fault::kDoesNotFit, "model.context is {}, above the limit of {}", *in.config.model.context, kLongestContext);
  }
  return list_layouts(in, format_for(in.model.shape, in.config), speculation);
}

// The share of a plan's decode speed that it owes to its expert cache.
double worth_of_cache(const PlanInputs& in, const Candidate& candidate) {
  Plan uncached = candidate.plan;
  for (Plan::Partition& partition : uncached.partitions) {
    partition.experts.slots = {std::vector<int>(in.model.layers_in(partition.layers).size())};
  }
  return 1 - predict_short_decode(in.model, in.machine, uncached) / candidate.decode;
}

// A layout that fits at the lowest rung.
struct Start {
  Layout layout;
  Candidate lean;

  // Whether it gives up faster prompts for a little memory.
  bool is_last_resort() const { return !layout.streams_experts || layout.host_experts != Layout::HostExperts::kBest; }
};

// The layout itself, and what it could give up to fit or to decode faster.
std::vector<Start> starts_of(const PlanInputs& in, const Layout& layout, const Steps& least, std::string* refusal) {
  using Host = Layout::HostExperts;
  std::vector<Start> starts;
  const auto add = [&](bool streams, Host host) {
    Layout variant = layout;
    variant.streams_experts = streams;
    variant.host_experts = host;
    std::optional<Candidate> lean = attempt(in, variant, Ladder::lowest(in.config, least), refusal);
    if (lean) starts.push_back({std::move(variant), std::move(*lean)});
  };
  add(true, Host::kBest);
  if (in.model.layers.empty()) return starts;
  const bool fails = starts.empty();
  const auto holds = [&](HostMode mode) { return !fails && starts.front().lean.plan.host_mode() == mode; };
  const bool has_gpu = layout.skeleton.has_gpu();
  if (has_gpu && (fails || !starts.front().lean.plan.holds_everything())) add(false, Host::kBest);
  for (const bool streams : {true, false}) {
    if (layout.skeleton.pins() && (fails || holds(HostMode::kPinned))) add(streams, Host::kUnpinned);
    if (holds(HostMode::kCached) && (streams || has_gpu)) add(streams, Host::kMapped);
  }
  return starts;
}

// Whether the best card alone holds everything, and no other could run any layer faster.
bool needs_no_other_card(const PlanInputs& in, const Start& start) {
  const std::vector<Machine::Gpu>& gpus = start.layout.skeleton.choice.gpus;
  const auto is_faster = [&](const Machine::Gpu& gpu) { return gpu.bandwidth.value > gpus[0].bandwidth.value; };
  if (std::ranges::any_of(gpus, is_faster)) return false;
  const auto top = attempt(in, start.layout, Ladder(in, start.lean.plan, /*lends=*/false).at(Ladder::kTop));
  return top && is_ideal(in, top->plan);
}

// Of all layouts. `refusal` gets the reason why the first does not fit.
std::vector<Start> all_starts(const PlanInputs& in, std::span<const Layout> layouts, const Steps& least,
                              std::string& refusal) {
  std::vector<Start> starts = starts_of(in, layouts.front(), least, &refusal);
  if (layouts.size() == 1 || (!starts.empty() && needs_no_other_card(in, starts.front()))) return starts;
  for (const Layout& layout : layouts.subspan(1)) {
    std::ranges::move(starts_of(in, layout, least, nullptr), std::back_inserter(starts));
  }
  return starts;
}

// The shortest steps that the search considers. On a GPU whose dense weights leave little or nothing, prefill's scratch
// takes their place, and the usual margin would buy so little of it that prompts took several times as long. There,
// every plan gets the steps that a second margin buys. They follow from the model and the machine alone, so no hand-set
// size wins that room back. That margin grows from nothing as the cache goes from being worth the usual one to half.
Steps least_steps(const PlanInputs& given) {
  Config config = given.config;
  config.kv.vram = config.kv.host = config.kv.disk = config.experts.vram = config.experts.host = config.gpu.dense = {};
  config.server.parallel.reset();
  const PlanInputs in{given.model, given.machine, config};
  const std::vector<Layout> layouts = checked_layouts(in, {});
  if (!layouts.front().skeleton.has_gpu()) return {};

  std::string refusal;
  const std::vector<Start> starts = all_starts(in, layouts, {}, refusal);
  const auto start = std::ranges::max_element(starts, {}, [](const Start& one) { return one.lean.decode; });
  if (start == starts.end() || start->lean.plan.experts_on_disk > 0) return {};
  const double share = std::clamp(2 * worth_of_cache(in, start->lean) / (1 - kDecodeKept) - 1, 0.0, 1.0);
  if (share == 1) return {};

  const Ladder ladder(in, start->lean.plan, /*lends=*/false);
  const double least = std::lerp(kDecodeKeptForSteps, 1.0, share) * start->lean.decode;
  const auto rung = highest_rung(in, start->layout, Ladder::kAmple, least, [&](int at) { return ladder.at(at); });
  if (!rung) return {};
  const Appetite appetite = ladder.at(rung->number);
  return {appetite.chunk, appetite.pass};
}

bool may_lend(const PlanInputs& in, const Plan& lean) {
  const auto is_automatic = [](const Size& size) { return size.kind == Size::Kind::kAuto; };
  return lean.experts_in_vram() > 0 && is_automatic(in.config.experts.vram) && is_automatic(in.config.kv.vram) &&
         !in.machine.host.is_unified;
}

// With an expert cache that lends to KV, or with one that does not. Lending wins a tie, since it also lets more
// sequences run at once.
std::optional<Priced> best_of(const PlanInputs& in, const Start& start, const Steps& steps, double least) {
  std::optional<Priced> fixed = best_of(in, start.layout, Ladder(in, start.lean.plan, /*lends=*/false, steps), least);
  if (!may_lend(in, start.lean.plan) || (fixed && is_ideal(in, fixed->plan))) return fixed;
  Layout layout = start.layout;
  layout.lends = true;
  std::optional<Priced> lending = best_of(in, layout, Ladder(in, start.lean.plan, /*lends=*/true, steps), least);
  const bool is_better =
      lending && lending->plan.kv.borrowed_blocks > 0 && (!fixed || lending->cost < fixed->cost + kLeastGain);
  return is_better ? lending : fixed;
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
           const Plan::Speculation& speculation, std::optional<double> least_decode) {
  const PlanInputs in{model, machine, config};
  const std::vector<Layout> layouts = checked_layouts(in, speculation);
  std::string refusal;
  Steps steps = least_steps(in);
  std::vector<Start> starts = all_starts(in, layouts, steps, refusal);
  if (starts.empty() && !all_starts(in, layouts, {}, refusal).empty()) {
    while (starts.empty()) starts = all_starts(in, layouts, steps = steps.shorter(), refusal);
  }
  if (starts.empty()) throw Error(Fault::kDoesNotFit, refusal);

  double fastest = 0;
  for (const Start& start : starts) fastest = std::max(fastest, start.lean.decode);
  const double least = least_decode && *least_decode <= fastest ? *least_decode : kDecodeKept * fastest;
  const auto is_plain = [&](const Start& start) { return start.lean.decode >= least && !start.is_last_resort(); };
  const bool needs_last_resort = std::ranges::none_of(starts, is_plain);

  std::optional<Priced> best;
  for (const Start& start : starts) {
    if (start.lean.decode < least || start.is_last_resort() != needs_last_resort) continue;
    std::optional<Priced> found = best_of(in, start, steps, least);
    if (found && (!best || found->cost < best->cost)) best = std::move(found);
  }
  Plan plan = std::move(best.value().plan);
  plan.least_decode = least;
  plan.imitates_gpu = false;
  predict(model, machine, plan);
  return plan;
}

bool can_place(const ModelOutline& model, const Machine& machine, const Config& config) {
  const PlanInputs in{model, machine, config};
  return std::ranges::any_of(checked_layouts(in, {}),
                             [&](const Layout& layout) { return !starts_of(in, layout, {}, nullptr).empty(); });
}

}  // namespace moraine
