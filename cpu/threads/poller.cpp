#include "cpu/threads/poller.h"

#include "core/spin.h"

namespace moraine::cpu {

void Poller::watch(Source source) {
  {
    const std::lock_guard lock(mutex_);
    arrivals_.push_back(std::move(source));
    has_arrivals_ = true;
  }
  thread_.push([this] { poll(); });  // A poll that is running takes the source first, and this one then finds none.
}

void Poller::stop() {
  stopping_ = true;
  thread_.wait();
  arrivals_.clear();
  stopping_ = has_arrivals_ = false;
}

void Poller::poll() {
  std::vector<Source> sources;
  for (Spin spin; !stopping_; spin.pause()) {
    if (has_arrivals_) {
      const std::lock_guard lock(mutex_);
      for (Source& source : arrivals_) sources.push_back(std::move(source));
      arrivals_.clear();
      has_arrivals_ = false;
    }
    std::erase_if(sources, [](const Source& source) { return !source(); });
    if (sources.empty()) return;
  }
}

}  // namespace moraine::cpu
