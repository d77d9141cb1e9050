// The whole engine under seeded arrivals, cancellations and faults, with every invariant checked after each step.
#include <gmock/gmock.h>

#include <deque>
#include <future>
#include <random>

#include "core/ops/sampling.h"
#include "core/units.h"
#include "cpu/emulated/emulated_backend.h"
#include "engine/devices.h"
#include "engine/engine.h"
#include "engine/plan/placement.h"
#include "io/config/config_file.h"
#include "tests/support/paths.h"

namespace moraine::test::step_loop_test {
namespace {

constexpr int kLongestPrompt = 220;

// Lets any token through, and then fails its request.
class FailingFilter final : public TokenFilter {
  bool wait_until(Clock::time_point /*deadline*/) const override { return true; }
  bool restricts() const override { return false; }
  std::span<const uint64_t> allowed() const override { return {}; }
  void accept(TokenId /*token*/) override { throw std::runtime_error("the filter failed"); }
};

// A request, and what came of it.
struct Client {
  enum class Fate { kFinishes, kIsCancelled, kFailsItself };

  void hear(const GenerationEvent& event) {
    EXPECT_FALSE(finish.has_value()) << "an event followed the last";
    if (event.token) reply.push_back(*event.token);
    if (!event.finish) return;
    finish = event.finish;
    ended.set_value();
  }

  GenerationRequest request;
  Fate fate = Fate::kFinishes;
  CancelFlag cancel;
  std::vector<TokenLogprob> reply;
  std::optional<Finish> finish;
  std::promise<void> ended;
  std::future<void> end = ended.get_future();
};

void submit(Engine& engine, Client& client) {
  client.cancel = engine.submit(client.request, [&client](const GenerationEvent& event) { client.hear(event); });
}

struct Scenario {
  enum class Layout { kOneGpu, kSplit, kLending };

  const char* model;
  int ops_per_fault;    // on average; 0 for a device that never fails
  bool drafts = false;  // the model does, for itself
  Layout layout = Layout::kOneGpu;

  friend void PrintTo(const Scenario& scenario, std::ostream* out) {
    *out << scenario.model << (scenario.ops_per_fault > 0 ? " with faults" : "")
         << (scenario.drafts ? " and drafts" : "")
         << std::array{"", ", split", ", lending"}[static_cast<size_t>(scenario.layout)];
  }
};

class RandomLoad : public testing::TestWithParam<Scenario> {
 protected:
  // The generic kernels keep activations in float, so that only the order of sums differs from the reference's.
  Config config(const std::vector<std::string>& settings) const {
    Config base;
    base.model.path = fixture(fmt::format("models/{}.gguf", GetParam().model));
    base.kv.dir = folder_.path();
    return with_settings(with_settings(base, {"cpu.isa=portable", "model.context=256", "server.parallel=4"}), settings);
  }

  // VRAM holds 160 tokens, so sequences spill and are paged out, and it holds only some of the experts.
  Config tight_config() const {
    const Config roomy = config({"gpu.devices=none", "kv.disk=0"});
    const ModelFile model(roomy.model.path);
    const uint64_t token = make_plan(outline_of(model), Devices(roomy, {}).machine(), roomy).kv_bytes_per_token();
    Config tight =
        config({R"(gpu.devices=["emulated"])", "gpu.memory=64MiB", "cpu.threads=2", "experts.vram=100KiB",
                fmt::format("kv.vram={}", 160 * token), fmt::format("kv.host={}", 128 * token), "kv.disk=4MiB"});
    if (GetParam().drafts) tight.speculation = {.model = tight.model.path, .tokens = 3};
    if (GetParam().layout == Scenario::Layout::kLending) return lending(tight, outline_of(model));
    if (GetParam().layout == Scenario::Layout::kOneGpu) return tight;

    // Two GPUs, with most of their dense weights in RAM.
    const int layers = model.model->shape().layers;
    return with_settings(tight, {R"(gpu.devices=["emulated", "emulated"])", "experts.vram=50KiB",
                                 fmt::format("gpu.layers=[{}, {}]", layers / 2, layers - layers / 2),
                                 fmt::format("gpu.dense={}", model.weights.dense_bytes() / 8)});
  }

  // The smallest GPU whose expert cache can lend the KV cache a few blocks.
  static Config lending(Config config, const ModelOutline& model) {
    config = with_settings(config, {"experts.vram=auto", "kv.vram=auto", "gpu.link=2GB/s", "speculation.drafter=off"});
    Devices devices(config, {});
    devices.learn_decode_rate(model);
    for (config.gpu.memory.bytes = 256 * kKiB; config.gpu.memory.bytes < 64 * kMiB;
         config.gpu.memory.bytes += 16 * kKiB) {
      if (can_place(model, devices.machine(), config) && place(model, devices.machine(), config).kv.borrowed_blocks > 2)
        break;
    }
    return config;
  }

  int below(int limit) { return static_cast<int>(random_() % limit); }

  // Most prompts go on from an earlier one.
  GenerationRequest random_request(const std::deque<Client>& earlier) {
    GenerationRequest request{
        .max_tokens = 2 + below(6), .sampling = {.temperature = 0}, .ignore_eos = true, .top_logprobs = 0};
    // Loans are repaid only after many steps.
    if (GetParam().layout == Scenario::Layout::kLending && below(3) == 0) request.max_tokens = 35;
    std::vector<TokenId>& prompt = request.prompt;
    if (!earlier.empty() && below(4) > 0) prompt = earlier[below(static_cast<int>(earlier.size()))].request.prompt;
    if (below(2) == 0) prompt.resize(below(static_cast<int>(prompt.size()) + 1));
    for (int more = 1 + below(below(5) == 0 ? kLongestPrompt : 30); more > 0; --more) prompt.push_back(below(200));
    prompt.resize(std::min<size_t>(prompt.size(), kLongestPrompt));
    request.uses_cache = below(8) > 0;
    request.cache_scope = below(5) == 0 ? "another key" : "";
    request.client = below(3);
    return request;
  }

  // Scores the reply on an engine that runs nothing else, which a wrong block or state could not survive.
  static void expect_right(Engine& reference, const Client& client) {
    Client judge{
        .request = {.prompt = client.request.prompt, .max_tokens = 0, .top_logprobs = 0, .scores_prompt = true}};
    for (const TokenLogprob& token : client.reply) judge.request.prompt.push_back(token.id);
    submit(reference, judge);
    judge.end.wait();
    ASSERT_EQ(judge.reply.size() + 1, judge.request.prompt.size());
    const auto scores = std::span(judge.reply).last(client.reply.size());
    for (size_t i = 0; i < scores.size(); ++i)
      EXPECT_NEAR(client.reply[i].logprob, scores[i].logprob, 0.02) << "token " << i;
  }

  TempDir folder_;
  std::mt19937 random_{16};
};

TEST_P(RandomLoad, EveryRequestEndsOnceAndRightly) {
  Engine reference(config({"gpu.devices=none", "cpu.threads=1", "kv.disk=0"}));
  std::atomic<bool> has_faults = false;
  std::atomic<uint64_t> ops = 0;
  const auto fails = [&](cpu::EmulatedCall call) {
    return has_faults && call == cpu::EmulatedCall::kOp && random_bits(16, ops++) % GetParam().ops_per_fault == 0;
  };
  std::deque<Client> clients;
  Engine engine(tight_config(), [&](const cpu::Kernels& kernels) {
    return cpu::make_emulated_backend(kernels, {.memory = 64 * kMiB, .fails = fails});
  });
  engine.check_each_step([](const Error& error) { ADD_FAILURE() << error.what(); });
  has_faults = GetParam().ops_per_fault > 0;

  // What is cached depends on timing too, so the load goes on until some of it has come back from a lower tier.
  const auto lower_hits = [&] {
    const EngineStatus status = engine.status();
    return status.kv_host.hit_tokens + status.kv_disk.hit_tokens;
  };
  uint64_t most_borrowed = 0;
  for (int count = 0; count < 60 || (count < 400 && lower_hits() == 0); ++count) {
    most_borrowed = std::max(most_borrowed, engine.status().borrowed_vram);
    GenerationRequest request = random_request(clients);
    Client& client = clients.emplace_back();
    client.request = std::move(request);
    if (below(10) == 0) {
      client.fate = Client::Fate::kFailsItself;
      client.request.filter = std::make_shared<FailingFilter>();
    }
    submit(engine, client);
    Client& recent = clients[count - below(std::min(count + 1, 6))];
    if (below(6) == 0 && recent.fate == Client::Fate::kFinishes) {
      recent.fate = Client::Fate::kIsCancelled;
      recent.cancel->store(true);
    } else if (below(3) == 0) {
      recent.end.wait();  // So that the next ones arrive in the middle of others.
    }
  }

  int whole = 0;
  int device_failures = 0;
  for (const Client& client : clients) {
    client.end.wait();
    const Finish& finish = client.finish.value();
    expect_right(reference, client);
    if (finish.reason == FinishReason::kLength) {
      EXPECT_EQ(std::ssize(client.reply), client.request.max_tokens);
      EXPECT_NE(client.fate, Client::Fate::kFailsItself);
      ++whole;
    } else if (finish.reason == FinishReason::kCancelled) {
      EXPECT_EQ(client.fate, Client::Fate::kIsCancelled);
    } else if (finish.detail == "the filter failed") {
      EXPECT_EQ(client.fate, Client::Fate::kFailsItself);
    } else {
      EXPECT_TRUE(has_faults) << finish.detail;
      EXPECT_THAT(finish.detail, testing::HasSubstr("an op failed on the emulated device"));
      ++device_failures;
    }
  }
  EXPECT_GE(whole, 20);
  EXPECT_EQ(device_failures > 0, has_faults);
  const EngineStatus status = engine.status();
  EXPECT_GT(lower_hits(), 0U) << "the tiers were too large to be tested";
  EXPECT_GT(status.experts.cpu, 0U);
  EXPECT_EQ(most_borrowed > 0, GetParam().layout == Scenario::Layout::kLending);
  EXPECT_TRUE(status.decode.speculation.accepted > 0 || !GetParam().drafts);
}

INSTANTIATE_TEST_SUITE_P(StepLoop, RandomLoad,
                         testing::Values(Scenario{"mixtral", 0}, Scenario{"mixtral", 400},
                                         Scenario{"mixtral", 400, true}, Scenario{"qwen3next-odd", 0},
                                         Scenario{"qwen3next-odd", 1500}, Scenario{"qwen3next-odd", 1500, true},
                                         Scenario{"qwen3next-odd", 1500, true, Scenario::Layout::kSplit},
                                         Scenario{"mixtral", 1500, false, Scenario::Layout::kLending}));

}  // namespace
}  // namespace moraine::test::step_loop_test
