#include "engine/plan/climb.h"

#include <bit>

#include "engine/plan/overall_speed.h"
#include "engine/plan/placement.h"

namespace moraine {
namespace {

// A point that has less than this share of the best speed is not searched around.
constexpr double kWithinReach = 0.97;
// An even split has the most room for KV, so it is not left for a gain that is only rounding.
constexpr double kWorthRecutting = 1.0001;

// Each slot's recurrent or windowed state is allocated whether or not a sequence runs there, so together the slots get
// at most an eighth of what the dense weights leave.
int most_sequences(const Plan& lean) {
  uint64_t room = lean.has_gpu() ? 0 : lean.host.capacity - lean.host.dense;
  for (const Plan::Partition& partition : lean.partitions) {
    if (lean.has_gpu()) room += lean.gpus[partition.place].capacity - lean.gpus[partition.place].dense;
  }
  const uint64_t states = room / 8 / (lean.format.state().bytes(kLongestContext) + 1);
  return static_cast<int>(std::bit_floor(std::clamp<uint64_t>(states, 1, kDefaultParallel)));
}

// With all that spares VRAM. Each saving alone may be too small to make room for another weight.
Appetite leanest(const PlanInputs& in, const Plan& lean, Appetite appetite) {
  if (!lean.has_gpu()) return appetite;
  appetite.streams_experts = appetite.lends = false;
  appetite.host_experts = Appetite::HostExperts::kUnpinned;
  appetite.has_vram_kv = !is_automatic(in.config.kv.vram) || !lean.pins();
  return appetite;
}

}  // namespace

Climb::Climb(const PlanInputs& inputs, Layout layout, const Appetite& first)
    : in_(&inputs),
      layout_(std::move(layout)),
      lean_(size_plan(inputs, layout_, first)),
      ladder_(lean_),
      first_(first),
      point_{.appetite = first},
      here_(outcome_of(lean_)) {}

Plan Climb::plan() const { return size_plan(*in_, layout_, ladder_.at(point_.rung, point_.halvings, point_.appetite)); }

void Climb::glance() {
  const int context = likely_context(in_->model, in_->config);
  visit({Ladder::kTop / 2, 0, point_.appetite});
  if (lean_.format.blocks_for(context) <= here_.kv.primary_blocks()) return;
  visit(with(&Appetite::kv_in_memory, context));
  visit(with(&Appetite::kv_before_cache, context));
}

void Climb::scout() {
  try_allowances(/*is_thorough=*/false);
  try_rungs(3);
  try_sequences();
  try_claims();
  try_savings();
}

void Climb::settle() {
  for (double before = -1; speed() > kTie * before;) {
    before = speed();
    try_rungs(1);
    try_sequences();
    try_allowances(/*is_thorough=*/true);
    try_claims();
    try_savings();
  }
}

void Climb::recut() {
  const auto improves = [&](Layout& layout) {
    try {
      Climb other(*in_, std::move(layout), first_);
      other.here_ = other.outcome_at(other.point_ = point_);
      if (other.speed() <= kWorthRecutting * speed()) return false;
      *this = std::move(other);
      return true;
    } catch (const Error& error) {
      if (error.fault() != Fault::kDoesNotFit) throw;
      return false;
    }
  };
  for (const int steps : {4, 2, 1}) {
    for (bool goes_on = true; goes_on;) {
      std::vector<Layout> layouts = list_recuts(*in_, layout_, steps);
      goes_on = std::ranges::any_of(layouts, improves);
    }
  }
  settle();
}

// Scratch and layers compete for each card, so another rung may do better with another split.
void Climb::recut_at_other_rungs() {
  if (lean_.partitions.size() == 1) return;
  for (const int shift : {0, -1, 1, -2, 2, -4, 4}) {
    const int rung = point_.rung + shift;
    if (rung < 0 || rung > Ladder::kTop) continue;
    Climb other = *this;
    other.point_.rung = rung;
    other.here_ = other.outcome_at(other.point_);
    other.recut();
    if (other.speed() > kWorthRecutting * speed()) *this = std::move(other);
  }
}

void Climb::shake() {
  const auto force = [&]<class Choice>(Choice Appetite::* choice, std::type_identity_t<Choice> value) {
    if (point_.appetite.*choice == value) return;
    settle_from(with(choice, value), [=](const Point& point) { return point.appetite.*choice == value; });
  };
  for (double before = 0; speed() > kTie * before;) {
    before = speed();
    for (const Appetite& lean : {first_, leanest(*in_, lean_, first_)}) {
      settle_from({.appetite = lean}, [](const Point& point) { return point.rung == 0; });
    }
    for (int sequences = most_sequences(lean_); sequences > 0 && !in_->config.server.parallel; sequences /= 2) {
      force(&Appetite::sequences, sequences);
    }
    for (const auto allowance : {&Appetite::pinned_blocks, &Appetite::disk_blocks}) {
      force(allowance, point_.appetite.*allowance / 2);
      force(allowance, 0);
    }
    for (const auto host : {Appetite::HostExperts::kMapped, Appetite::HostExperts::kCached}) {
      if (here_.has_host_experts) force(&Appetite::host_experts, host);
    }
    if (!lean_.has_gpu()) continue;
    force(&Appetite::keeps_lookup, !point_.appetite.keeps_lookup);
    force(&Appetite::has_vram_kv, true);
    recut_at_other_rungs();
  }
}

void Climb::settle_from(const Point& start, std::function<bool(const Point&)> is_allowed) {
  const Point best = point_;
  const double speed_before = speed();
  here_ = outcome_at(point_ = start);
  is_allowed_ = std::move(is_allowed);
  settle();
  is_allowed_ = nullptr;
  if (speed() > kWithinReach * speed_before) settle();
  if (speed() <= kTie * speed_before) here_ = outcome_at(point_ = best);
}

bool Climb::is_ideal() const {
  return here_.holds_everything && point_.rung == Ladder::kTop &&
         here_.kv.slots == in_->config.server.parallel.value_or(kDefaultParallel);
}

Climb::Outcome Climb::outcome_of(const Plan& plan) const {
  return {overall_speed(*in_, plan), plan.kv,
          plan.holds_everything() && plan.kv.context == planned_context(in_->model, in_->config),
          plan.host_mode().has_value()};
}

const Climb::Outcome& Climb::outcome_at(const Point& point) {
  const auto [known, is_new] = known_.try_emplace(ladder_.at(point.rung, point.halvings, point.appetite));
  try {
    if (is_new) known->second = outcome_of(size_plan(*in_, layout_, known->first));
  } catch (const Error& error) {
    if (error.fault() != Fault::kDoesNotFit) throw;
  }
  return known->second;
}

void Climb::visit(const Point& point, bool wins_tie) {
  if (is_allowed_ && !is_allowed_(point)) return;
  const Outcome& there = outcome_at(point);
  if (wins_tie ? there.speed < speed() : there.speed <= kTie * speed()) return;
  point_ = point;
  here_ = there;
}

template <class Choice>
Climb::Point Climb::with(Choice Appetite::* choice, std::type_identity_t<Choice> value) const {
  Point point = point_;
  point.appetite.*choice = value;
  return point;
}

template <class Choice>
void Climb::try_each(Choice Appetite::* choice, std::initializer_list<Choice> values) {
  for (const Choice value : values) visit(with(choice, value));
}

void Climb::try_rungs(int stride) {
  for (int rung = Ladder::kTop; rung >= 0; rung -= stride) {
    visit({rung, point_.halvings, point_.appetite}, rung > point_.rung);
    if (point_.rung == Ladder::kTop && here_.holds_everything) break;
  }
}

void Climb::try_sequences() {
  if (in_->config.server.parallel) return;
  for (int sequences = most_sequences(lean_); sequences > 0; sequences /= 2)
    visit(with(&Appetite::sequences, sequences));
}

void Climb::try_allowances(bool is_thorough) {
  if (lean_.pins() && is_automatic(in_->config.kv.host)) {
    try_allowance(&Appetite::pinned_blocks, &KvSizes::host_blocks, lean_.host.capacity, is_thorough);
  }
  if (is_automatic(in_->config.kv.disk)) {
    try_allowance(&Appetite::disk_blocks, &KvSizes::disk_blocks, lean_.disk.capacity, is_thorough);
  }
}

// An allowance is a power of two, of which the tier uses more than half. One call lowers it by two steps, or to
// nothing.
void Climb::try_allowance(int Appetite::* allowance, int KvSizes::* blocks, uint64_t memory, bool is_thorough) {
  const auto covering = [](uint64_t used) { return static_cast<int>(used == 0 ? 0 : std::bit_ceil(used)); };
  for (int most = covering(std::min<uint64_t>(memory / lean_.format.bytes(), kMostAutomaticBlocks));;) {
    const Point point = with(allowance, most);
    const Outcome& there = outcome_at(point);
    const int enough = there.speed > 0 ? covering(there.kv.*blocks) : most;
    if (enough >= most) visit(point, most < point_.appetite.*allowance);
    if (most == 0 || (!is_thorough && point_.appetite.*allowance == most)) return;
    most = 4 * most <= point_.appetite.*allowance ? 0 : std::min(most / 2, enough);
  }
}

// One claim on VRAM and one on RAM, each for the depths that are not held without it.
void Climb::try_claims() {
  using enum Appetite::KvRam;
  const auto depths = likely_depths(in_->model, in_->config);
  const auto try_depths = [&](Point point, int Appetite::* claim, int held) {
    for (const int depth : std::span(depths).subspan(1)) {
      point.appetite.*claim = depth;
      if (lean_.format.blocks_for(depth) > held) visit(point);
    }
  };
  if (lean_.has_gpu() && is_automatic(in_->config.kv.vram)) {
    Point bare = with(&Appetite::kv_before_cache, 0);
    bare.appetite.kv_before_dense = 0;
    visit(bare, /*wins_tie=*/true);
    const int held = outcome_at(bare).kv.own_device_blocks();
    if (!in_->model.layers.empty()) try_depths(bare, &Appetite::kv_before_cache, held);
    try_depths(bare, &Appetite::kv_before_dense, held);
  }
  Point bare = with(&Appetite::kv_in_memory, 0);
  bare.appetite.kv_ram = kAmple;
  visit(bare, /*wins_tie=*/true);
  const KvSizes& kv = outcome_at(bare).kv;
  if (lean_.format.blocks_for(depths.back()) <= kv.vram_blocks + kv.host_blocks) return;
  try_depths(bare, &Appetite::kv_in_memory, kv.vram_blocks + kv.host_blocks);
  for (const auto ram : {kSpare, kExperts, kHeadroom}) {
    bare.appetite.kv_ram = ram;
    visit(bare);
    Point more = bare;
    more.appetite.pinned_blocks = std::max(2 * bare.appetite.pinned_blocks, 1);
    if (lean_.pins() && 2 * outcome_at(more).kv.host_blocks > more.appetite.pinned_blocks) visit(more);
  }
}

void Climb::try_savings() {
  using enum Appetite::HostExperts;
  if (here_.has_host_experts) try_each(&Appetite::host_experts, {kPinned, kUnpinned, kMapped, kCached});
  if (!lean_.has_gpu()) return;
  for (int halvings = 0; halvings < 4 && here_.has_host_experts; ++halvings)
    visit({point_.rung, halvings, point_.appetite});
  try_each(&Appetite::keeps_lookup, {false, true});
  if (!point_.appetite.lends && is_automatic(in_->config.kv.vram)) try_each(&Appetite::has_vram_kv, {true, false});
}

}  // namespace moraine
