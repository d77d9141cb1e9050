#include "engine/schedule/hang_guard.h"

#include <condition_variable>
#include <mutex>
#include <utility>

namespace moraine {

HangGuard::HangGuard(std::chrono::milliseconds tick, int ticks, std::function<void()> on_hang)
    : thread_([this, tick, ticks, report = std::move(on_hang)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any sleep;
        uint64_t seen = 0;
        for (int unchanged = 0; unchanged < ticks;) {
          sleep.wait_for(lock, stop, tick, [] { return false; });
          if (stop.stop_requested()) return;
          const uint64_t now = watched_;
          unchanged = std::exchange(seen, now) == now && now != 0 ? unchanged + 1 : 0;
        }
        report();
      }) {}

}  // namespace moraine
