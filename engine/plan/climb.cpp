#include "engine/plan/climb.h"

#include <bit>

#include "engine/plan/placement.h"

namespace moraine {
namespace {

// A point that has less than this share of the best score is not searched around.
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

Climb::Climb(const PlanInputs& inputs, const Layout& layout, const Appetite& first)
    : pricer_(std::make_shared<Pricer>(inputs, layout, first)),
      point_{.cuts = layout.cuts, .ladder = Ladder::suiting(lean()), .appetite = first} {}

Plan Climb::plan() const { return pricer_->size(point_.cuts, appetite_at(point_)); }

void Climb::glance() {
  const int context = likely_context(inputs().model, inputs().config);
  visit(at_rung(Ladder::kTop / 2));
  if (lean().format.blocks_for(context) <= here().kv.primary_blocks()) return;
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
  for (double before = -1; score() > kTie * before;) {
    before = score();
    try_rungs(1);
    try_sequences();
    try_allowances(/*is_thorough=*/true);
    try_claims();
    try_savings();
  }
}

void Climb::recut() {
  if (may_recut()) try_cuts(point_.cuts.front());
  settle();
}

// Scratch and layers compete for each card, so another rung may do better with another split.
void Climb::recut_at_other_rungs() {
  constexpr int kNearbySteps = 4;
  for (const int shift : {0, -1, 1, -2, 2, -4, 4}) {
    const int rung = point_.rung + shift;
    if (rung < 0 || rung > Ladder::kTop) continue;
    Climb other = *this;
    other.point_.rung = rung;
    other.try_cuts(shift == 0 ? point_.cuts.front() : kNearbySteps);
    other.settle();
    if (other.score() > kWorthRecutting * score()) point_ = other.point_;
  }
}

// Moving layers leaves every GPU at least one. So the last in the order gives all of its to the one before.
void Climb::free_last_gpu() {
  Climb other = *this;
  other.point_.cuts.erase(other.point_.cuts.end() - 2);
  other.recut();
  if (other.score() > kTie * score()) point_ = other.point_;
}

void Climb::shake() {
  for (double before = 0; score() > kTie * before;) {
    before = score();
    for (const Appetite& start : {pricer_->first(), leanest(inputs(), lean(), pricer_->first())}) {
      settle_from({.cuts = point_.cuts, .ladder = point_.ladder, .appetite = start},
                  [](const Point& point) { return point.rung == 0; });
    }
    for (int sequences = most_sequences(lean()); sequences > 0 && !inputs().config.server.parallel; sequences /= 2) {
      force(&Appetite::sequences, sequences);
    }
    shake_ram();
    if (lean().has_gpu()) shake_vram();
  }
}

void Climb::shake_ram() {
  for (const auto allowance : {&Appetite::pinned_blocks, &Appetite::disk_blocks}) {
    force(allowance, point_.appetite.*allowance / 2);
    force(allowance, 0);
  }
  for (const auto host : {Appetite::HostExperts::kMapped, Appetite::HostExperts::kCached}) {
    if (here().has_host_experts) force(&Appetite::host_experts, host);
  }
}

void Climb::shake_vram() {
  force(&Appetite::keeps_lookup, !point_.appetite.keeps_lookup);
  force(&Appetite::has_vram_kv, true);
  // A cache that lends would gain only what it must lend again to every short chat.
  if (!here().holds_everything && !lends()) force(&Appetite::kv_follows_chunk, false);
  if (sizes_cache() && spare_gpus() > 0) force(&Appetite::secondaries, point_.appetite.secondaries > 0 ? 0 : INT_MAX);
  if (sizes_cache() && here().reads_experts && point_.appetite.dense_share == 1) {
    // The lean plan may have had no cache to lend.
    Point start = with(&Appetite::dense_share, 0.0);
    start.appetite.lends = may_lend(inputs());
    start.appetite.has_vram_kv = true;
    settle_from(start, [](const Point& point) { return point.appetite.dense_share == 0; });
  }
  if (may_recut()) recut_at_other_rungs();
  if (may_recut()) free_last_gpu();
}

template <class Choice>
void Climb::force(Choice Appetite::* choice, std::type_identity_t<Choice> value) {
  if (point_.appetite.*choice == value) return;
  settle_from(with(choice, value), [=](const Point& point) { return point.appetite.*choice == value; });
}

void Climb::settle_from(const Point& start, std::function<bool(const Point&)> is_allowed) {
  const Point best = point_;
  const double score_before = score();
  point_ = start;
  is_allowed_ = std::move(is_allowed);
  settle();
  is_allowed_ = nullptr;
  if (score() > kWithinReach * score_before) settle();
  if (score() <= kTie * score_before) point_ = best;
}

bool Climb::is_ideal() const {
  return here().holds_everything && point_.rung == Ladder::kTop &&
         here().kv.slots == inputs().config.server.parallel.value_or(kDefaultParallel);
}

Appetite Climb::appetite_at(const Point& point) const {
  return point.ladder.at(point.rung, point.halvings, point.appetite);
}

void Climb::visit(const Point& point, bool wins_tie) {
  if (is_allowed_ && !is_allowed_(point)) return;
  const double there = goal_.score(outcome_at(point).merit);
  if (wins_tie ? there >= score() : there > kTie * score()) point_ = point;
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

Climb::Point Climb::at_rung(int rung) const {
  Point point = point_;
  point.rung = rung;
  return point;
}

// The short moves come last, and each length is tried until it gains no more.
void Climb::try_cuts(int most_steps) {
  const auto improves = [&](const Cuts& cuts) {
    Point point = point_;
    point.cuts = cuts;
    if (goal_.score(outcome_at(point).merit) <= kWorthRecutting * score()) return false;
    point_ = std::move(point);
    return true;
  };
  for (int steps = most_steps; steps > 0; steps = steps * 3 / 4) {
    while (std::ranges::any_of(list_recuts(point_.cuts, steps), improves)) continue;
  }
}

void Climb::try_rungs(int stride) {
  for (int rung = Ladder::kTop; rung >= 0; rung -= stride) {
    visit(at_rung(rung), rung > point_.rung);
    if (point_.rung == Ladder::kTop && here().holds_everything) break;
  }
}

void Climb::try_sequences() {
  if (inputs().config.server.parallel) return;
  for (int sequences = most_sequences(lean()); sequences > 0; sequences /= 2)
    visit(with(&Appetite::sequences, sequences));
}

void Climb::try_allowances(bool is_thorough) {
  if (lean().pins() && is_automatic(inputs().config.kv.host)) {
    try_allowance(&Appetite::pinned_blocks, &KvSizes::host_blocks, lean().host.capacity, is_thorough);
  }
  if (is_automatic(inputs().config.kv.disk)) {
    try_allowance(&Appetite::disk_blocks, &KvSizes::disk_blocks, lean().disk.capacity, is_thorough);
  }
}

// An allowance is a power of two, of which the tier uses more than half. One call lowers it by two steps, or to
// nothing.
void Climb::try_allowance(int Appetite::* allowance, int KvSizes::* blocks, uint64_t memory, bool is_thorough) {
  const auto covering = [](uint64_t used) { return static_cast<int>(used == 0 ? 0 : std::bit_ceil(used)); };
  for (int most = covering(std::min<uint64_t>(memory / lean().format.bytes(), kMostAutomaticBlocks));;) {
    const Point point = with(allowance, most);
    const Outcome& there = outcome_at(point);
    const int enough = there.fits() ? covering(there.kv.*blocks) : most;
    if (enough >= most) visit(point, most < point_.appetite.*allowance);
    if (most == 0 || (!is_thorough && point_.appetite.*allowance == most)) return;
    most = 4 * most <= point_.appetite.*allowance ? 0 : std::min(most / 2, enough);
  }
}

// One claim on VRAM and one on RAM, each for the depths that are not held without it.
void Climb::try_claims() {
  using enum Appetite::KvRam;
  const auto depths = likely_depths(inputs().model, inputs().config);
  const auto try_depths = [&](Point point, int Appetite::* claim, int held) {
    for (const int depth : std::span(depths).subspan(1)) {
      point.appetite.*claim = depth;
      if (lean().format.blocks_for(depth) > held) visit(point);
    }
  };
  if (lean().has_gpu() && is_automatic(inputs().config.kv.vram)) {
    Point bare = with(&Appetite::kv_before_cache, 0);
    bare.appetite.kv_before_dense = 0;
    visit(bare, /*wins_tie=*/true);
    const int held = outcome_at(bare).kv.own_device_blocks();
    if (!inputs().model.layers.empty()) try_depths(bare, &Appetite::kv_before_cache, held);
    try_depths(bare, &Appetite::kv_before_dense, held);
  }
  Point bare = with(&Appetite::kv_in_memory, 0);
  bare.appetite.kv_ram = kAmple;
  visit(bare, /*wins_tie=*/true);
  const KvSizes& kv = outcome_at(bare).kv;
  if (lean().format.blocks_for(depths.back()) <= kv.vram_blocks + kv.host_blocks) return;
  try_depths(bare, &Appetite::kv_in_memory, kv.vram_blocks + kv.host_blocks);
  for (const auto ram : {kSpare, kExperts, kHeadroom}) {
    bare.appetite.kv_ram = ram;
    visit(bare);
    Point more = bare;
    more.appetite.pinned_blocks = std::max(2 * bare.appetite.pinned_blocks, 1);
    if (lean().pins() && 2 * outcome_at(more).kv.host_blocks > more.appetite.pinned_blocks) visit(more);
  }
}

void Climb::try_savings() {
  using enum Appetite::HostExperts;
  if (here().has_host_experts) try_each(&Appetite::host_experts, {kPinned, kUnpinned, kMapped, kCached});
  if (!lean().has_gpu()) return;
  for (int halvings = 0; halvings < 4 && here().has_host_experts; ++halvings) {
    Point point = point_;
    point.halvings = halvings;
    visit(point);
  }
  if (!here().holds_everything) {
    Point point = point_;
    point.ladder = Ladder::longest(inputs().model, lean());
    visit(point);
  }
  try_each(&Appetite::keeps_lookup, {false, true});
  for (int count = spare_gpus(); count >= 0 && sizes_cache(); --count) {
    visit(with(&Appetite::secondaries, count == spare_gpus() ? INT_MAX : count));
  }
  if (here().reads_experts && sizes_cache()) try_each(&Appetite::dense_share, {1.0, 0.75, 0.5, 0.25, 0.0});
  if (!point_.appetite.lends && is_automatic(inputs().config.kv.vram)) try_each(&Appetite::has_vram_kv, {true, false});
}

}  // namespace moraine
