#include "cpu/cpu_backend.h"

#include <atomic>
#include <optional>

#include "core/check.h"
#include "core/step_record.h"
#include "cpu/ops/executor.h"

namespace moraine::cpu {
namespace {

// Nothing is ever pending, so the back end serves as its own side queue.
class CpuBackend final : public Backend, private SideQueue {
 public:
  CpuBackend(Team& team, const Kernels& kernels) : team_(team), kernels_(kernels) {}

  DeviceInfo info() const override { return {DeviceKind::kCpu, "CPU", 0}; }

  Buffer allocate(size_t bytes) override { return allocate_pages(bytes); }
  Buffer allocate_mapped(size_t bytes) override { return allocate_pages(bytes); }
  Pinning pin(std::span<std::byte> memory, const std::function<void(size_t)>&) override {
    return {{memory.data(), [](std::byte*) {}}};
  }

  size_t workspace_bytes(const OpLimits& limits) const override { return cpu::workspace_bytes(limits, team_.size()); }

  void reserve(const OpLimits& limits) override { executor_.emplace(team_, kernels_, limits); }

  void upload(void* device, const void* host, size_t bytes) override {
    if (bytes > 0) std::memcpy(device, host, bytes);
  }
  void download(void* host, const void* device, size_t bytes) override {
    if (bytes > 0) std::memcpy(host, device, bytes);
  }
  void clear(void* device, size_t bytes) override { std::memset(device, 0, bytes); }
  void synchronize() override {}
  bool idle() override { return true; }
  SideQueue& side() override { return *this; }
  void stamp(int64_t* time) override { std::atomic_ref(*time).store(host_time(), std::memory_order_release); }
  void replay(int, const std::function<void()>& enqueue) override { enqueue(); }
  bool recording() const override { return false; }

  void announce(Decoding rows) override { executor_.value().allow_tiles(rows == Decoding::kNoRows); }

  void run(const Op& op) override {
    MORAINE_CHECK(executor_.has_value(), "an op came before reserve()");
    executor_->run(op);
  }

 private:
  void follow() override {}
  void mark(int) override {}
  void precede(int) override {}

  Team& team_;
  const Kernels& kernels_;
  std::optional<Executor> executor_;
};

}  // namespace

size_t workspace_bytes(const OpLimits& limits, int members) { return Executor::workspace_bytes(limits, members); }

std::unique_ptr<Backend> make_backend(Team& team, const Kernels& kernels) {
  return std::make_unique<CpuBackend>(team, kernels);
}

}  // namespace moraine::cpu
