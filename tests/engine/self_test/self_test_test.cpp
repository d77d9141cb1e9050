#include "engine/self_test/self_test.h"

#include <fstream>
#include <regex>

#include "cpu/emulated/emulated_backend.h"
#include "cuda/loader.h"
#include "engine/self_test/tested_gpu.h"
#include "tests/cuda/simulated_driver.h"
#include "tests/support/errors.h"
#include "tests/support/paths.h"

namespace moraine::test::self_test_test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Every op, but in one type and with narrow heads, which the simulator runs quickly.
SelfTestScope small_scope() {
  SelfTestScope scope = whole_scope({});
  scope.weight_types = {DType::kQ4_K};
  scope.kv_shapes = {{.kv_heads = 1, .head_size = 32}, {.kv_heads = 1, .head_size = 64, .latent_values = 32}};
  return scope;
}

// The names of the structs in cuda/ that are kernels.
std::set<std::string> kernel_names() {
  std::set<std::string> names;
  const std::regex opening(R"(^struct (\w+) \{$)");
  for (const auto& entry : std::filesystem::recursive_directory_iterator(fixture("../../cuda"))) {
    std::ifstream source(entry.path());
    std::string name;
    for (std::string line; entry.path().extension().string().starts_with(".cu") && std::getline(source, line);) {
      if (std::smatch match; std::regex_match(line, match, opening)) name = match[1];
      if (line.find("constexpr int kThreads") != std::string::npos) names.insert(name);
    }
  }
  return names;
}

class SelfTest : public SimulatedDriver {
 protected:
  std::string failure_with(const std::string& faults, const SelfTestScope& scope, Tested tested = Tested::kPlain) {
    set_faults(faults);
    const CudaOptions options{.is_plain = tested == Tested::kPlain, .int8 = true};
    return run_self_test(open_cuda_backend(0, simulated_module(), options), scope, tested)
        .value_or(SelfTestFailure{})
        .what;
  }

  TestedGpu open(const std::string& faults, const std::string& graphs = "auto") {
    set("MORAINE_CUDA_MODULE", simulated_module().c_str());
    set_faults(faults);
    return open_tested_gpu(0, {.graphs = graphs}, small_scope());
  }
};

TEST_F(SelfTest, SoundKernelsPassInEveryType) {
  EXPECT_EQ(failure_with("", whole_scope({})), "");
  EXPECT_EQ(failure_with("", whole_scope({}), Tested::kTuned), "");
  SelfTestScope scope = whole_scope({.kv = {.type = "q8_0"}});
  scope.weight_types.clear();
  EXPECT_EQ(failure_with("", scope), "");
}

// The emulated device refuses an argument that is not in its memory, and rounds in another way than the GPU.
TEST_F(SelfTest, TheEmulatedDevicePasses) {
  const auto failure = run_self_test(cpu::make_emulated_backend(cpu::select_kernels("auto"), {}), whole_scope({}));
  EXPECT_EQ(failure.value_or(SelfTestFailure{}).what, "");
}

TEST_F(SelfTest, AnyKernelThatSkipsABlockIsFound) {
  std::set<std::string> kernels = kernel_names();
  ASSERT_GE(kernels.size(), 30U);
  ASSERT_EQ(kernels.erase("Stamp"), 1U);  // It only reads the clock.
  // Without its indices the next kernel reads an illegal address, which ends a simulator's process.
  ASSERT_EQ(kernels.erase("GroupPairs") + kernels.erase("SortPairs"), 2U);
  for (const std::string kernel : {"ProjectThin", "ReadRows", "RouteRows", "PoolAndStore", "MultiplyBytes"}) {
    ASSERT_EQ(kernels.erase(kernel), 1U);
    EXPECT_THAT(failure_with("wrong=" + kernel, small_scope(), Tested::kTuned), HasSubstr("where the CPU gave"))
        << kernel;
  }
  for (const std::string& kernel : kernels) {
    EXPECT_THAT(failure_with("wrong=" + kernel, small_scope()), HasSubstr("where the CPU gave")) << kernel;
  }
}

TEST_F(SelfTest, AWrongKernelThatTheModelDoesNotUseStopsNothing) {
  SelfTestScope scope = small_scope();
  scope.recurrence = false;
  EXPECT_EQ(failure_with("wrong=ApplyDeltaRule", scope), "");
}

TEST_F(SelfTest, ASoundGpuKeepsTheFastestLaunchThatTheSettingAllows) {
  for (const auto& [graphs, launch] :
       {std::pair{"auto", Launch::kOverlapped}, {"no-overlap", Launch::kGraph}, {"off", Launch::kEager}}) {
    const TestedGpu gpu = open("", graphs);
    EXPECT_EQ(gpu.backend->info().launch, launch);
    EXPECT_EQ(gpu.fallback, "");
  }
}

TEST_F(SelfTest, OverlapGoesFirstAndThenGraphs) {
  for (const auto& [faults, said, launch] : {std::tuple{"no_overlap", "not permitted", Launch::kGraph},
                                             {"no_waiting", "mailbox handoff in decode gave", Launch::kGraph},
                                             {"largest_graph=0", "record a graph", Launch::kEager},
                                             {"wrong_in_graphs=Down", "run_experts of Q4_K", Launch::kEager}}) {
    const TestedGpu gpu = open(faults);
    EXPECT_EQ(gpu.backend->info().launch, launch) << faults;
    EXPECT_THAT(gpu.fallback, AllOf(HasSubstr(said), HasSubstr(describe(launch))));
  }
}

TEST_F(SelfTest, ATunedKernelThatFailsGivesWayToThePlainOnes) {
  set("MORAINE_CUDA_INT8", "1");
  const DeviceInfo sound = open("").backend->info();
  EXPECT_TRUE(sound.fuses && sound.has_int8_products);
  for (const auto& [faults, said] :
       {std::pair{"wrong=PoolAndStore", "fusing the pooling"}, {"wrong=MultiplyBytes", "Q4_K weights in int8"}}) {
    const TestedGpu gpu = open(faults);
    const DeviceInfo card = gpu.backend->info();
    EXPECT_TRUE(card.launch == Launch::kOverlapped && !card.fuses && !card.has_int8_products) << faults;
    EXPECT_THAT(gpu.fallback, AllOf(HasSubstr(said), HasSubstr("falling back to the plain ones")));
    EXPECT_EQ(gpu.accepted_by, "gpu.kernels=plain");
  }
}

TEST_F(SelfTest, AKernelThatIsAlwaysWrongIsRefusedByItsOp) {
  EXPECT_THAT([&] { open("wrong=ProjectFew"); }, FailsWith(Fault::kDoesNotFit, "project of Q4_K weights"));
}

}  // namespace
}  // namespace moraine::test::self_test_test
