#pragma once

#include <span>

#include "core/clock.h"
#include "core/host_device.h"

namespace moraine {

// Constrained decoding, as the engine sees it: narrows what one request may generate. The step thread calls it between
// steps, and what it throws fails that request. After accept(), a filter may work on another thread; its other members
// then wait for that work.
class TokenFilter {
 public:
  virtual ~TokenFilter() = default;
  // Returns true as soon as no other member would have to wait, or else false at `deadline`.
  virtual bool wait_until(Clock::time_point deadline) const = 0;
  // Whether any token is ruled out now.
  virtual bool restricts() const = 0;
  // If so: a bit for each token that may come next, the lowest first. At least one is set, and tokens past the end are
  // ruled out.
  virtual std::span<const uint64_t> allowed() const = 0;
  // Hears of every generated token.
  virtual void accept(TokenId token) = 0;

  bool allows(TokenId token) const {
    return !restricts() || (token / 64 < std::ssize(allowed()) && (allowed()[token / 64] >> (token % 64) & 1U) != 0);
  }
};

}  // namespace moraine
