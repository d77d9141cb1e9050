#include "cpu/threads/mailbox_server.h"

#include <gmock/gmock.h>

#include "core/error.h"
#include "cpu/cpu_backend.h"

namespace moraine::test::mailbox_server_test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// A step that fails early ends without having begun, and its own error is the one to report.
TEST(MailboxServer, BlamesTheCpuOnlyInTheStepThatTheDeviceAbandoned) {
  cpu::Team team(1);
  const auto backend = cpu::make_backend(team, cpu::select_kernels("portable"));
  MailboxServer server(*backend, team, {.rows = 1, .width = 8}, {0}, [](auto&&...) {});
  server.end();
  EXPECT_FALSE(server.abandoned());

  server.begin(7);
  server.mailbox().control->abandoned = 7;
  server.end();
  EXPECT_TRUE(server.abandoned());
  server.end();
  EXPECT_FALSE(server.abandoned());
}

TEST(MailboxServer, TheHostDoesNotWaitForAPostThatWillNeverCome) {
  cpu::Team team(1);
  const auto backend = cpu::make_backend(team, cpu::select_kernels("portable"));
  MailboxServer server(*backend, team, {.rows = 1, .width = 8}, {0}, [](auto&&...) {});
  server.begin(7);
  EXPECT_THAT([&] { server.await(0); }, ThrowsMessage<Error>(HasSubstr("without posting")));
  server.end();
}

}  // namespace
}  // namespace moraine::test::mailbox_server_test
