#include <cmath>
#include <fstream>

#include "app/cli/commands.h"
#include "app/cli/process.h"
#include "app/cli/server_client.h"
#include "app/profile/views.h"
#include "app/profile/workload.h"
#include "core/log.h"
#include "io/config/config_file.h"

namespace moraine::cli {
namespace {

namespace fs = std::filesystem;

Json run_locally(const ProfileOptions& options) {
  Engine engine(load(options));
  log::info("profiling");
  return profile::profile_workload(engine, {options.prompt, options.generate},
                                   [](const Generations& generations) { generations.wakeup().wait(); });
}

Json watch_server(const ProfileOptions& options) {
  constexpr long kPatienceSeconds = 3600;  // A large model may have a long prefill to run.
  const Config config = load_config(options.config_file, options.settings);
  const double seconds = options.seconds.value_or(profile::kDefaultSeconds);
  Json request = {{"seconds", seconds}};
  if (options.prompt) request["prompt"] = *options.prompt;
  if (options.generate) request["generate"] = *options.generate;
  ServerClient server(options.url, config.server, kPatienceSeconds + std::lround(seconds));
  log::info("watching {} for {} s", server.origin(), seconds);
  return server.post("/profile", request);
}

// An earlier profile is replaced, but files of these common names may well be something else.
void require_no_strangers(const fs::path& folder) {
  const auto is_earlier_profile = [&] {
    std::ifstream file(folder / "summary.json");
    const Json summary = Json::parse(file, nullptr, false);
    return summary.contains("bottleneck") && summary.contains("advice");
  };
  for (const char* name : {"summary.json", "report.html", "trace.json"}) {
    std::error_code error;
    if (!fs::is_regular_file(folder / name, error) || is_earlier_profile()) continue;
    bad_input("{} is not from a profile, and would be replaced: give another --output",
              quote((folder / name).native()));
  }
}

void write_file(const fs::path& path, std::string_view text) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << text).flush())
    fail(Fault::kInternal, "cannot write {}: {}", quote(path.native()), system_message(errno));
}

}  // namespace

void profile_command(const ProfileOptions& options) {
  if (!options.url.empty() && !options.model.empty()) bad_input("give either MODEL or --url, not both");
  if (options.url.empty() && options.seconds) bad_input("--seconds is for watching a server, and needs --url");
  const fs::path folder = options.output;
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) bad_input("cannot make the folder {}: {}", quote(options.output), error.message());
  require_no_strangers(folder);

  const Json document = options.url.empty() ? run_locally(options) : watch_server(options);
  try {
    print(profile::as_text(document));
    write_file(folder / "summary.json", to_text(document.at("summary"), 2) + "\n");
    write_file(folder / "report.html", profile::as_page(document));
    write_file(folder / "trace.json", profile::as_trace(document));
  } catch (const Json::exception& malformed) {
    fail(Fault::kInternal, "the profile is not of this version of Moraine: {}", quote(malformed.what()));
  }
  print(fmt::format("\nWrote report.html, trace.json and summary.json in {}.\n", quote(options.output)));
}

}  // namespace moraine::cli
