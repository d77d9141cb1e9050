#include "app/wakeup.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>

#include "core/error.h"

namespace moraine {

bool wait_for_any(std::span<pollfd> watched, Clock::time_point deadline) {
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    const int timeout = deadline == kNever ? -1 : static_cast<int>(std::max<int64_t>(left, 0));
    if (const int ready = poll(watched.data(), watched.size(), timeout); ready >= 0) return ready > 0;
    if (errno != EINTR) fail(Fault::kInternal, "poll failed: {}", system_message(errno));
  }
}

Wakeup::Wakeup() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!descriptor_) fail(Fault::kInternal, "cannot create an eventfd: {}", system_message(errno));
}

void Wakeup::set() const { eventfd_write(descriptor_.get(), 1); }

bool Wakeup::clear() const {
  eventfd_t count = 0;
  return eventfd_read(descriptor_.get(), &count) == 0;
}

void Wakeup::wait() const {
  pollfd watched = watch();
  wait_for_any({&watched, 1});
}

}  // namespace moraine
