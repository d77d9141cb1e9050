#include "engine/advice/measure_limits.h"

#include <sys/resource.h>

#include "core/units.h"
#include "cpu/probe/expert_probe.h"
#include "engine/advice/advice.h"
#include "engine/advice/hit_curve.h"
#include "engine/advice/verdict.h"
#include "io/probe/disk_probe.h"

namespace moraine {
namespace {

namespace fs = std::filesystem;

std::optional<double> measure_folder(const fs::path& folder) {
  std::error_code error;
  for (fs::recursive_directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    try {
      if (const auto rate = at->is_regular_file() ? measure_read_rate(File(at->path())) : std::nullopt) return rate;
    } catch (const std::exception&) {
      continue;  // Another file may do.
    }
  }
  return std::nullopt;
}

// The read bandwidth of the disk that the profile read most: the KV folder's, or the model's.
std::optional<double> measure_disk(const Profile& profile, Devices& devices, const ModelFiles& files) {
  Balance both = profile.capture.decode.balance;
  both += profile.capture.prefill.balance;
  if (2 * both.bytes[kDiskExpertBytes] < both.disk_read_bytes()) return measure_folder(profile.config.kv.dir);
  devices.learn_disk_rate(files);
  const Rate& rate = devices.machine().disk.bandwidth;
  return rate.source == Rate::Source::kAssumed ? std::nullopt : std::optional(rate.value);
}

double probe_pace(const ModelOutline& model, int threads, const std::string& isa) {
  const uint64_t bytes =
      std::min({model.dense_bytes + model.expert_bytes(), 512 * kMiB, probe_host_limits().available_memory / 4});
  cpu::Team team(threads);
  return cpu::measure_expert_pace(team, cpu::select_kernels(isa), model.typical_matrices(),
                                  std::max(model.shape.experts_per_token, 1), bytes);
}

}  // namespace

uint64_t process_read_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return uint64_t{512} * usage.ru_inblock;
}

void measure_limits(Profile& profile, Devices& devices, const ModelFiles& files,
                    const std::function<double()>& measure_link) {
  profile.limits.ram = devices.sample_host_rate();
  if (profile.plan.has_gpu()) profile.limits.link = measure_link();
  profile.limits.disk = measure_disk(profile, devices, files);

  const ModelOutline& model = profile.model;
  for (size_t l = 0; l < model.layers.size(); ++l) {
    profile.hit_rates.push_back(
        hit_curve(profile.capture.routes[l], model.layers[l].shape.count, model.shape.experts_per_token));
  }
  profile.advice =
      advise(profile, [&](int threads, const std::string& isa) { return probe_pace(model, threads, isa); });
  profile.verdict = find_bottleneck(profile);
}

}  // namespace moraine
