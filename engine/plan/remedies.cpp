#include "engine/plan/remedies.h"

#include <bit>

#include "core/units.h"
#include "engine/plan/placement.h"
#include "io/config/config_file.h"
#include "tiers/disk/disk_store.h"

namespace moraine {
namespace {

using Settings = std::vector<std::string>;

const std::string kAnyContext = "model.context=auto";

class Search {
 public:
  Search(const ModelOutline& model, const Machine& machine, const Config& config)
      : model_(model), machine_(machine), config_(config) {}

  // Tries the least drastic changes first: on each device, the context as it is, then with a disk tier for it, and then
  // an automatic one. The first set of settings that fits is pruned to those that it needs.
  Settings run() const {
    for (const Settings& device : device_changes()) {
      for (const Settings& context : context_changes()) {
        Settings settings = device;
        settings.insert(settings.end(), context.begin(), context.end());
        // Every size is left to the planner at first; those that were not in the way are then taken back.
        for (const char* key : {"cpu.threads", "server.parallel", "gpu.memory", "gpu.layers", "gpu.dense", "kv.disk",
                                "kv.host", "kv.vram", "experts.host", "experts.vram", "experts.mode"}) {
          const auto names = [&](const std::string& setting) { return setting.starts_with(key); };
          if (std::ranges::none_of(settings, names)) settings.push_back(std::string(key) + "=auto");
        }
        if (fits(settings)) return with_longest_context(fewest(std::move(settings)));
      }
    }
    return {};
  }

 private:
  // Settings go through the parser that will read them from the user, so what is checked is what is printed.
  bool fits(const Settings& settings) const {
    try {
      return can_place(model_, machine_, with_settings(config_, settings));
    } catch (const Error&) {
      return false;
    }
  }

  std::vector<Settings> device_changes() const {
    std::vector<Settings> changes = {{}};
    const auto& devices = config_.gpu.devices;
    if (config_.gpu.is_emulated()) {
      const uint64_t gibibytes = model_.dense_bytes / kGiB + 2;
      if (gibibytes * kGiB < machine_.host.memory) changes.push_back({fmt::format("gpu.memory={}GiB", gibibytes)});
    } else if (!machine_.gpus.empty()) {
      // All the cards come before the best one alone, which would leave the others idle.
      if (devices && machine_.gpus.size() > 1) changes.push_back({"gpu.devices=auto"});
      const int best = gpu_order(machine_, with_settings(config_, {"gpu.devices=auto"})).front();
      changes.push_back({fmt::format("gpu.devices={}", best)});
    }
    changes.push_back({"gpu.devices=none"});
    return changes;
  }

  std::vector<Settings> context_changes() const {
    std::vector<Settings> changes = {{}};
    if (config_.model.context && *config_.model.context <= kLongestContext) {
      changes.push_back({disk_setting_for(*config_.model.context, format_for(model_.shape, config_))});
    }
    changes.push_back({kAnyContext});
    return changes;
  }

  // Drops each setting in turn if the rest still fit. The result is minimal in that order, not the smallest possible.
  Settings fewest(Settings settings) const {
    for (size_t i = 0; i < settings.size();) {
      Settings fewer = settings;
      fewer.erase(fewer.begin() + static_cast<ptrdiff_t>(i));
      if (fits(fewer)) {
        settings = std::move(fewer);
      } else {
        ++i;
      }
    }
    return settings;
  }

  // Whoever asked for a long context wants to know how long it can be. Bisection finds the limit, and the answer is a
  // round number a little below it, so that it still fits when free memory has moved.
  Settings with_longest_context(Settings settings) const {
    const auto found = std::ranges::find(settings, kAnyContext);
    if (found == settings.end()) return settings;
    const auto holds = [&](int context) {
      *found = fmt::format("model.context={}", context);
      return fits(settings);
    };
    int longest = 0;
    for (int refused = std::min(config_.model.context.value_or(0), kLongestContext + 1); refused - longest > 1;) {
      const int middle = longest + (refused - longest) / 2;
      (holds(middle) ? longest : refused) = middle;
    }
    const int unit = static_cast<int>(std::bit_floor(static_cast<unsigned>(std::max(longest / 16, 1))));
    const int round = (longest > 4096 ? longest - longest / 50 : longest) / unit * unit;
    if (round == 0 || !holds(round)) *found = kAnyContext;
    return settings;
  }

  const ModelOutline& model_;
  const Machine& machine_;
  const Config& config_;
};

}  // namespace

std::string disk_setting_for(int context, const BlockFormat& format) {
  constexpr int kSpareBlocks = 128;  // for those that a step is writing
  const uint64_t bytes = DiskStore::capacity_for(format.blocks_for(context) + kSpareBlocks, format);
  return bytes < kGiB ? fmt::format("kv.disk={}MiB", ceil_div(bytes, kMiB))
                      : fmt::format("kv.disk={}GiB", ceil_div(bytes, kGiB));
}

std::vector<std::string> find_remedy(const ModelOutline& model, const Machine& machine, const Config& config) {
  return Search(model, machine, config).run();
}

}  // namespace moraine
