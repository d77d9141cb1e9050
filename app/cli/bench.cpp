#include <algorithm>
#include <random>

#include "app/cli/bench_report.h"
#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "app/generations.h"
#include "app/speeds.h"
#include "core/clock.h"
#include "core/log.h"

namespace moraine::cli {
namespace {

using bench::Report, bench::Result, bench::Workload;

// A default shrinks to fit, but a number that was asked for is refused.
Workload fit_workload(const BenchOptions& options, int context) {
  if (options.depth > 0 && options.sequences > 1) bad_input("--depth and --sequences cannot be combined");
  const int room = context - 1;
  const auto check = [&](std::string_view flag, int tokens) {
    if (tokens <= room) return;
    bad_input("{} {} does not fit the context of {} tokens; lower it, or raise model.context", flag, tokens, context);
  };
  Workload workload{.generate = options.generate.value_or(std::min(BenchOptions::kDefaultGenerate, room)),
                    .depth = options.depth,
                    .sequences = options.sequences};
  if (workload.generate == 1) workload.generate = 2;  // The time runs from the first token to the last.
  check("--generate", workload.generate);
  check("--depth", workload.depth);
  check("--depth plus --generate, at", workload.depth + workload.generate);
  if (options.prompts.empty()) workload.prompts = {std::min(BenchOptions::kDefaultPrompt, room)};
  for (const int length : options.prompts) {
    check("--prompt", length);
    if (length > 0 && std::ranges::count(workload.prompts, length) == 0) workload.prompts.push_back(length);
  }
  return workload;
}

class Runner {
 public:
  explicit Runner(Engine& engine) : engine_(engine) {}

  double prefill(int tokens) { return prefill_speed(generate({random_tokens(tokens)}, 1)); }

  // The decode speed of all sequences together, in tokens a second.
  double decode(int tokens, int depth = 0, int sequences = 1) {
    constexpr int kFirstToken = 1000;
    std::vector<std::vector<TokenId>> prompts;
    for (int i = 0; i < sequences; ++i) {
      prompts.push_back(random_tokens(depth));
      prompts.back().push_back((kFirstToken + 997 * i) % engine_.info().vocabulary);
    }
    const auto start = Clock::now();
    const Finish last = generate(prompts, tokens);
    return sequences == 1 ? decode_speed(last) : static_cast<double>(sequences) * tokens / seconds_since(start);
  }

  // As of the end of the last step.
  EngineStatus status() const { return engine_.settled_status(); }

 private:
  std::vector<TokenId> random_tokens(int count) {
    std::vector<TokenId> tokens(count);
    const int vocabulary = engine_.info().vocabulary;
    for (TokenId& token : tokens) token = static_cast<TokenId>(random_() % vocabulary);
    return tokens;
  }

  // Returns how the last one ended.
  Finish generate(const std::vector<std::vector<TokenId>>& prompts, int tokens) {
    std::vector<GenerationRequest> requests;
    requests.reserve(prompts.size());
    for (const std::vector<TokenId>& prompt : prompts) {
      requests.push_back({.prompt = prompt,
                          .max_tokens = tokens,
                          .sampling = {.temperature = 0},
                          .uses_cache = false,
                          .ignore_eos = true});
    }
    Generations generations(engine_, std::move(requests), Generations::Wake::kOnFinish);
    while (true) {
      generations.wakeup().wait();
      const std::vector<Generations::Event> events = generations.take();
      if (generations.done()) return *events.back().finish;
    }
  }

  Engine& engine_;
  std::mt19937 random_{1};
};

ExpertCounts since(const ExpertCounts& before, const ExpertCounts& now) {
  return {{now.vram_hits() - before.vram_hits()},
          now.link - before.link,
          now.cpu - before.cpu,
          now.uploads - before.uploads,
          now.disk_reads - before.disk_reads};
}

Result measure(Runner& runner, const std::function<double()>& run, int tokens, int repeat,
               std::optional<double> limit) {
  std::vector<double> speeds(repeat);
  const EngineStatus before = runner.status();
  for (double& speed : speeds) speed = run();
  std::ranges::sort(speeds);
  const EngineStatus after = runner.status();
  return {tokens,
          (speeds[(repeat - 1) / 2] + speeds[repeat / 2]) / 2,
          speeds.front(),
          speeds.back(),
          limit,
          since(before.experts, after.experts),
          after.decode.speculation - before.decode.speculation};
}

Report run_workload(Engine& engine, const Workload& workload, int repeat) {
  constexpr int kWarmUpDecode = 16;
  Runner runner(engine);
  // The warm-up faults in mapped weights and lets the clocks rise.
  log::info("warming up, and measuring bandwidth");
  if (!workload.prompts.empty())
    runner.prefill(std::min(std::ranges::max(workload.prompts), BenchOptions::kDefaultPrompt));
  if (workload.generate > 0) runner.decode(std::min(workload.generate, kWarmUpDecode));

  Report report{.workload = workload, .machine = engine.measure_limits(workload.prompts, workload.depth)};
  for (size_t i = 0; i < workload.prompts.size(); ++i) {
    log::info("measuring prefill of {} tokens", workload.prompts[i]);
    report.prefill.push_back(measure(
        runner, [&] { return runner.prefill(workload.prompts[i]); }, workload.prompts[i], repeat,
        report.machine.prefill_tps[i]));
  }
  if (workload.generate > 0) {
    log::info("measuring decode of {} tokens", workload.generate);
    if (workload.sequences > 1) report.machine.decode_tps.reset();
    const auto decode = [&] { return runner.decode(workload.generate, workload.depth, workload.sequences); };
    report.decode = measure(runner, decode, workload.generate, repeat, report.machine.decode_tps);
  }
  return report;
}

}  // namespace

void bench_command(const BenchOptions& options) {
  Engine engine(load(options));
  const Report report = run_workload(engine, fit_workload(options, engine.info().context), options.repeat);
  print((options.json ? bench::as_json : bench::as_table)(report, engine.info(), options.repeat));
}

}  // namespace moraine::cli
