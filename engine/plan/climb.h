#pragma once

#include <functional>
#include <memory>

#include "engine/plan/ladder.h"
#include "engine/plan/pricer.h"

namespace moraine {

// The search for one layout's best appetite. It takes one choice at a time, tries all of that choice's values, and
// keeps the one with the highest score, until no choice improves. Copies share their prices.
class Climb {
 public:
  // Starts at the lowest rung. Throws Fault::kDoesNotFit if even that is too much.
  Climb(const PlanInputs& inputs, const Layout& layout, const Appetite& first);

  void aim(Goal goal) { goal_ = goal; }

  // At the lowest rung, and at the best appetite so far.
  const Plan& lean() const { return pricer_->lean(); }
  Plan plan() const;
  bool lends() const { return point_.appetite.lends; }
  const Merit& merit() const { return here().merit; }
  double score() const { return goal_.score(merit()); }

  // Each goes on from the last with more tries. The first ones tell which climbs are worth going on with.
  void glance();
  void scout();
  void settle();
  // Moves layers from one GPU to another while that is faster.
  void recut();
  // Choices that share a memory can hold each other in place. So this forces a few to other values, and settles again.
  void shake();

  // Whether more memory on the devices would not make it faster.
  bool is_ideal() const;

 private:
  struct Point {
    Cuts cuts;
    Ladder ladder;
    int rung = 0;
    int halvings = 0;
    Appetite appetite;  // without what the ladder sets
  };
  using Outcome = Pricer::Outcome;

  void shake_ram();
  void shake_vram();
  template <class Choice>
  void force(Choice Appetite::* choice, std::type_identity_t<Choice> value);
  // Settles among the points that are allowed, and then among all. Comes back unless that was faster.
  void settle_from(const Point& start, std::function<bool(const Point&)> is_allowed);
  void recut_at_other_rungs();
  void free_last_gpu();
  bool may_recut() const { return point_.cuts.size() > 2 && !inputs().config.gpu.layers; }
  bool sizes_cache() const { return !inputs().model.layers.empty() && is_automatic(inputs().config.experts.vram); }
  int spare_gpus() const { return static_cast<int>(lean().gpus.size() + 1 - point_.cuts.size()); }
  const PlanInputs& inputs() const { return pricer_->inputs(); }
  Appetite appetite_at(const Point& point) const;
  const Outcome& outcome_at(const Point& point) const { return pricer_->price(point.cuts, appetite_at(point)); }
  const Outcome& here() const { return outcome_at(point_); }
  // Moves there if it is faster, or if it is as fast and `wins_tie`.
  void visit(const Point& point, bool wins_tie = false);
  template <class Choice>
  Point with(Choice Appetite::* choice, std::type_identity_t<Choice> value) const;
  template <class Choice>
  void try_each(Choice Appetite::* choice, std::initializer_list<Choice> values);
  Point at_rung(int rung) const;
  void try_cuts(int most_steps);
  void try_rungs(int stride);
  void try_sequences();
  void try_allowances(bool is_thorough);
  void try_allowance(int Appetite::* allowance, int KvSizes::* blocks, uint64_t memory, bool is_thorough);
  void try_claims();
  void try_savings();

  std::shared_ptr<Pricer> pricer_;
  Goal goal_;
  Point point_;
  std::function<bool(const Point&)> is_allowed_;
};

}  // namespace moraine
