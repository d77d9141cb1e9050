#include "engine/self_test/self_test.h"

#include "cpu/cpu_backend.h"
#include "engine/self_test/checks.h"

namespace moraine {
namespace {

using self_test::Bench;
using self_test::Trial;

// How the device's results differ from the CPU's, if they do.
std::string compare(const self_test::Check& check, Bench& device, Bench& cpu) {
  constexpr int kMostTries = 3;
  for (int tries = 1;; ++tries) {
    Trial expected(cpu);
    check.run(expected);
    Trial actual(device);
    check.run(actual);
    const bool interrupted = expected.interrupted || actual.interrupted;
    if (!interrupted || tries == kMostTries) return find_mismatch(actual.results(), expected.results());
  }
}

// An ordinary failure is thrown once. A sticky one is thrown by every call.
bool is_wedged(Backend& backend) {
  const auto fails = [&] { return first_failure({[&] { self_test::await_queue(backend); }}) != nullptr; };
  return fails() && fails();  // NOLINT(misc-redundant-expression)
}

std::optional<SelfTestFailure> try_check(const self_test::Check& check, Bench& device, Bench& cpu) {
  try {
    const std::string mismatch = compare(check, device, cpu);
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

std::optional<SelfTestFailure> run_self_test(std::unique_ptr<Backend> device, const SelfTestScope& scope,
                                             Tested tested) {
  const std::vector<self_test::Check> checks =
      tested == Tested::kPlain ? self_test::checks_for(scope) : self_test::tuned_checks_for(scope, device->info());
  cpu::Team team(1);
  Bench cpu(cpu::make_backend(team, cpu::select_kernels("portable")));
  auto bench = std::make_unique<Bench>(std::move(device));
  for (const self_test::Check& check : checks) {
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
