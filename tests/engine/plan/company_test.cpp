// Several seeded models on one machine.
#include "engine/plan/company.h"

#include <deque>

#include "engine/plan/scratch.h"
#include "tests/engine/plan/random_plans.h"

namespace moraine::test::plan_test {
namespace {

constexpr int kCrowdDivisor = kSeedDivisor > 1 ? 3 : 1;

class Crowd {
 public:
  explicit Crowd(uint32_t seed) : main(seed) {
    main.config = {};
    for (int i = 0; i < 3; ++i)
      fitters.push_back(fitter_for(models_.emplace_back(main.dice).outline, Company::kModestKvTokens));
  }

  Fitter fitter_for(const ModelOutline& model, std::optional<int> kv_tokens) {
    return [this, &model, kv_tokens](const Footprint& taken) -> std::optional<Fit> {
      try {
        return fit_of(make_bare_plan(model, in_company(main.machine, {taken, kv_tokens}), main.config));
      } catch (const DoesNotFit&) {
        return std::nullopt;
      }
    };
  }

  void expect_room_for(const Footprint& all) const {
    EXPECT_LE(all.host, main.machine.host.memory);
    for (const Machine::Gpu& gpu : main.machine.gpus) EXPECT_LE(all.on_gpu(gpu.ordinal), gpu.memory);
  }

  Case main;
  std::vector<Fitter> fitters;

 private:
  std::deque<RandomModel> models_;
};

TEST(Company, CompanionsAndTheMainModelFitTogether) {
  int stayed = 0, left_out = 0;
  for (uint32_t seed = 0; seed < 60 / kCrowdDivisor; ++seed) {
    SCOPED_TRACE(seed);
    Crowd crowd(seed);
    const Fitter main = crowd.fitter_for(crowd.main.model.outline, {});
    const std::optional<Fit> alone = main({});
    if (!alone) continue;
    Footprint taken;
    for (const std::optional<Companion>& companion : choose_companions(main, crowd.fitters)) {
      ++(companion ? stayed : left_out);
      taken += companion.value_or(Companion()).footprint;
    }
    const std::optional<Fit> beside = main(taken);
    ASSERT_TRUE(keeps_up(beside, *alone));
    crowd.expect_room_for(taken + beside.value().footprint);
  }
  EXPECT_GT(stayed, 10 / kCrowdDivisor);
  EXPECT_GT(left_out, 10 / kCrowdDivisor);
}

TEST(Company, ANewcomerKeepsUpOnceTheLeaversHaveGone) {
  size_t evictions = 0, shared = 0;
  for (uint32_t seed = 0; seed < 60 / kCrowdDivisor; ++seed) {
    SCOPED_TRACE(seed);
    Crowd crowd(seed);
    std::vector<Footprint> loaded;
    for (const Fitter& newcomer : crowd.fitters) {
      const std::optional<Fit> alone = newcomer({});
      if (!alone) continue;
      const std::vector<size_t> leavers = choose_leavers(newcomer, *alone, loaded);
      evictions += leavers.size();
      for (auto i = leavers.rbegin(); i != leavers.rend(); ++i)
        loaded.erase(loaded.begin() + static_cast<ptrdiff_t>(*i));
      shared += loaded.size();
      const Footprint taken = std::reduce(loaded.begin(), loaded.end());
      const std::optional<Fit> fit = newcomer(taken);
      ASSERT_TRUE(keeps_up(fit, *alone));
      crowd.expect_room_for(taken + loaded.emplace_back(fit.value().footprint));
    }
  }
  EXPECT_GT(evictions, 5 / kCrowdDivisor);
  EXPECT_GT(shared, 10 / kCrowdDivisor);
}

TEST(Company, NoModelLeavesThatCouldStay) {
  const Fitter needs_6_of_10 = [](const Footprint& taken) {
    return taken.host <= 4 ? std::optional(Fit{}) : std::nullopt;
  };
  const auto leavers = [&](const std::vector<Footprint>& loaded) { return choose_leavers(needs_6_of_10, {}, loaded); };
  EXPECT_THAT(leavers({{1}, {3}}), testing::IsEmpty());
  EXPECT_THAT(leavers({{3}, {3}}), testing::ElementsAre(0));
  EXPECT_THAT(leavers({{1}, {7}, {2}}), testing::ElementsAre(1));
}

}  // namespace
}  // namespace moraine::test::plan_test
