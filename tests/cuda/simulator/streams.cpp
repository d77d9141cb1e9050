// The simulated driver's streams, events and graphs, and what can go wrong with a kernel that runs on them.
#include <cxxabi.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <fstream>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/cuda/simulator/driver.h"

using simt::fault_number, simt::has_fault;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

struct SimulatedGraph {
  std::vector<std::function<void()>> nodes;
  bool overlaps = false;
  int device = -1;  // once it is instantiated
};

struct SimulatedEvent {
  std::shared_future<void> reached;
};

namespace {

constinit thread_local SimulatedStream* running = nullptr;

}  // namespace

struct SimulatedStream {
  int device = -1;
  std::mutex mutex;
  std::condition_variable_any changed;
  std::deque<std::function<void()>> queue;  // The front is running.
  std::unique_ptr<SimulatedGraph> capture;
  std::string captured_launches;  // the name of each kernel or memset in `capture`, with a space after it

  // The worker's own.
  bool in_graph = false;
  unsigned polls = 0;
  Clock::time_point last_poll;
  Clock::duration polled{};  // by the kernel that is running
  // A host that stalls answers none of the work that it had enqueued by then, until it resumes.
  size_t unanswered = 0;
  Clock::time_point host_resumes;

  std::jthread worker{[this](const std::stop_token& stop) {
    running = this;
    std::unique_lock lock(mutex);
    while (changed.wait(lock, stop, [this] { return !queue.empty(); })) {
      const std::function<void()>& work = queue.front();
      lock.unlock();
      work();
      lock.lock();
      queue.pop_front();
      if (unanswered > 0) --unanswered;
      if (queue.empty()) changed.notify_all();
    }
  }};

  std::atomic<cudaError_t>& sticky() const { return simt::devices[device].sticky; }
};

namespace {

[[noreturn]] void hang() {
  while (true) std::this_thread::sleep_for(1h);
}

// A fault's value names a kernel by its struct, which a mangled name has after its length.
bool afflicts(std::string_view fault, std::string_view mangled) {
  const std::optional<std::string> kernel = simt::fault(fault);
  return kernel && mangled.find(std::to_string(kernel->size()) + *kernel) != std::string_view::npos;
}

// The name of a kernel's struct, without its namespaces and arguments.
std::string struct_name(const char* mangled) {
  const std::unique_ptr<char, decltype(&std::free)> whole(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                          std::free);
  std::string name = whole.get();
  name.resize(std::min(name.size(), name.find('<')));
  return name.substr(name.rfind(':') + 1);
}

void run_kernel(const char* name, dim3 grid, unsigned threads, const std::function<void()>& body) {
  if (simt::is_triggered("crash", std::to_string(running->device))) running->sticky() = cudaErrorIllegalAddress;
  if (running->sticky() != cudaSuccess) return;
  if (afflicts("hangs", name)) hang();
  running->polled = {};
  running->last_poll = Clock::now();
  const bool wrong = afflicts("wrong", name) || (running->in_graph && afflicts("wrong_in_graphs", name));
  if (!wrong) return simt::run_grid(grid, threads, body);
  simt::run_grid(grid, threads, [&] {
    if (blockIdx.x + blockIdx.y + blockIdx.z > 0) body();
  });
}

void run_graph(const SimulatedGraph& graph) {
  if (has_fault("graph_hangs") || (graph.overlaps && has_fault("overlap_hangs"))) hang();
  if (has_fault("graph_crashes")) running->sticky() = cudaErrorIllegalAddress;
  running->in_graph = true;
  for (const auto& node : graph.nodes) node();
  running->in_graph = false;
}

}  // namespace

// Only polling counts for the watchdog, since arithmetic is far slower here than on a GPU. Nor does a long gap between
// two polls, in which the machine ran something else.
bool simt::poll_host() {
  if (++running->polls % 64 == 0) std::this_thread::yield();  // The host may need the core to answer.
  Clock::time_point now = Clock::now();
  while (now < running->last_poll + 1us) now = Clock::now();  // A round trip over PCIe takes at least that.
  running->polled += std::min<Clock::duration>(now - std::exchange(running->last_poll, now), 20ms);
  const std::chrono::milliseconds watchdog(fault_number("watchdog", INT32_MAX));
  if (running->polled > watchdog) running->sticky() = cudaErrorLaunchTimeout;
  return running->unanswered == 0 || now >= running->host_resumes;
}

void simt::tell_host() {
  if (!is_triggered("stall", running->in_graph ? "graph" : "eager")) return;
  const std::scoped_lock lock(running->mutex);
  running->unanswered = running->queue.size();
  running->host_resumes = Clock::now() + 3s;
}

int64_t simt::device_time() { return has_fault("frozen_clock") ? 0 : Clock::now().time_since_epoch() / 1ns; }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  if (const cudaError_t error = simt::device_error(); error != cudaSuccess) return error;
  *stream = new SimulatedStream{simt::selected};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream->capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  std::unique_lock lock(stream->mutex);
  stream->changed.wait(lock, [&] { return stream->queue.empty(); });
  return stream->sticky();
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (stream->capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  const std::scoped_lock lock(stream->mutex);
  return stream->queue.empty() ? stream->sticky().load() : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new SimulatedEvent;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

// Stricter than CUDA, where an event would draw the other stream into a capture.
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (stream->capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  const auto reached = std::make_shared<std::promise<void>>();
  event->reached = reached->get_future();
  return simt::enqueue(stream, [reached] { reached->set_value(); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (stream->capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  return simt::enqueue(stream, [reached = event->reached] { reached.wait(); });
}

// A copy must lie within one allocation or registration on each side, or wholly in pageable memory on one.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, unsigned /*kind*/, cudaStream_t stream) {
  using enum simt::Reach;
  const std::array sides{simt::reach_of(to, bytes), simt::reach_of(from, bytes)};
  const auto pageable = std::ranges::count(sides, kPageable);
  if (pageable == 2 || std::ranges::count(sides, kTorn) > 0) return cudaErrorInvalidValue;
  if (pageable == 1 && stream->capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  return simt::enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  if (simt::reach_of(memory, bytes) != simt::Reach::kKnown) return cudaErrorInvalidValue;
  if (stream->capture != nullptr) stream->captured_launches += "memset ";
  return simt::enqueue(stream, [=] { std::memset(memory, value, bytes); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, unsigned /*mode*/) {
  if (stream->capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  if (stream->sticky() != cudaSuccess) return stream->sticky();
  stream->capture = std::make_unique<SimulatedGraph>();
  stream->captured_launches.clear();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  std::unique_ptr<SimulatedGraph> captured = std::move(stream->capture);
  if (captured == nullptr) return cudaErrorInvalidValue;
  if (captured->nodes.size() > fault_number("largest_graph", UINT64_MAX)) return cudaErrorStreamCaptureInvalidated;
  if (const auto path = simt::fault("list_launches"))
    std::ofstream(*path, std::ios::app) << stream->captured_launches << '\n';
  *graph = captured.release();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* copy, cudaGraph_t graph, unsigned long long /*flags*/) {
  if (const cudaError_t error = simt::device_error(); error != cudaSuccess) return error;
  std::atomic<int>& graphs = simt::devices[simt::selected].graphs;
  ++graphs;
  if (simt::free_vram() < 0) {
    --graphs;
    return cudaErrorMemoryAllocation;
  }
  *copy = new SimulatedGraph{graph->nodes, graph->overlaps, simt::selected};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return simt::enqueue(stream, [copy = *graph] { run_graph(copy); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  --simt::devices[graph->device].graphs;
  return cudaGraphDestroy(graph);
}

cudaError_t simt::enqueue(cudaStream_t stream, std::function<void()> work, bool overlaps) {
  if (selected != stream->device) return cudaErrorInvalidDevice;
  if (stream->sticky() != cudaSuccess) return stream->sticky();
  const std::scoped_lock lock(stream->mutex);
  if (overlaps && has_fault("no_overlap")) return cudaErrorStreamCaptureUnsupported;
  if (stream->capture != nullptr) {
    auto& nodes = stream->capture->nodes;
    const bool overtakes = overlaps && !nodes.empty() && (has_fault("no_waiting") || has_fault("old_code"));
    nodes.insert(nodes.end() - (overtakes ? 1 : 0), std::move(work));
    stream->capture->overlaps |= overlaps;
  } else {
    stream->queue.push_back(std::move(work));
    stream->changed.notify_all();
  }
  return cudaSuccess;
}

cudaError_t simt::launch(cudaStream_t stream, const void* entry, const char* name, dim3 grid, dim3 block,
                         unsigned most_threads, bool overlaps, std::function<void()> kernel) {
  if (grid.x > INT32_MAX || grid.y > UINT16_MAX || grid.z > UINT16_MAX || block.x == 0 || block.x % kLanes != 0 ||
      block.x > std::min(most_threads, 1024U) || block.y * block.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  // Stricter than CUDA, which would load the kernel now and might stall.
  if (!is_loaded(entry)) return cudaErrorNoKernelImageForDevice;
  if (stream->capture != nullptr) stream->captured_launches += struct_name(name) + ' ';
  return enqueue(stream, [=, body = std::move(kernel)] { run_kernel(name, grid, block.x, body); }, overlaps);
}
