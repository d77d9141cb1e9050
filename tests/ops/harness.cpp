#include "tests/ops/harness.h"

#include <algorithm>

#include "core/error.h"
#include "core/units.h"
#include "cpu/cpu_backend.h"
#include "cpu/emulated/emulated_backend.h"
#include "cuda/loader.h"
#include "tests/cuda/simulated.h"

namespace moraine::test {
namespace {

// Not a multiple of 64, so that data is aligned no better than Backend requires.
constexpr size_t kGuardBytes = 1024 + 32;
constexpr std::byte kGuard{0xff};

}  // namespace

void PrintTo(Device device, std::ostream* out) {
  *out << std::array{"cpu", "emulated", "simulated", "cuda", "simulated", "cuda"}[static_cast<size_t>(device)];
}

testing::AssertionResult all_near(const std::vector<float>& actual, const std::vector<Near>& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i].value || std::abs(actual[i] - expected[i].value) <= expected[i].tolerance) continue;
    return testing::AssertionFailure() << fmt::format("value {} of {} is {}, not within {} of {}", i, actual.size(),
                                                      actual[i], expected[i].tolerance, expected[i].value);
  }
  return testing::AssertionSuccess();
}

Guarded::Guarded(Backend& backend, const void* host, size_t bytes)
    : backend_(&backend), bytes_(bytes), buffer_(backend.allocate(bytes + 2 * kGuardBytes)) {
  const std::vector<std::byte> guard(kGuardBytes, kGuard);
  backend.upload(buffer_.get(), guard.data(), kGuardBytes);
  backend.upload(data() + bytes, guard.data(), kGuardBytes);
  if (bytes > 0) backend.upload(data(), host, bytes);
  backend.synchronize();
}

std::byte* Guarded::data() const { return buffer_.get() + kGuardBytes; }

void Guarded::read(void* host) const {
  std::vector<std::byte> guards(2 * kGuardBytes);
  backend_->download(guards.data(), buffer_.get(), kGuardBytes);
  backend_->download(guards.data() + kGuardBytes, data() + bytes_, kGuardBytes);
  backend_->download(host, data(), bytes_);
  backend_->synchronize();
  EXPECT_EQ(std::ranges::count(guards, kGuard), std::ssize(guards)) << "an op wrote outside its output";
}

void OpTest::SetUp() {
  const bool is_simulated = GetParam() == Device::kSimulated || GetParam() == Device::kSimulatedInt8;
  if (is_simulated && !std::filesystem::exists(simulated_module())) {
    GTEST_SKIP() << "the simulator is not in this build";
  }
  if (GetParam() != Device::kCuda && GetParam() != Device::kCudaInt8) return open(kLimits);

  std::string obstacle = "there is no NVIDIA GPU";
  try {
    if (has_nvidia_hardware()) open(kLimits);
  } catch (const Error& error) {
    if (error.fault() != Fault::kDoesNotFit) throw;
    obstacle = error.what();
    backend_.reset();
  }
  if (backend_ != nullptr && !backend_->info().name.starts_with("simulated")) return;
  if (std::getenv("MORAINE_REQUIRE_GPU") != nullptr) FAIL() << obstacle;
  GTEST_SKIP() << obstacle;
}

void OpTest::open(const OpLimits& limits) {
  backend_.reset();
  switch (GetParam()) {
    case Device::kCpu: {
      team_.reset();
      const auto team = std::make_shared<cpu::Team>(2);
      team_ = team;
      backend_ = cpu::make_backend(*team, cpu::select_kernels("auto"));
      break;
    }
    case Device::kEmulated:
      backend_ = cpu::make_emulated_backend(cpu::select_kernels("auto"), {.memory = kGiB});
      break;
    case Device::kSimulated:
    case Device::kSimulatedInt8:
      backend_ = open_cuda_backend(0, simulated_module(), {.int8 = GetParam() == Device::kSimulatedInt8});
      break;
    case Device::kCuda:
    case Device::kCudaInt8:
      backend_ = open_cuda_backend(0, CudaOptions{.int8 = GetParam() == Device::kCudaInt8});
      break;
  }
  backend_->reserve(limits);
}

Weights OpTest::weights(DType type, int rows, int cols) {
  const int64_t count = int64_t{rows} * cols;
  const std::vector<std::byte> bytes = random_weights(type, count, random);
  Weights made{on_device(bytes), {nullptr, type, rows, cols}, std::vector<float>(count)};
  made.matrix.data = made.memory.data();
  decode(type, bytes.data(), count, made.values.data());
  return made;
}

Step OpTest::eager_step(std::vector<Segment> segments, uint32_t number) {
  std::vector<int32_t> positions;
  std::vector<int32_t> slots;
  for (Segment& segment : segments) {
    segment.first_row = static_cast<int>(positions.size());
    for (int i = 0; i < segment.count; ++i) positions.push_back(segment.first_position + i);
    slots.resize(positions.size(), segment.slot);
  }
  return {on_device<uint32_t>({number}),
          on_device(positions),
          on_device(slots),
          positions,
          slots,
          StepKind::kPrefill,
          0,
          std::move(segments)};
}

Step OpTest::replayed_step(const std::vector<int32_t>& positions, uint32_t number, int rows_per_sequence) {
  std::vector<int32_t> slots(positions.size());
  for (int row = 0; row < std::ssize(slots); ++row) slots[row] = row / rows_per_sequence;
  return {on_device<uint32_t>({number}),
          on_device(positions),
          on_device(slots),
          positions,
          slots,
          StepKind::kDecode,
          rows_per_sequence};
}

void OpTest::issue(const Step& step, const std::function<void()>& ops) {
  if (step.kind == StepKind::kPrefill) return ops();
  backend().replay(recordings_++, ops);
}

double dot(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

double product_variance(DType type, std::span<const float> row, std::span<const float> x) {
  double terms = 0;
  double largest = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    const double term = double{row[i]} * x[i];
    terms += term * term;
    largest = std::max<double>(largest, std::abs(x[i]));
  }
  // An error that is uniform within e has the variance e^2 / 3. Each addition rounds a partial sum.
  const double sums = kFloatRounding * kFloatRounding * static_cast<double>(x.size()) * terms;
  if (type == DType::kF32) return sums;
  const double halves = 2 * kHalfRounding * kHalfRounding / 3 * terms;
  const double step = info(type).block_weights > 1 ? largest / 127 : 0;
  return sums + halves + step * step / 12 * dot(row, row);
}

}  // namespace moraine::test
