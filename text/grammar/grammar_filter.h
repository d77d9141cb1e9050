#pragma once

#include "text/grammar/mask_workers.h"
#include "text/token_filter.h"

namespace moraine::grammar {

// Allows the tokens after which the reply can still become a string of `reply`, and an end of text once it is one.
class GrammarFilter final : public TokenFilter {
 public:
  // `reply` is an expression of the automaton's grammar.
  GrammarFilter(std::shared_ptr<MaskWorkers> workers, std::shared_ptr<MaskAutomaton> automaton, Expr reply);
  GrammarFilter(const GrammarFilter&) = delete;
  GrammarFilter& operator=(const GrammarFilter&) = delete;
  ~GrammarFilter() override { workers_->release(std::move(automaton_)); }

  bool wait_until(Clock::time_point deadline) const override;
  bool restricts() const override { return current().restricts; }
  std::span<const uint64_t> allowed() const override { return current().allowed; }
  void accept(TokenId token) override;

 private:
  const Mask& current() const;

  std::shared_ptr<MaskWorkers> workers_;
  std::shared_ptr<MaskAutomaton> automaton_;
  std::shared_ptr<Cursor> cursor_;
  std::shared_future<void> advanced_;  // valid if the last token went to a worker
};

}  // namespace moraine::grammar
