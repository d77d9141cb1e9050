#pragma once

#include <thread>

namespace moraine {

// Paces a polling loop. Now and then it offers the core to others, so that a machine with fewer cores than pollers
// slows down instead of stalling for whole time slices.
class Spin {
 public:
  // Returns true when it yielded, which happens seldom enough that the caller can afford to read a clock then.
  bool pause() {
    if (++turns_ % kTurnsPerYield == 0) {
      std::this_thread::yield();
      return true;
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // Arm's own hint, `yield`, takes no time on a core that has one thread.
#endif
    return false;
  }

 private:
  static constexpr unsigned kTurnsPerYield = 512;
  unsigned turns_ = 0;
};

}  // namespace moraine
