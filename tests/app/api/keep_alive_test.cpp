#include "app/api/keep_alive.h"

#include <gtest/gtest.h>

namespace moraine::api {
namespace {

TEST(KeepAlive, TakesGosDurationsAndBareSeconds) {
  EXPECT_EQ(parse_duration("1h30m"), 5400);
  EXPECT_EQ(parse_duration("1.5s500ms"), 2);
  EXPECT_EQ(parse_duration("-1m"), -60);
  EXPECT_EQ(parse_duration("300"), 300);
  for (const char* text : {"", "-", "m", "5d", "1h30", "1..2s", "5 m", "1e3", "--1s", "nan"}) {
    EXPECT_EQ(parse_duration(text), std::nullopt) << text;
  }
}

TEST(KeepAlive, IsForEverBelowZeroAndBeyondACentury) {
  for (const Json& value : {Json(-1), Json("-1s"), Json(1e300), Json("9999999999h")}) {
    EXPECT_EQ(read_keep_alive(Field(value)), serving::kForever) << value;
  }
}

}  // namespace
}  // namespace moraine::api
