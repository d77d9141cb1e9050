#include "engine/plan/layouts.h"

#include <map>
#include <numeric>
#include <ranges>

#include "core/units.h"
#include "engine/plan/overall_speed.h"
#include "engine/plan/placement.h"
#include "engine/plan/scratch.h"

namespace moraine {
namespace {

using Cards = std::vector<Machine::Gpu>;

KvPortion portion_of(const BlockFormat& format, const Boundary& first, const Boundary& end) {
  return {format, {first.cache, first.window, first.state_floats}, {end.cache, end.window, end.state_floats}};
}

Layout make_layout(const PlanInputs& in, Plan plan, Cards cards, const Cuts& cuts) {
  plan.choice.gpus = std::move(cards);
  plan.gpus.clear();
  plan.partitions.clear();
  for (const Machine::Gpu& gpu : plan.choice.gpus) plan.gpus.push_back({gpu.memory});
  for (int place = static_cast<int>(cuts.size()) - 2; place >= 0; --place) {
    const LayerRun layers{in.model.shape.boundaries[cuts[place + 1]], in.model.shape.boundaries[cuts[place]]};
    plan.partitions.push_back({.place = place,
                               .layers = layers,
                               .format = plan.format.with_reads(layers.first.read, layers.end.read),
                               .portion = portion_of(plan.format, layers.first, layers.end),
                               .expert_sums = RoutedExperts::sums_of(in.model.layers_in(layers))});
  }
  plan.pieces_in_ram.resize(in.model.pieces.size());
  return {std::move(plan), cuts};
}

// Splits the layers so that each card can hold the same share of what its own want. The share is a *fill*: up to 1 of
// the dense weights and the sequences' states, and beyond 1 of the experts and of a full context's KV too.
class Splitter {
 public:
  Splitter(const PlanInputs& in, const Plan& plan) {
    const ModelOutline& model = in.model;
    const int context = planned_context(model, in.config);
    const int sequences = in.config.server.parallel.value_or(1);
    limits_ = limits_for(model, kShortestChunk, sequences, context);
    std::vector<double> by_layer(model.shape.all_layers().end.layer + 1);
    for (const DensePiece& piece : model.pieces) {
      const bool is_counted = piece.layer != DensePiece::kAllLayers && piece.kind != DensePiece::Kind::kLookup;
      if (is_counted) by_layer[piece.layer + 1] += static_cast<double>(piece.bytes);
    }
    if (plan.speculation.has_model()) by_layer.back() += static_cast<double>(model.drafter->dense_bytes);
    std::partial_sum(by_layer.begin(), by_layer.end(), by_layer.begin());

    double experts = 0;
    for (Boundary last; const Boundary& boundary : model.shape.boundaries) {
      const KvPortion kv = portion_of(plan.format, {}, boundary);
      experts += static_cast<double>(bytes_of(model.layers_in({last, boundary})));
      needed_.push_back(by_layer[boundary.layer] +
                        static_cast<double>(sequences * kv.state_bytes(plan.format, context)));
      experts_.push_back(experts);
      kv_.push_back(static_cast<double>(plan.format.blocks_for(context) * kv.block_bytes()));
      last = boundary;
    }
  }

  // The highest fill at which so many of the cards hold all layers.
  double best_fill(std::span<const Machine::Gpu> cards) const {
    constexpr double kMost = 1024;
    const std::vector<double> rooms = rooms_of(cards);
    double low = 0;
    double high = kMost;
    for (int round = 0; round < 32; ++round) {
      const double middle = (low + high) / 2;
      (cut(rooms, Shares::at(middle)).second ? low : high) = middle;
    }
    return low;
  }

  // Each card in turn takes as many layers as it can at this fill, and at least one.
  Cuts cut(std::span<const Machine::Gpu> cards, double fill) const {
    return cut(rooms_of(cards), Shares::at(fill)).first;
  }

  // As that, with all dense weights and these shares of the rest. None if the last card would lack room.
  std::optional<Cuts> cut(std::span<const Machine::Gpu> cards, double experts, double kv) const {
    auto [cuts, fits] = cut(rooms_of(cards), {1, experts, kv});
    return fits ? std::optional(std::move(cuts)) : std::nullopt;
  }

 private:
  struct Shares {
    double dense, experts, kv;

    static Shares at(double fill) { return {std::min(fill, 1.0), std::max(fill - 1, 0.0), std::max(fill - 1, 0.0)}; }
  };

  std::vector<double> rooms_of(std::span<const Machine::Gpu> cards) const {
    std::vector<double> rooms;
    for (const Machine::Gpu& gpu : cards) {
      const uint64_t taken = gpu.driver_reserve + gpu.workspace_bytes(limits_);
      rooms.push_back(static_cast<double>(gpu.memory - std::min(gpu.memory, taken)));
    }
    return rooms;
  }

  // Also returns whether every card has room for what it took.
  std::pair<Cuts, bool> cut(std::span<const double> rooms, const Shares& shares) const {
    Cuts cuts = {static_cast<int>(needed_.size()) - 1};
    bool fits = true;
    for (auto later = static_cast<int>(rooms.size()); const double room : rooms) {
      const int end = cuts.back();
      const auto holds_from = [&](int first) {
        return shares.dense * (needed_[end] - needed_[first]) + shares.experts * (experts_[end] - experts_[first]) +
                   shares.kv * (kv_[end] - kv_[first]) <=
               room;
      };
      int first = --later == 0 ? 0 : end - 1;
      while (first > later && holds_from(first - 1)) --first;
      fits &= holds_from(first);
      cuts.push_back(first);
    }
    return {cuts, fits};
  }

  OpLimits limits_;
  std::vector<double> needed_;  // by boundary: the bytes before it
  std::vector<double> experts_;
  std::vector<double> kv_;
};

// The split that fills the cards evenly. If the first is faster than the last, it may do better with more of the
// layers, and with room for less than all of their experts, or of their KV.
std::vector<Cuts> list_splits(const PlanInputs& in, const Splitter& splitter, std::span<const Machine::Gpu> cards) {
  const double fill = splitter.best_fill(cards);
  std::vector<Cuts> splits = {splitter.cut(cards, fill)};
  if (fill <= 1 || cards.front().bandwidth.value <= cards.back().bandwidth.value) return splits;
  const auto depths = likely_depths(in.model, in.config);
  for (const int depth : depths | std::views::reverse) {
    for (const double experts : {0.0, std::min(fill - 1, 1.0) / 2, 1.0}) {
      const std::optional<Cuts> cuts = splitter.cut(cards, experts, 1.0 * depth / planned_context(in.model, in.config));
      if (cuts && std::ranges::count(splits, *cuts) == 0) splits.push_back(*cuts);
    }
  }
  return splits;
}

// A card can run layers beside the primary GPU only if it reads the same pinned memory.
bool can_join(const Machine::Gpu& gpu, const Machine::Gpu& primary) {
  return gpu.fault.empty() && gpu.memory > gpu.driver_reserve &&
         (gpu.pin_refusal.empty() || !primary.pin_refusal.empty());
}

// As ranked, with the fastest memory first, and with the fastest slot first. But the fastest cards may be too small to
// be of use, so further orders are led by each card that is faster than all ranked before it, and then by the slower
// ones of that kind. The user's own order is kept.
std::vector<Cards> list_orders(const Config& config, const Cards& ranked) {
  std::vector<Cards> orders = {ranked};
  if (config.gpu.devices) return orders;
  const auto add = [&](const auto& merit) {
    Cards cards;
    for (const Machine::Gpu& gpu : ranked) {
      const auto worth = [&](const Machine::Gpu& card) { return can_join(card, card) ? merit(card) : 0.0; };
      cards.insert(std::ranges::upper_bound(cards, worth(gpu), std::greater(), worth), gpu);
    }
    const auto is_same = [&](const Cards& other) {
      return std::ranges::equal(cards, other, {}, &Machine::Gpu::ordinal, &Machine::Gpu::ordinal);
    };
    if (std::ranges::none_of(orders, is_same)) orders.push_back(std::move(cards));
  };
  add([](const Machine::Gpu& gpu) { return gpu.bandwidth.value; });
  add([](const Machine::Gpu& gpu) { return gpu.link.source == Rate::Source::kGiven ? gpu.link.value : 1.0; });
  std::map<int, double> unbeaten;  // the bandwidths of those that are faster than all before them, by ordinal
  for (double fastest = 0; const Machine::Gpu& gpu : ranked) {
    if (!can_join(gpu, gpu) || gpu.bandwidth.value <= fastest) continue;
    unbeaten[gpu.ordinal] = fastest = gpu.bandwidth.value;
    add([&](const Machine::Gpu& card) { return unbeaten.contains(card.ordinal) ? unbeaten.at(card.ordinal) : 1.0; });
  }
  return orders;
}

// gpu.layers follows gpu.devices, or else the machine's order. The first card that has layers is the primary GPU.
Layout given_layout(const PlanInputs& in, const Plan& plan, Cards cards) {
  const std::vector<int>& counts = in.config.gpu.layers.value();
  const std::vector<Boundary>& boundaries = in.model.shape.boundaries;
  if (counts.size() != cards.size()) {
    bad_input("gpu.layers has {}, and there {} {}", format_count(counts.size(), "count"),
              cards.size() == 1 ? "is" : "are", format_count(cards.size(), "GPU"));
  }
  if (const int64_t all = std::reduce(counts.begin(), counts.end(), int64_t{0}); all != boundaries.back().layer) {
    bad_input(
        "gpu.layers adds up to {}, and the model runs {} layers. It only splits them among the cards: gpu.dense=SIZE "
        "keeps weights in RAM",
        all, boundaries.back().layer);
  }
  if (!in.config.gpu.devices) std::ranges::sort(cards, {}, &Machine::Gpu::ordinal);

  Cards ordered, secondary;
  Cuts cuts = {static_cast<int>(boundaries.size()) - 1};
  for (size_t i = 0; i < cards.size(); ++i) {
    (counts[i] > 0 ? ordered : secondary).push_back(cards[i]);
    if (counts[i] == 0) continue;
    if (!cards[i].fault.empty()) throw Error(Fault::kDoesNotFit, cards[i].fault);
    if (!cards[i].pin_refusal.empty() && ordered.front().pin_refusal.empty()) {
      fail(Fault::kDoesNotFit, "GPU {} cannot run layers, since it can pin no RAM ({})", cards[i].ordinal,
           cards[i].pin_refusal);
    }
    const int end = boundaries[cuts.back()].layer;
    const auto cut = std::ranges::lower_bound(boundaries, end - counts[i], {}, &Boundary::layer);
    if (cut->layer != end - counts[i]) {
      bad_input(
          "gpu.layers parts the model before layer {}, but layers {} to {} share weights or KV: that GPU can take {} "
          "or {}",
          end - counts[i], std::prev(cut)->layer, cut->layer - 1, end - cut->layer, end - std::prev(cut)->layer);
    }
    cuts.push_back(static_cast<int>(cut - boundaries.begin()));
  }
  ordered.insert(ordered.end(), secondary.begin(), secondary.end());
  return make_layout(in, plan, std::move(ordered), cuts);
}

}  // namespace

std::vector<Layout> list_layouts(const PlanInputs& in, const BlockFormat& format,
                                 const Plan::Speculation& speculation) {
  Plan plan{.format = format,
            .choice = choose_device(in.machine, in.config),
            .threads = in.config.cpu.threads.value_or(in.machine.host.cores),
            .speculation = speculation,
            .host = {in.machine.host.memory},
            .disk = {in.machine.disk.free}};
  plan.imitates_gpu = plan.choice.kind == DeviceKind::kEmulated;
  const Cards ranked = std::exchange(plan.choice.gpus, {});
  const int runs = static_cast<int>(in.model.shape.boundaries.size()) - 1;
  if (!ranked.empty() && in.config.gpu.layers) return {given_layout(in, plan, ranked)};

  std::vector<Layout> layouts = {make_layout(in, plan, ranked, {runs, 0})};
  if (plan.choice.kind == DeviceKind::kCuda && in.machine.host.is_unified && !in.model.layers.empty()) {
    layouts.push_back(layouts.front());
    layouts.back().caches_experts = false;
  }
  if (ranked.size() < 2) return layouts;

  const Splitter splitter(in, plan);
  for (bool is_first = true; Cards & cards : list_orders(in.config, ranked)) {
    if (!std::exchange(is_first, false)) layouts.push_back(make_layout(in, plan, cards, {runs, 0}));
    const Machine::Gpu primary = cards.front();
    Cards others;
    std::ranges::remove_copy_if(cards, std::back_inserter(others),
                                [&](const Machine::Gpu& gpu) { return can_join(gpu, primary); });
    std::erase_if(cards, [&](const Machine::Gpu& gpu) { return !can_join(gpu, primary); });
    const auto usable = std::ssize(cards);
    cards.insert(cards.end(), others.begin(), others.end());
    for (int count = 2; count <= std::min<int64_t>(usable, runs); ++count) {
      const std::span some = std::span(cards).first(count);
      for (const Cuts& cuts : list_splits(in, splitter, some)) layouts.push_back(make_layout(in, plan, cards, cuts));
    }
  }
  return layouts;
}

Layout with_cuts(const PlanInputs& in, const Layout& layout, const Cuts& cuts) {
  return make_layout(in, layout.skeleton, layout.skeleton.choice.gpus, cuts);
}

std::vector<Cuts> list_recuts(const Cuts& cuts, int steps) {
  std::vector<Cuts> recuts;
  for (size_t first = 1; first + 1 < cuts.size(); ++first) {
    for (const int shift : {-steps, steps}) {
      Cuts moved = cuts;
      for (size_t last = first; last + 1 < cuts.size(); ++last) {
        moved[last] += shift;
        if (std::ranges::adjacent_find(moved, std::less_equal()) == moved.end()) recuts.push_back(moved);
      }
    }
  }
  return recuts;
}

}  // namespace moraine
