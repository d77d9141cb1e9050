#pragma once

#include <cstring>
#include <random>
#include <vector>

#include "core/backend.h"
#include "core/carver.h"
#include "core/error.h"

namespace moraine::self_test {

// The device did not finish. Nothing of its back end may be freed, since that would wait for it.
class Hang : public Error {
 public:
  explicit Hang(const std::string& what) : Error(Fault::kInternal, what) {}
};

// Waits a few seconds for the queue to empty, and then throws Hang. Throws what synchronize() does.
void await_queue(Backend& backend);

// A back end with room for one trial at a time.
struct Bench {
  // The largest arguments of any check.
  static constexpr OpLimits kLimits{.rows = 128,
                                    .sequences = 24,
                                    .context = 1024,
                                    .input_cols = 512,
                                    .width = 256,
                                    .heads = 8,
                                    .head_size = KvLayout::kMaxLatentSize,
                                    .vocabulary = 4096,
                                    .experts = 32,
                                    .experts_per_token = 4,
                                    .expert_hidden = 256,
                                    .head_inputs = 1024,
                                    .indexer_keys = 1024,
                                    .indexer_count = 32,
                                    .indexer_heads = 8};

  explicit Bench(std::unique_ptr<Backend> owned);

  std::unique_ptr<Backend> backend;
  Buffer device;
  Buffer mirror;  // pinned: what goes to `device` before a trial, and what comes back after it
  Buffer mapped;  // pinned, for what ops reach in place
  int recordings = 0;
};

// One check on one back end. The check lays out its arguments, names its results, and runs its ops once. The arguments
// are random but the same in every trial, so two back ends should have the same results.
class Trial {
 public:
  struct Result {
    std::vector<double> values;
    size_t width;      // of a row
    double tolerance;  // of the norm of a row's error, relative to the row's norm
  };

  explicit Trial(Bench& bench);

  Backend& backend() const { return *bench_.backend; }
  int random_below(int limit) { return static_cast<int>(random_() % limit); }

  // Device memory, zeroed or with the given values.
  template <class T>
  T* take(size_t count) {
    return reinterpret_cast<T*>(take_bytes(count * sizeof(T)));
  }
  template <class T>
  T* put(const std::vector<T>& values) {
    T* address = take<T>(values.size());
    std::ranges::copy(values, mirror_of(address));
    return address;
  }
  // The host's copy of device memory: to write before run(), or to read after it.
  template <class T>
  T* mirror_of(const T* address) const {
    return reinterpret_cast<T*>(bench_.mirror.get() +
                                (reinterpret_cast<const std::byte*>(address) - bench_.device.get()));
  }
  // Zeroed host memory that the device reaches.
  template <class T>
  T* take_mapped(size_t count) {
    return reinterpret_cast<T*>(take_mapped_bytes(count * sizeof(T)));
  }

  // Values below 2, which lose nothing in f16, in bf16, or in int8 with a scale for each 16 or more.
  std::vector<float> floats(size_t count);
  Rows rows(int count, int width) { return {put(floats(size_t{1} * count * width)), count, width}; }
  // Weights of about a half, from blocks of random bits.
  Matrix matrix(DType type, int rows, int cols);
  // A decode step of one token for each position, or a prefill step.
  Batch decode_step(const std::vector<int32_t>& positions);
  Batch prompt_step(int first_position, int tokens);

  // Each marks its argument as a result to compare, and returns it.
  Rows compare(Rows rows, double tolerance);
  int32_t* compare_exactly(int32_t* numbers, size_t count);

  // Marks the difference of two arrays of floats or of int32_t as a result, which is to be exact.
  template <class T>
  void compare_difference(const T* first, const T* second, size_t count) {
    readers_.emplace_back([count, a = mirror_of(first), b = mirror_of(second)] {
      Result result{std::vector<double>(count), 1, 0};
      std::transform(a, a + count, b, result.values.begin(), std::minus<double>());
      return result;
    });
  }

  // From here on, the random arguments are the same as after any other call.
  void rewind() { random_.seed(); }

  // Runs the ops as the engine would: replayed, unless prompt_step() was called.
  void run(const std::function<void()>& ops);
  std::vector<Result> results() const;

  // Set by a check whose host thread was too late, as when the process is stopped. Its results may blame no one.
  bool interrupted = false;

 private:
  std::byte* take_bytes(size_t bytes);
  std::byte* take_mapped_bytes(size_t bytes);

  Bench& bench_;
  Carver device_;
  Carver mapped_;
  std::mt19937 random_{1};
  std::vector<Segment> segments_;
  std::vector<std::function<Result()>> readers_;
};

// How `actual` differs from `expected`, or empty if it is within the tolerances.
std::string find_mismatch(const std::vector<Trial::Result>& actual, const std::vector<Trial::Result>& expected);

}  // namespace moraine::self_test
