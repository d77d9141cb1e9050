#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/first_failure.h"
#include "core/ops/op.h"

// The boundary between a model and the hardware.
//
// A Backend is one device with an in-order queue: a CUDA stream, the CPU's thread team, or the emulated GPU that tests
// use. A model family is straight-line code that hands it ops (core/ops/op.h). There is no graph IR. For decode,
// replay() captures those calls once as a CUDA graph, so all that changes between steps is data at fixed addresses.
//
// Memory is of three kinds: *device* memory, which the host reaches only by copies; *mapped* host memory, which both
// sides address; and ordinary host memory that pin() has made reachable, such as the experts.
//
// While serving, the step thread calls the primary back end, and SecondaryGpus' thread calls the others.
namespace moraine {

enum class DeviceKind { kCpu, kEmulated, kCuda };

constexpr const char* name(DeviceKind kind) {
  return kind == DeviceKind::kCpu ? "cpu" : kind == DeviceKind::kEmulated ? "emulated" : "cuda";
}

// How a GPU runs a replayed step, from the fastest way to the plainest.
enum class Launch {
  kOverlapped,  // as a CUDA graph in which each kernel starts while the one before still runs
  kGraph,
  kEager,  // kernel by kernel
};

constexpr Launch plainer(Launch launch) { return launch == Launch::kOverlapped ? Launch::kGraph : Launch::kEager; }

constexpr const char* describe(Launch launch) {
  if (launch == Launch::kEager) return "decoding without CUDA graphs";
  return launch == Launch::kGraph ? "CUDA graphs without kernel overlap" : "CUDA graphs with kernel overlap";
}

// Which of a step's rows are decoded tokens, as opposed to a prompt's.
enum class Decoding { kNoRows, kSomeRows, kAllRows };

struct DeviceInfo {
  DeviceKind kind = DeviceKind::kCpu;
  std::string name;       // such as "NVIDIA H200"
  size_t free_bytes = 0;  // at the time of the call; 0 for the CPU, whose memory is the host's
  Launch launch = Launch::kEager;
  bool fuses = false;              // a recorded decode step has fewer launches than ops
  bool has_int8_products = false;  // many rows are multiplied by quantised weights in int8, and not in f16
  bool has_display = false;        // a desktop shares the VRAM, and may take more at any time
  bool has_watchdog = false;       // the driver kills a kernel that runs for about two seconds, and the context with it
  std::string pin_refusal;         // why the device can pin no host memory; empty if it can
  std::string shortfall;           // what this build leaves unused of the card, and the fix; empty if nothing
};

// Memory, or a registration of it, that a back end takes back on destruction. It must not outlive the back end.
using Buffer = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;

struct Pinning {
  Buffer registration;  // null if the driver refused, and then none of the memory is pinned
  std::string refusal;
};

// A device's second in-order queue, for uploads that overlap its ops. It is not used while a step is being recorded.
class SideQueue {
 public:
  static constexpr int kMarks = 16;

  // The host's side must be pinned, and left alone until this queue is idle. An aligned 32-bit word arrives atomically.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  // As Backend::stamp.
  virtual void stamp(int64_t* time) = 0;
  // Sets one of the kMarks marks to stand for all uploads so far.
  virtual void mark(int index) = 0;
  virtual bool idle() = 0;
  // Sleeps until this queue is idle, and throws if an upload failed.
  virtual void synchronize() = 0;

  // Only follow() and precede() involve the main queue, so the calls above may be made while another thread uses it.
  // Later uploads wait for all that the main queue has been given.
  virtual void follow() = 0;
  // What the main queue is given later waits for the uploads that the mark now stands for.
  virtual void precede(int mark) = 0;

 protected:
  ~SideQueue() = default;
};

// One device, as coarse ops on an in-order queue. A call may return before its work is done, so a failure is thrown, as
// an Error, by that call or by the next synchronize(). One thread at a time calls it, though not always the same one.
//
// Matrices start at multiples of 32 bytes and Rows at multiples of 16. Matrix::cols is a multiple of 8 and of its
// format's block. The rows that pad a step hold finite values, and ops keep them finite.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual DeviceInfo info() const = 0;

  // Device memory, aligned to 256 bytes, which the host reaches only by copies. Throws Fault::kDoesNotFit.
  virtual Buffer allocate(size_t bytes) = 0;
  // Zeroed host memory, aligned to 256 bytes, which the device reaches at the same address.
  virtual Buffer allocate_mapped(size_t bytes) = 0;
  // Makes anonymous, page-aligned host memory reachable by the device, at the same address. `progress`, if given, is
  // called with the bytes of each piece once that is pinned.
  virtual Pinning pin(std::span<std::byte> memory, const std::function<void(size_t)>& progress) = 0;

  // reserve() is called once, before any op, and takes workspace_bytes() of device memory. Ops allocate none.
  virtual size_t workspace_bytes(const OpLimits& limits) const = 0;
  virtual void reserve(const OpLimits& limits) = 0;

  // The host's side of a copy must be left alone until synchronize() returns.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  virtual void clear(void* device, size_t bytes) = 0;
  // Sleeps until the queue is empty.
  virtual void synchronize() = 0;
  // Whether synchronize() would return at once. Polling this saves the time that waking takes.
  virtual bool idle() = 0;
  virtual SideQueue& side() = 0;

  // Writes the device's clock, in nanoseconds, to memory from allocate_mapped() once the queue gets here.
  virtual void stamp(int64_t* time) = 0;
  // Open and close an NVTX range, which names the calling thread's work for Nsight. Any thread may call them.
  virtual void push_range(const char* /*name*/) {}
  virtual void pop_range() {}

  // Runs the ops and copies that `enqueue` issues. A back end may record them at the first call with each key and from
  // then on repeat the recording without calling `enqueue`, so what varies must be data at fixed addresses. The host's
  // side of such a copy is memory from allocate_mapped(). If a recording fails, `enqueue` may be called again.
  virtual void replay(int key, const std::function<void()>& enqueue) = 0;
  // Whether calls are being recorded, in which case none of them runs until `enqueue` has returned.
  virtual bool recording() const = 0;

  // Describes the ops that follow. A decoded row must not depend on how many others there are, so it keeps out of the
  // kernels that round differently for many rows: AMX's tiles, and in a step that only decodes, the tensor cores.
  // If such a step is recorded, a GPU may also fuse its ops.
  virtual void announce(Decoding /*rows*/) {}

  // Queues one op. The op is copied, and what it points to must stay until the queue has passed it.
  virtual void run(const Op& op) = 0;
};

// An error in a kernel is sticky: the driver fails every later call, and only a new process gets a working context.
// Any other failure is thrown once.
inline std::optional<std::string> sticky_error(Backend& device) {
  if (!first_failure({[&] { device.synchronize(); }})) return std::nullopt;
  try {
    device.synchronize();
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  }
}

// Returns the first failure, and only once the queue is empty: until then, what was enqueued may still be using memory.
inline std::exception_ptr run_and_synchronize(Backend& backend, const std::function<void()>& enqueue) {
  return first_failure({enqueue, [&] { backend.synchronize(); }});
}

}  // namespace moraine
