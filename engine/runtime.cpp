#include "engine/runtime.h"

#include "io/probe/host_limits.h"

namespace moraine {
namespace {

// The team's threads are pinned to cores only when they take every core. A smaller team is left to the OS scheduler,
// within its NUMA nodes, since the scheduler knows what else is running.
cpu::Team make_team(int threads, const Processors& processors) {
  const bool bound = threads >= processors.cores && threads <= std::ssize(processors.cpus);
  return cpu::Team(threads, bound ? processors.cpus : std::vector<int>{}, processors.nodes);
}

}  // namespace

Runtime::Runtime(const Config& config)
    : processors_(probe_processors()),
      cores_(usable_cores(processors_, probe_host_limits())),
      kernels_(cpu::select_kernels(config.cpu.isa)),
      team_(make_team(config.cpu.threads.value_or(cores_), processors_)) {}

Footprint Runtime::held() const {
  const std::lock_guard lock(mutex_);
  return held_;
}

void Runtime::take(const Footprint& footprint) {
  const std::lock_guard lock(mutex_);
  held_ += footprint;
}

void Runtime::give_back(const Footprint& footprint) {
  const std::lock_guard lock(mutex_);
  held_ -= footprint;
}

uint64_t Runtime::whole_ram(uint64_t free, bool is_unified) {
  const std::lock_guard lock(mutex_);
  if (held_.host == 0) ram_ = free;
  return std::min(ram_, free + held_.host + (is_unified ? held_.vram() : 0));
}

void Runtime::find_whole(Machine::Gpu& opened) {
  const std::lock_guard lock(mutex_);
  const uint64_t held = held_.on_gpu(opened.ordinal);
  if (held == 0) cards_[opened.ordinal] = {opened.memory, opened.driver_reserve};
  opened.memory = std::min(cards_.at(opened.ordinal).memory, opened.memory + held);
}

void Runtime::recall(Machine::Gpu& closed) const {
  const std::lock_guard lock(mutex_);
  const auto card = cards_.find(closed.ordinal);
  if (card == cards_.end()) return;
  closed.memory = card->second.memory;
  closed.driver_reserve = card->second.driver_reserve;
}

}  // namespace moraine
