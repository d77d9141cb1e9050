#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <vector>

#include "core/backend.h"
#include "tests/support/random_weights.h"

// Each test of an op runs on every back end, against a reference in double precision.
namespace moraine::test {

// The last two multiply many rows in int8, and the two before them in f16.
enum class Device { kCpu, kEmulated, kSimulated, kCuda, kSimulatedInt8, kCudaInt8 };
void PrintTo(Device device, std::ostream* out);

// The relative error of one rounding.
inline constexpr double kFloatRounding = 0x1p-24;
inline constexpr double kHalfRounding = 0x1p-11;
// A sum of independent errors stays within this many standard deviations, even over a million values.
inline constexpr double kSigmas = 6.5;

// A correct value, and the error allowed in it.
struct Near {
  double value = 0;
  double tolerance = 0;
};

testing::AssertionResult all_near(const std::vector<float>& actual, const std::vector<Near>& expected);

// Device memory between two guard zones, which read() checks.
class Guarded {
 public:
  Guarded(Backend& backend, const void* host, size_t bytes);
  std::byte* data() const;
  void read(void* host) const;

 private:
  Backend* backend_;
  size_t bytes_;
  Buffer buffer_;
};

template <class T>
class Array {
 public:
  Array(Backend& backend, const std::vector<T>& values)
      : memory_(backend, static_cast<const void*>(values.data()), values.size() * sizeof(T)), size_(values.size()) {}

  T* data() const { return reinterpret_cast<T*>(memory_.data()); }
  Rows rows(int width) const { return {data(), static_cast<int>(size_ / width), width}; }

  std::vector<T> read() const {
    std::vector<T> values(size_);
    memory_.read(static_cast<void*>(values.data()));
    return values;
  }

 private:
  Guarded memory_;
  size_t size_;
};

// A matrix on the device, and its decoded values on the host.
struct Weights {
  Array<std::byte> memory;
  Matrix matrix;
  std::vector<float> values;

  std::span<const float> row(int i) const {
    return std::span(values).subspan(size_t{1} * i * matrix.cols, matrix.cols);
  }
};

// A Batch and the memory behind it.
struct Step {
  Array<uint32_t> number;
  Array<int32_t> device_positions;
  Array<int32_t> device_slots;
  std::vector<int32_t> positions;
  std::vector<int32_t> slots;
  StepKind kind = StepKind::kDecode;
  int rows_per_sequence = 1;
  std::vector<Segment> segments;

  int rows() const { return static_cast<int>(positions.size()); }
  Batch batch() const {
    return {rows(), number.data(), device_positions.data(), device_slots.data(), kind, rows_per_sequence, segments};
  }
};

class OpTest : public testing::TestWithParam<Device> {
 protected:
  static constexpr OpLimits kLimits{.rows = 320,
                                    .sequences = 24,
                                    .context = 8192,
                                    .input_cols = 4608,
                                    .width = 2880,
                                    .heads = 128,
                                    .head_size = 576,
                                    .vocabulary = 151936,
                                    .experts = 1024,
                                    .experts_per_token = 32,
                                    .expert_hidden = 768,
                                    .head_inputs = 65536,
                                    .indexer_keys = 32768,
                                    .indexer_count = 4096,
                                    .indexer_heads = 72};

  void SetUp() override;
  // Replaces the back end, which must have no memory out.
  void open(const OpLimits& limits);
  Backend& backend() { return *backend_; }

  template <class T>
  Array<T> on_device(const std::vector<T>& values) {
    return {backend(), values};
  }
  Array<float> poisoned(size_t count) { return on_device(std::vector<float>(count, NAN)); }
  std::vector<float> normals(size_t count) { return random_floats(count, random); }
  Weights weights(DType type, int rows, int cols);

  // Segments are laid out in order, whatever their first_row.
  Step eager_step(std::vector<Segment> segments, uint32_t number = 1);
  // The sequences are in slots 0, 1 and so on. A position of -1 pads.
  Step replayed_step(const std::vector<int32_t>& positions, uint32_t number = 1, int rows_per_sequence = 1);

  // Calls the ops as the engine does: those of a decode step are recorded, and run from the recording.
  void issue(const Step& step, const std::function<void()>& ops);

  std::mt19937 random{20260};

 private:
  int recordings_ = 0;
  std::shared_ptr<void> team_;
  std::unique_ptr<Backend> backend_;
};

// The variance that rounding `x` and `row` adds to their product, when a back end multiplies them as `type` permits:
// F32 as it is; other floats in 16 bits; quantised weights in f16, or with `x` in 8 bits, in blocks of any length.
double product_variance(DType type, std::span<const float> row, std::span<const float> x);
double dot(std::span<const float> a, std::span<const float> b);

}  // namespace moraine::test

#define MORAINE_OP_SUITE(Suite)                                                                                 \
  INSTANTIATE_TEST_SUITE_P(On, Suite,                                                                           \
                           testing::Values(Device::kCpu, Device::kEmulated, Device::kSimulated, Device::kCuda), \
                           testing::PrintToStringParamName())

#define MORAINE_PRODUCT_SUITE(Suite)                                                                  \
  MORAINE_OP_SUITE(Suite);                                                                            \
  INSTANTIATE_TEST_SUITE_P(InInt8, Suite, testing::Values(Device::kSimulatedInt8, Device::kCudaInt8), \
                           testing::PrintToStringParamName())
