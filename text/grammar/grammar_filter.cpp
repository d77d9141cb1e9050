#include "text/grammar/grammar_filter.h"

namespace moraine::grammar {

GrammarFilter::GrammarFilter(std::shared_ptr<MaskWorkers> workers, std::shared_ptr<MaskAutomaton> automaton, Expr reply)
    : workers_(std::move(workers)),
      automaton_(std::move(automaton)),
      cursor_(std::make_shared<Cursor>(Cursor{.rest = reply})),
      advanced_(workers_->advance(automaton_, cursor_)) {}

bool GrammarFilter::wait_until(Clock::time_point deadline) const {
  return !advanced_.valid() || advanced_.wait_until(deadline) == std::future_status::ready;
}

const Mask& GrammarFilter::current() const {
  if (advanced_.valid()) advanced_.get();
  return *cursor_->mask;
}

void GrammarFilter::accept(TokenId token) {
  current();  // Waits for the worker, which owns the cursor until it is done.
  cursor_->token = token;
  advanced_ = workers_->advance(automaton_, cursor_);
}

}  // namespace moraine::grammar
