#include <algorithm>
#include <ctime>

#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "app/cli/server_client.h"
#include "app/cli/table.h"
#include "core/units.h"
#include "io/config/config_file.h"

namespace moraine::cli {
namespace {

// As it is if it is fit to print, and otherwise in quotes and escaped.
std::string printable(const std::string& text) {
  std::string quoted = quote(text);
  return quoted == "'" + text + "'" ? text : quoted;
}

// `expiry` is in RFC 3339. A model that is never unloaded has one in the far future.
std::string describe_expiry(const std::string& expiry) {
  constexpr std::time_t kMinute = 60, kHour = 60 * kMinute, kYear = kHour * 24 * 365;
  std::tm utc{};
  const char* zone = strptime(expiry.c_str(), "%Y-%m-%dT%H:%M:%S", &utc);
  if (zone == nullptr || !expiry.ends_with('Z')) return printable(expiry);
  const std::time_t seconds = std::max<std::time_t>(timegm(&utc) - std::time(nullptr), 0);
  if (seconds > kYear) return "forever";
  if (seconds >= 2 * kHour) return format_count(seconds / kHour, "hour") + " from now";
  return (seconds >= kMinute ? format_count(seconds / kMinute, "minute") : format_count(seconds, "second")) +
         " from now";
}

}  // namespace

void ps_command(const PsOptions& options) {
  constexpr long kPatienceSeconds = 30;
  ServerClient server(options.url, load_config(options.config_file, options.settings).server, kPatienceSeconds);
  const Json reply = server.get("/api/ps");
  if (options.json) return print(to_text(reply, 2) + "\n");
  std::vector<TableRow> rows{{"NAME", "SIZE", "IN VRAM", "CONTEXT", "UNTIL"}};
  for (const Json& model : list_at(reply, "/models")) {
    const auto count = [&](const char* pointer) { return static_cast<uint64_t>(number_at(model, pointer)); };
    rows.push_back({printable(text_at(model, "/name")), format_bytes(count("/size")), format_bytes(count("/size_vram")),
                    std::to_string(count("/context_length")), describe_expiry(text_at(model, "/expires_at"))});
  }
  print(as_columns(rows));
}

}  // namespace moraine::cli
