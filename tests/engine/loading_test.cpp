// Loading and serving on an emulated device that fails, or that is not the size it is said to be.
#include <future>

#include "core/units.h"
#include "cpu/emulated/emulated_backend.h"
#include "engine/devices.h"
#include "engine/engine.h"
#include "engine/plan/plan.h"
#include "io/config/config_file.h"
#include "tests/support/errors.h"
#include "tests/support/paths.h"

namespace moraine::test::loading_test {
namespace {

using cpu::EmulatedCall;
using testing::HasSubstr;
using Settings = std::vector<std::string>;
using Replies = std::vector<std::vector<TokenId>>;

constexpr int kContext = 256, kParallel = 3, kReplyTokens = 3;

// Takes the log from standard error while it lives.
class CapturedLog {
 public:
  CapturedLog() { testing::internal::CaptureStderr(); }
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog() { testing::internal::GetCapturedStderr(); }

  // What was logged since the last call.
  std::string take() {
    std::string text = testing::internal::GetCapturedStderr();
    testing::internal::CaptureStderr();
    return text;
  }
};

// Greedy replies to as many requests as run at once, each of which fills a context of `length` tokens.
Replies replies_of(Engine& engine, int length = 24) {
  Replies replies(kParallel);
  std::vector<std::future<Finish>> finishes;
  for (int i = 0; i < kParallel; ++i) {
    GenerationRequest request{.max_tokens = kReplyTokens, .sampling = {.temperature = 0}, .ignore_eos = true};
    for (int at = 0; at < length - kReplyTokens; ++at) request.prompt.push_back((7 * at + 31 * i) % 200);
    const auto finish = std::make_shared<std::promise<Finish>>();
    finishes.push_back(finish->get_future());
    engine.submit(std::move(request), [&reply = replies[i], finish](const GenerationEvent& event) {
      if (event.token) reply.push_back(event.token->id);
      if (event.finish) finish->set_value(*event.finish);
    });
  }
  for (auto& future : finishes) {
    const Finish finish = future.get();
    EXPECT_EQ(finish.reason, FinishReason::kLength) << finish.detail;
  }
  return replies;
}

class Loading : public testing::Test {
 protected:
  // The experts are on both sides unless `changes` says otherwise.
  Config config(const Settings& changes = {}) const {
    Config base;
    base.model.path = fixture("models/mixtral.gguf");
    base.kv.dir = folder_.path();
    return with_settings(
        with_settings(base, {R"(gpu.devices=["emulated"])", "gpu.memory=64MiB", "cpu.threads=1", "experts.vram=200KiB",
                             "kv.disk=0", fmt::format("model.context={}", kContext),
                             fmt::format("server.parallel={}", kParallel)}),
        changes);
  }

  static Plan::Budget planned_device(const Config& config) {
    const ModelFile model(config.model.path);
    return make_plan(outline_of(model), Devices(config, {}).machine(), config).gpus.front();
  }

  EmulatorFactory device(size_t memory, const std::function<bool(EmulatedCall)>& fails = {}) {
    attempts_ = 0;
    return [=, this](const cpu::Kernels& kernels) {
      ++attempts_;
      auto backend = cpu::make_emulated_backend(kernels, {.memory = memory, .fails = fails});
      backend_ = backend.get();
      return backend;
    };
  }

  Replies sound_replies() {
    Engine engine(config());
    return replies_of(engine);
  }

  // Counts the calls of one kind, and fails those from number `first` to number `last`.
  std::function<bool(EmulatedCall)> failing(EmulatedCall kind, int first, int last) {
    calls_ = 0;
    return [=, this](EmulatedCall call) {
      if (call != kind) return false;
      const int number = calls_++;
      return number >= first && number <= last;
    };
  }

  int calls_to_load(EmulatedCall kind, const Config& config) {
    const Engine engine(config, device(64 * kMiB, failing(kind, INT_MAX, INT_MAX)));
    return calls_;
  }

  TempDir folder_;
  CapturedLog log_;
  int attempts_ = 0;  // at loading, since the last device()
  std::atomic<int> calls_ = 0;
  const Backend* backend_ = nullptr;
};

TEST_F(Loading, FullContextAndTheLargestBatchRunInThePlannedDeviceMemory) {
  for (const Settings& settings : {Settings{},
                                   {"experts.vram=auto", "kv.type=q8_0"},
                                   {"experts.vram=0", "kv.vram=0"},
                                   {"kv.vram=64KiB", "kv.host=64KiB", "kv.disk=4MiB"},
                                   {"kv.vram=0", "kv.host=0", "kv.disk=4MiB"}}) {
    SCOPED_TRACE(testing::PrintToString(settings));
    const uint64_t planned = planned_device(config(settings)).used();
    Engine engine(config(settings), device(planned, failing(EmulatedCall::kAllocate, INT_MAX, INT_MAX)));
    ASSERT_EQ(attempts_, 1) << log_.take();
    EXPECT_LT(backend_->info().free_bytes, planned / 10) << "the plan claims memory that is not used";
    const int allocations = calls_;
    replies_of(engine, kContext);
    EXPECT_EQ(calls_, allocations) << "serving allocates";
  }
}

TEST_F(Loading, AnyOneAllocationMayFail) {
  const Replies expected = sound_replies();
  const int allocations = calls_to_load(EmulatedCall::kAllocate, config());
  ASSERT_GE(allocations, 4);
  for (int n = 0; n < allocations; ++n) {
    SCOPED_TRACE(n);
    Engine engine(config(), device(64 * kMiB, failing(EmulatedCall::kAllocate, n, n)));
    EXPECT_THAT(log_.take(), HasSubstr("planning again"));
    EXPECT_EQ(engine.info().context, kContext);
    EXPECT_EQ(replies_of(engine), expected);
  }
}

TEST_F(Loading, AllDeviceMemoryIsTakenBeforeAnExpertIsRead) {
  // Experts are pinned once they have been read, and they are the last to be.
  std::vector<EmulatedCall> calls;
  const Engine engine(config({R"(gpu.devices=["emulated", "emulated"])"}), device(64 * kMiB, [&](EmulatedCall call) {
                        if (call != EmulatedCall::kOp) calls.push_back(call);
                        return false;
                      }));
  EXPECT_EQ(engine.info().expert_mode, "pinned");
  EXPECT_EQ(calls.back(), EmulatedCall::kPin);
}

TEST_F(Loading, AllocationsThatKeepFailingEndInARefusal) {
  const int allocations = calls_to_load(EmulatedCall::kAllocate, config());
  for (int n = 0; n < allocations; ++n) {
    const auto load = [&] { Engine(config(), device(64 * kMiB, failing(EmulatedCall::kAllocate, n, INT_MAX))); };
    EXPECT_THAT(load, FailsWith(Fault::kDoesNotFit, "refused an allocation")) << n;
  }
}

TEST_F(Loading, AnOpThatFailsWhileLoadingIsNeverOverlooked) {
  const int ops = calls_to_load(EmulatedCall::kOp, config());
  ASSERT_GE(ops, 20);
  for (int n = 0; n < ops; ++n) {
    const auto load = [&] { Engine(config(), device(64 * kMiB, failing(EmulatedCall::kOp, n, n))); };
    EXPECT_THAT(load, FailsWith(Fault::kInternal, "an op failed")) << n;
  }
}

TEST_F(Loading, ADeviceSmallerThanReportedGetsASmallerPlan) {
  const Replies expected = sound_replies();
  const Plan::Budget planned = planned_device(config());
  for (const uint64_t missing : {planned.kv / 8, planned.kv / 2, planned.kv - planned.kv / 50}) {
    SCOPED_TRACE(missing);
    Engine engine(config(), device(planned.used() - missing));
    EXPECT_THAT(log_.take(), HasSubstr("planning again"));
    EXPECT_GT(engine.status().kv_vram.capacity + 3 * missing, planned.kv) << "it gave up far more than was missing";
    EXPECT_EQ(replies_of(engine), expected);
  }
}

TEST_F(Loading, PlanningAgainNeverShrinksAnExplicitSize) {
  for (const char* size : {"kv.vram=640KiB", "kv.vram=1%"}) {
    SCOPED_TRACE(size);
    const Plan::Budget planned = planned_device(config({size}));
    {
      const Engine engine(config({size}), device(64 * kMiB, failing(EmulatedCall::kAllocate, 0, 0)));
      EXPECT_EQ(engine.status().kv_vram.capacity, planned.kv);
    }
    const auto load = [&] { Engine(config({size}), device(planned.dense + planned.kv - 1)); };
    EXPECT_THAT(load, FailsWith(Fault::kDoesNotFit, "cannot allocate"));
  }
}

TEST_F(Loading, RefusedPinningIsReportedAndChangesNoReply) {
  const Replies expected = sound_replies();
  const int pins = calls_to_load(EmulatedCall::kPin, config());
  ASSERT_GE(pins, 1);
  for (int first = 0; first < pins; ++first) {
    SCOPED_TRACE(first);
    log_.take();
    Engine engine(config(), device(64 * kMiB, failing(EmulatedCall::kPin, first, INT_MAX)));
    EXPECT_THAT(log_.take(), HasSubstr("refused to pin"));
    if (first == 0) {
      EXPECT_EQ(engine.info().expert_mode, "unpinned");
    }
    EXPECT_EQ(replies_of(engine), expected);
  }
}

TEST_F(Loading, ADiskTierThatIsTakenIsDroppedUnlessItWasAskedFor) {
  const Engine holder(config({"kv.disk=4MiB"}));
  log_.take();
  const Engine second(config({"kv.disk=auto"}));
  EXPECT_THAT(log_.take(), HasSubstr("no KV tier on disk"));
  EXPECT_EQ(second.status().kv_disk.capacity, 0);
  EXPECT_THAT([&] { Engine(config({"kv.disk=4MiB"})); }, FailsWith(Fault::kDoesNotFit, "kv.disk", "in use"));
}

}  // namespace
}  // namespace moraine::test::loading_test
