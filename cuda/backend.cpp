#include "cuda/backend.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else  // Some toolkits, such as conda's, leave NVTX out. Profilers then see no ranges.
static void nvtxRangePushA(const char* /*name*/) {}
static void nvtxRangePop() {}
#endif

#include <algorithm>

#include "core/error.h"
#include "core/units.h"
#include "cuda/card.h"
#include "cuda/fusion.h"
#include "cuda/graphs.h"
#include "cuda/ops/launches.h"
#include "cuda/pinning.h"

namespace moraine::cuda {
namespace {

// The size of cuBLAS's workspace. Given one, cuBLAS allocates nothing while serving or capturing a graph. Small models
// need little.
size_t blas_bytes(const OpLimits& limits) { return limits.input_cols >= 1024 ? 32 * kMiB : 4 * kMiB; }

using Stream = Owner<cudaStream_t, cudaStreamDestroy>;

// CUDA's current device is per thread, and the thread that calls a back end may change, so every call selects it.
void select_device(int ordinal) { check(cudaSetDevice(ordinal), "select the GPU"); }

Stream make_stream(int ordinal) {
  select_device(ordinal);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return Stream(stream);
}

using Event = Owner<cudaEvent_t, cudaEventDestroy>;

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return Event(event);
}

// A stream that has failed counts as idle too: synchronising it then reports the error.
bool is_idle(cudaStream_t stream) {
  const bool busy = cudaStreamQuery(stream) == cudaErrorNotReady;
  cudaGetLastError();
  return !busy;
}

class SideStream final : public SideQueue {
 public:
  SideStream(int ordinal, cudaStream_t main)
      : ordinal_(ordinal), main_(main), stream_(make_stream(ordinal)), main_reached_(make_event()) {
    for (Event& mark : marks_) mark = make_event();
  }

  void upload(void* device, const void* host, size_t bytes) override { cuda::upload(stream(), device, host, bytes); }
  void stamp(int64_t* time) override { cuda::stamp({.stream = stream()}, time); }
  bool idle() override { return is_idle(stream()); }
  void synchronize() override { check(cudaStreamSynchronize(stream()), "finish its uploads"); }
  void mark(int index) override { record(marks_.at(index), stream()); }

  void follow() override {
    cudaStream_t own = stream();
    record(main_reached_, main_);
    await(main_reached_, own);
  }

  void precede(int mark) override {
    select_device(ordinal_);
    await(marks_.at(mark), main_);
  }

  void drain() const { cudaStreamSynchronize(stream_.get()); }

 private:
  cudaStream_t stream() const {
    select_device(ordinal_);
    return stream_.get();
  }

  static void record(const Event& event, cudaStream_t stream) {
    check(cudaEventRecord(event.get(), stream), "record an event");
  }

  // A wait refers to the event's latest record at the time of the call, so the event may be recorded again at once.
  static void await(const Event& event, cudaStream_t stream) {
    check(cudaStreamWaitEvent(stream, event.get(), 0), "wait for an event");
  }

  int ordinal_;
  cudaStream_t main_;
  Stream stream_;
  Event main_reached_;
  std::array<Event, kMarks> marks_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(int ordinal, const CudaOptions& options) : ordinal_(ordinal) {
    select_device();
    // With blocking sync every wait sleeps, including those within the runtime: the cores are needed for experts. A
    // refusal costs only speed.
    if (cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync) != cudaSuccess) cudaGetLastError();
    card_ = describe_card(ordinal);
    card_.fuses = !options.is_plain;
    card_.has_int8_products = !options.is_plain && options.int8.value_or(prefers_int8(ordinal));
    queue_.has_int8_products = card_.has_int8_products;
    queue_.has_watchdog = card_.has_watchdog;
    check(cudaDeviceGetAttribute(&queue_.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal), "describe the GPU");
    graphs_ = std::make_unique<Graphs>(queue_, std::max(options.launch, card_.launch), options.warn);

    stream_ = make_stream(ordinal);
    queue_.stream = stream_.get();
    side_ = std::make_unique<SideStream>(ordinal, queue_.stream);
    check(cublasCreate(&queue_.blas), "start");
    blas_.reset(queue_.blas);
    check(cublasSetStream(queue_.blas, queue_.stream), "take its stream");
  }

  ~CudaBackend() override { drain(); }

  DeviceInfo info() const override {
    select_device();
    DeviceInfo now = card_;
    now.launch = graphs_->launch();
    now.fuses = card_.fuses && now.launch != Launch::kEager;
    size_t total = 0;
    check(cudaMemGetInfo(&now.free_bytes, &total), "measure free memory");
    return now;
  }

  Buffer allocate(size_t bytes) override {
    select_device();
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
    if (status != cudaSuccess) check(status, fmt::format("allocate {} MiB of VRAM", ceil_div(bytes, kMiB)).c_str());
    return own(memory, cudaFree);
  }

  Buffer allocate_mapped(size_t bytes) override {
    select_device();
    void* memory = nullptr;
    // In whole pages, so that small buffers are aligned as well.
    bytes = round_up<size_t>(std::max<size_t>(bytes, 1), 4 * kKiB);
    const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
    if (status != cudaSuccess)
      check(status, fmt::format("allocate {} MiB of pinned RAM", ceil_div(bytes, kMiB)).c_str());
    std::memset(memory, 0, bytes);
    return own(memory, cudaFreeHost);
  }

  Pinning pin(std::span<std::byte> memory, const std::function<void(size_t)>& progress) override {
    if (!card_.pin_refusal.empty()) return {nullptr, card_.pin_refusal};
    select_device();
    return cuda::pin(memory, progress, [this] { drain(); });
  }

  size_t workspace_bytes(const OpLimits& limits) const override {
    return Scratch::kAlignment + blas_bytes(limits) + scratch_bytes(limits);
  }

  void reserve(const OpLimits& limits) override {
    workspace_ = allocate(workspace_bytes(limits));
    Scratch memory(workspace_.get(), workspace_bytes(limits));
    queue_.handoff = memory.take<Handoff>(1);
    check(cudaMemsetAsync(queue_.handoff, 0, sizeof(Handoff), queue_.stream), "clear the workspace");
    check(cublasSetWorkspace(queue_.blas, memory.take<std::byte>(blas_bytes(limits)), blas_bytes(limits)),
          "take its workspace");
    queue_.scratch = memory;
  }

  void upload(void* device, const void* host, size_t bytes) override {
    cuda::upload(queue().stream, device, host, bytes);
  }
  void download(void* host, const void* device, size_t bytes) override {
    cuda::download(queue().stream, host, device, bytes);
  }
  void clear(void* device, size_t bytes) override { submit(Clear{device, bytes}); }
  void synchronize() override { check(cudaStreamSynchronize(queue().stream), "finish its work"); }
  bool idle() override { return is_idle(queue().stream); }
  SideQueue& side() override { return *side_; }

  void stamp(int64_t* time) override { cuda::stamp(queue(), time); }
  void push_range(const char* name) override { nvtxRangePushA(name); }
  void pop_range() override { nvtxRangePop(); }

  void replay(int key, const std::function<void()>& enqueue) override {
    select_device();
    graphs_->replay(key, [&] {
      if (const std::exception_ptr failure = first_failure({enqueue, [&] { queue(); }}))
        std::rethrow_exception(failure);
    });
  }
  bool recording() const override { return graphs_->recording(); }

  void announce(Decoding rows) override { queue().only_decodes = rows == Decoding::kAllRows; }

  void run(const Op& op) override { submit(op); }

 private:
  void select_device() const { cuda::select_device(ordinal_); }

  // The queue, once all commands that were held back are on it.
  Queue& queue() {
    select_device();
    enqueue_fused(queue_, std::exchange(held_, {}));
    return queue_;
  }

  // Only a recording is fused. Nothing of it runs before it ends, so the host cannot be waiting for what is held back.
  void submit(const Command& command) {
    if (recording() && queue_.only_decodes && card_.fuses) {
      held_.push_back(command);
    } else {
      enqueue_alone(queue(), command);
    }
  }

  // Waits for both streams and ignores errors, for destructors and deleters, which cannot report them.
  void drain() const {
    cudaSetDevice(ordinal_);
    cudaStreamSynchronize(queue_.stream);
    side_->drain();
  }

  Buffer own(void* memory, cudaError_t (*release)(void*)) const {
    return {static_cast<std::byte*>(memory), [this, release](std::byte* bytes) {
              drain();
              release(bytes);
            }};
  }

  size_t scratch_bytes(const OpLimits& limits) const {
    return round_up(
        std::max({project_scratch(limits), attend_scratch(limits, queue_.multiprocessors), indexer_scratch(limits),
                  expand_scratch(limits), experts_scratch(limits), sample_scratch(limits)}),
        Scratch::kAlignment);
  }

  int ordinal_;
  DeviceInfo card_;
  Queue queue_;
  std::vector<Command> held_;
  // Destroyed from the last up: each may use those above it.
  Stream stream_;
  std::unique_ptr<SideStream> side_;
  Buffer workspace_;
  Owner<cublasHandle_t, cublasDestroy> blas_;
  std::unique_ptr<Graphs> graphs_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int ordinal, const CudaOptions& options) {
  return std::make_unique<CudaBackend>(ordinal, options);
}

}  // namespace moraine::cuda
