#pragma once

#include <map>

#include "engine/plan/ladder.h"

namespace moraine {

// The search for one layout's best appetite. It takes one choice at a time, tries all of that choice's values, and
// keeps the one with the highest overall speed, until no choice improves.
class Climb {
 public:
  // Starts at the lowest rung. Throws Fault::kDoesNotFit if even that is too much.
  Climb(const PlanInputs& inputs, Layout layout, const Appetite& first);

  // At the lowest rung, and at the best appetite so far.
  const Plan& lean() const { return lean_; }
  Plan plan() const;
  bool lends() const { return first_.lends; }
  double speed() const { return here_.speed; }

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
    int rung = 0;
    int halvings = 0;
    Appetite appetite;  // without what the ladder sets
  };
  struct Outcome {
    double speed = 0;  // 0 if it does not fit
    KvSizes kv;
    bool holds_everything = false;
    bool has_host_experts = false;
  };

  // Settles among the points that are allowed, and then among all. Comes back unless that was faster.
  void settle_from(const Point& start, std::function<bool(const Point&)> is_allowed);
  void recut_at_other_rungs();
  Outcome outcome_of(const Plan& plan) const;
  const Outcome& outcome_at(const Point& point);
  // Moves there if it is faster, or if it is as fast and `wins_tie`.
  void visit(const Point& point, bool wins_tie = false);
  template <class Choice>
  Point with(Choice Appetite::* choice, std::type_identity_t<Choice> value) const;
  template <class Choice>
  void try_each(Choice Appetite::* choice, std::initializer_list<Choice> values);
  void try_rungs(int stride);
  void try_sequences();
  void try_allowances(bool is_thorough);
  void try_allowance(int Appetite::* allowance, int KvSizes::* blocks, uint64_t memory, bool is_thorough);
  void try_claims();
  void try_savings();

  const PlanInputs* in_;
  Layout layout_;
  Plan lean_;
  Ladder ladder_;
  Appetite first_;
  Point point_;
  Outcome here_;
  std::function<bool(const Point&)> is_allowed_;
  std::map<Appetite, Outcome> known_;
};

}  // namespace moraine
