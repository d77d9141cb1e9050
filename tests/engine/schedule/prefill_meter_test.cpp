#include "engine/schedule/prefill_meter.h"

#include <gmock/gmock.h>

namespace moraine::test::prefill_meter_test {
namespace {

TEST(PrefillMeter, ScalesThePlansCostByTheTimeReallyTaken) {
  const PromptCost cost{.per_token = 1e-3, .per_key = 1e-6};
  double now = 0;
  PrefillMeter meter(cost, [&] { return now; });
  const int owner = 0;
  meter.begin_step({{&owner, 1000, 1000, 5000}});
  EXPECT_EQ(meter.prompts().at(0).sentence(), "prompt: 0% of 4000 tokens, about 0:16 left");

  // The machine is three times as slow as was planned, and later tokens cost more than these did.
  now = 3 * cost.seconds(1000, 2000);
  meter.advance(1);
  EXPECT_NEAR(meter.prompts().at(0).seconds_left, 3 * cost.seconds(2000, 5000), 1e-9);
  EXPECT_EQ(meter.prompts().at(0).sentence(), "prompt: 25% of 4000 tokens, 133 tok/s, 0:41 left");

  // The speed is of the steps that have ended, so it does not sag during the next.
  now += 5;
  EXPECT_EQ(meter.prompts().at(0).sentence(), "prompt: 25% of 4000 tokens, 133 tok/s, 0:41 left");
  now -= 5;

  // A pass reports its share, slice by slice.
  meter.begin_step({{&owner, 2000, 3000, 5000}});
  now += 1.5 * cost.seconds(2000, 5000);
  meter.advance(0.5);
  meter.begin_step({{&owner, 2000, 3000, 5000}});
  EXPECT_EQ(meter.prompts().at(0).done, 2500);
  EXPECT_NEAR(meter.prompts().at(0).seconds_left, 1.5 * cost.seconds(2000, 5000), 1e-9);
  meter.advance(1);
  EXPECT_THAT(meter.prompts(), testing::IsEmpty());
}

TEST(PrefillMeter, FollowsOnlyLongPromptsThatAreStillThere) {
  PrefillMeter meter({.per_token = 1e-4}, [] { return 0.0; });
  const std::array<int, 3> owners{};
  meter.begin_step({{&owners[0], 9000, 1, 9001}, {&owners[1], 0, 100, 400}, {&owners[2], 0, 100, 800}});
  meter.advance(1);
  meter.begin_step({{&owners[0], 9001, 1, 9002}});
  meter.advance(1);
  meter.forget(&owners[1]);
  ASSERT_EQ(meter.prompts().size(), 1U);
  EXPECT_EQ(meter.prompts()[0].tokens, 800);
  EXPECT_EQ(meter.prompts()[0].done, 100);
}

}  // namespace
}  // namespace moraine::test::prefill_meter_test
