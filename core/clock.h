#pragma once

#include <chrono>
#include <cstdint>

namespace moraine {

using Clock = std::chrono::steady_clock;

inline double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

inline double seconds_since(Clock::time_point start) { return seconds_between(start, Clock::now()); }

// In nanoseconds, for records that a device stamps too.
inline int64_t host_time() { return Clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

}  // namespace moraine
