#include "cpu/emulated/emulated_backend.h"

#include <atomic>
#include <chrono>
#include <unordered_map>

#include "core/clock.h"
#include "core/error.h"
#include "core/pages.h"
#include "core/step_record.h"
#include "core/work_queue.h"
#include "cpu/address.h"
#include "cpu/cpu_backend.h"
#include "cpu/emulated/emulated_reach.h"

namespace moraine::cpu {
namespace {

class EmulatedBackend final : public Backend {
 public:
  EmulatedBackend(const Kernels& kernels, EmulatedOptions options)
      : options_(std::move(options)), memory_(options_.memory), device_(make_backend(team_, kernels)) {}

  ~EmulatedBackend() override { wait_for_both(); }

  DeviceInfo info() const override { return {DeviceKind::kEmulated, "emulated device", memory_.free_bytes()}; }

  Buffer allocate(size_t bytes) override {
    if (fails(EmulatedCall::kAllocate)) fail(Fault::kDoesNotFit, "the emulated device refused an allocation");
    return freed_when_idle(memory_.allocate(bytes));
  }

  Buffer allocate_mapped(size_t bytes) override {
    return freed_when_idle(EmulatedMemory::map(allocate_pages(bytes), bytes));
  }

  Pinning pin(std::span<std::byte> memory, const std::function<void(size_t)>&) override {
    if (fails(EmulatedCall::kPin)) return {nullptr, "an injected fault"};
    return {freed_when_idle(EmulatedMemory::map(device_->pin(memory, {}).registration, memory.size()))};
  }

  size_t workspace_bytes(const OpLimits& limits) const override { return device_->workspace_bytes(limits); }

  void reserve(const OpLimits& limits) override {
    memory_.charge(workspace_bytes(limits));
    device_->reserve(limits);
  }

  void upload(void* device, const void* host, size_t bytes) override {
    submit(copy(memory_.reach(device, bytes), recording_ != nullptr ? memory_.reach(host, bytes) : host, bytes));
  }

  void download(void* host, const void* device, size_t bytes) override {
    submit(copy(recording_ != nullptr ? memory_.reach(host, bytes) : host, memory_.reach(device, bytes), bytes));
  }

  void clear(void* device, size_t bytes) override {
    submit([this, bytes, reached = memory_.reach(device, bytes)] { device_->clear(reached, bytes); });
  }
  void synchronize() override { queue_.drain(); }
  bool idle() override { return queue_.idle(); }
  SideQueue& side() override { return side_; }
  void stamp(int64_t* time) override {
    submit([this, reached = memory_.reach(time, sizeof *time)] { device_->stamp(reached); });
  }

  void replay(int key, const std::function<void()>& enqueue) override {
    if (!recordings_.contains(key)) {
      Recording recording;
      recording_ = &recording;
      try {
        enqueue();
      } catch (...) {
        recording_ = nullptr;
        throw;
      }
      recording_ = nullptr;
      recordings_.emplace(key, std::move(recording));
    }
    queue_.push([this, &recording = recordings_.at(key)] {
      for (const Job& job : recording) execute(job);
    });
  }

  bool recording() const override { return recording_ != nullptr; }

  void run(const Op& op) override {
    Op reached = op;
    std::visit(EmulatedReach{memory_}, reached);
    submit([this, reached, weights = weights_on_host(op)] {
      const auto start = Clock::now();
      device_->run(reached);
      if (options_.link) await_link(start, weights + bytes_over_link(reached));
      if (const auto* fetch = std::get_if<ops::FetchExperts>(&reached))
        fetch->dispatch.report->fetched_at = host_time();
    });
  }

 private:
  using Job = std::function<void()>;
  using Recording = std::vector<Job>;

  struct Side final : SideQueue {
    explicit Side(EmulatedBackend& owner) : backend(owner) {}

    void upload(void* device, const void* host, size_t bytes) override {
      queue.push(
          [this, job = backend.copy(backend.memory_.reach(device, bytes), host, bytes)] { backend.execute(job); });
    }
    void stamp(int64_t* time) override {
      queue.push([this, reached = backend.memory_.reach(time, sizeof *time)] { backend.device_->stamp(reached); });
    }
    bool idle() override { return queue.idle(); }
    void synchronize() override { queue.drain(); }
    void mark(int index) override { marks.at(index) = queue.mark(); }
    void follow() override { queue.follow(backend.queue_.mark()); }
    void precede(int mark) override { backend.queue_.follow(marks.at(mark)); }

    EmulatedBackend& backend;
    std::array<WorkQueue::Mark, kMarks> marks;
    WorkQueue queue{"moraine-side"};
  };

  bool fails(EmulatedCall kind) const { return options_.fails && options_.fails(kind); }

  void wait_for_both() {
    queue_.wait();
    side_.queue.wait();
  }

  // As on a GPU, freeing waits for the queues.
  Buffer freed_when_idle(Buffer buffer) {
    auto release = [this, free = buffer.get_deleter()](std::byte* address) {
      wait_for_both();
      free(address);
    };
    return {buffer.release(), std::move(release)};
  }

  void execute(const Job& job) const {
    if (fails(EmulatedCall::kOp)) fail(Fault::kInternal, "an op failed on the emulated device");
    job();
  }

  void submit(Job job) {
    if (recording_ != nullptr) return recording_->push_back(std::move(job));
    queue_.push([this, queued = std::move(job)] { execute(queued); });
  }

  // The bytes of dense weights that an op reads in place from host RAM.
  static size_t weights_on_host(const Op& op) {
    const auto bytes_of = [](const Matrix& matrix) {
      return untagged(matrix.data) == matrix.data ? matrix.bytes() : 0;
    };
    if (const auto* heads = std::get_if<ops::ProjectHeads>(&op)) return bytes_of(heads->weights);
    size_t bytes = 0;
    if (const auto* project = std::get_if<ops::Project>(&op)) {
      for (const Projection& projection : project->projections()) bytes += bytes_of(projection.weights);
    }
    return bytes;
  }

  // What else a GPU would have read over PCIe for an op that has run.
  static size_t bytes_over_link(const Op& op) {
    if (const auto* attend = std::get_if<ops::Attend>(&op)) {
      const Attention& attention = attend->attention;
      if (attention.selected == nullptr) return bytes_on_host(attend->batch, attention.layout, attend->run);
      return listed_bytes_on_host(attend->batch, attention.layout, attend->run,
                                  {attention.selected, size_t{1} * attention.selected_count});
    }
    if (const auto* select = std::get_if<ops::SelectTopK>(&op)) {
      const IndexerTopK::Within& within = select->selection.within;
      if (within.blocks == nullptr) return bytes_on_host(select->batch, select->selection.layout, select->run);
      return listed_bytes_on_host(select->batch, select->selection.layout, select->run,
                                  {within.blocks, size_t{1} * within.count}, within.size);
    }
    if (const auto* fetch = std::get_if<ops::FetchExperts>(&op)) {
      const auto& [gate, up, down] = fetch->dispatch.staging[0].bytes;
      return fetch->dispatch.report->fetches * (gate + up + down);
    }
    if (const auto* stage = std::get_if<ops::StageSlices>(&op)) return (stage->end - stage->begin) * stage->bytes;
    if (const auto* post = std::get_if<ops::PostQueries>(&op)) return sizeof(float) * post->q.size();
    return 0;
  }

  // The bytes of KV that a lone sequence's decode step reads in place from host RAM.
  static size_t bytes_on_host(const Batch& batch, const KvLayout& layout, const KvRun& run) {
    if (batch.rows != std::max(batch.rows_per_sequence, 1) || batch.positions[0] < 0) return 0;
    size_t bytes = 0;
    for (int key = run.begin; key < std::min(run.end, layout.keys_at(batch.positions[0])); key += layout.block_tokens) {
      const std::byte* block = run.table.block(batch.slots[0], key / layout.block_tokens);
      if (untagged(block) == block) bytes += layout.slice_bytes();
    }
    return bytes;
  }

  // As bytes_on_host(), where only the listed runs of `length` keys are read.
  static size_t listed_bytes_on_host(const Batch& batch, const KvLayout& layout, const KvRun& run,
                                     std::span<const int32_t> list, int length = 1) {
    if (batch.rows != 1) return 0;
    size_t keys = 0;
    for (const int32_t index : list) {
      if (index * length < run.begin || index * length >= run.end) continue;
      const std::byte* block = run.table.block(batch.slots[0], index * length / layout.block_tokens);
      if (untagged(block) == block) keys += length;
    }
    return keys * layout.slice_bytes() / layout.block_tokens;
  }

  void await_link(Clock::time_point start, size_t bytes) const {
    if (!options_.link) return;
    // A sleep overshoots by about this much, which is longer than most copies should take.
    constexpr std::chrono::microseconds kSlack{200};
    const auto end = start + std::chrono::duration<double>(static_cast<double>(bytes) / *options_.link);
    std::this_thread::sleep_until(end - kSlack);
    while (Clock::now() < end) std::this_thread::yield();
  }

  Job copy(void* to, const void* from, size_t bytes) const {
    return [=, this] {
      const auto start = Clock::now();
      if (bytes == sizeof(int32_t) && reinterpret_cast<uintptr_t>(to) % bytes == 0) {
        std::atomic_ref(*static_cast<int32_t*>(to)).store(load<int32_t, 1>(from), std::memory_order_release);
      } else if (bytes > 0) {
        std::memcpy(to, from, bytes);
      }
      await_link(start, bytes);
    };
  }

  EmulatedOptions options_;
  EmulatedMemory memory_;
  Team team_{1};
  std::unique_ptr<Backend> device_;
  std::unordered_map<int, Recording> recordings_;
  Recording* recording_ = nullptr;
  WorkQueue queue_{"moraine-device"};
  Side side_{*this};
};

}  // namespace

std::unique_ptr<Backend> make_emulated_backend(const Kernels& kernels, EmulatedOptions options) {
  return std::make_unique<EmulatedBackend>(kernels, std::move(options));
}

}  // namespace moraine::cpu
