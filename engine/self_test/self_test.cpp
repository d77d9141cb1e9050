#include "engine/self_test/self_test.h"

#include "cpu/cpu_backend.h"
#include "engine/self_test/checks.h"

namespace moraine {
namespace {

using self_test::Bench;
using self_test::Trial;

std::vector<Trial::Result> results_of(const self_test::Check& check, Bench& bench) {
  Trial trial(bench);
  check.run(trial);
  return trial.results();
}

// An ordinary failure is thrown once. A sticky one is thrown by every call.
bool is_wedged(Backend& backend) {
  const auto fails = [&] { return first_failure({[&] { self_test::await_queue(backend); }}) != nullptr; };
  return fails() && fails();  // NOLINT(misc-redundant-expression)
}

std::optional<SelfTestFailure> try_check(const self_test::Check& check, Bench& device, Bench& cpu) {
  const std::vector<Trial::Result> expected = results_of(check, cpu);
  try {
    const std::string mismatch = find_mismatch(results_of(check, device), expected);
    if (mismatch.empty()) return std::nullopt;
    return SelfTestFailure{fmt::format("{} {}", check.name, mismatch)};
  } catch (const self_test::Hang& hang) {
    return SelfTestFailure{fmt::format("{} {}", check.name, hang.what()), true};
  } catch (const Error& error) {
    if (error.fault() == Fault::kDoesNotFit) throw;
    return SelfTestFailure{fmt::format("in {}, {}", check.name, error.what()), is_wedged(*device.backend)};
  }
}

}  // namespace

std::optional<SelfTestFailure> run_self_test(std::unique_ptr<Backend> device, const SelfTestScope& scope) {
  cpu::Team team(1);
  Bench cpu(cpu::make_backend(team, cpu::select_kernels("portable")));
  auto bench = std::make_unique<Bench>(std::move(device));
  for (const self_test::Check& check : self_test::checks_for(scope)) {
    std::optional<SelfTestFailure> failure = try_check(check, *bench, cpu);
    if (!failure) continue;
    if (failure->wedged) {
      static auto* const never_destroyed = new std::vector<std::unique_ptr<Bench>>;
      never_destroyed->push_back(std::move(bench));
    }
    return failure;
  }
  return std::nullopt;
}

}  // namespace moraine
