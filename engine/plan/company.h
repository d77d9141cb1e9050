#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

// How several models share one machine. Each is planned in what the others leave, and since a plan gets slower long
// before it is refused, a model *keeps up* only if it is nearly as good there as it would be alone. These are pure
// functions.
namespace moraine {

// The memory that a model has to itself. What a process needs once, such as the driver's share, is in every plan and in
// no footprint.
struct Footprint {
  uint64_t host = 0;
  std::map<int, uint64_t> gpus;  // by DeviceChoice::number()

  uint64_t on_gpu(int number) const { return gpus.contains(number) ? gpus.at(number) : 0; }
  uint64_t vram() const;
  Footprint& operator+=(const Footprint& other);
  Footprint& operator-=(const Footprint& other);
  friend Footprint operator+(Footprint sum, const Footprint& other) { return sum += other; }
};

// What other models mean for one model's plan.
struct Company {
  // An automatic KV tier in memory that others may want holds so many tokens, unless one full context is needed.
  static constexpr int kModestKvTokens = 32768;

  Footprint taken;
  std::optional<int> most_kv_tokens;  // in each automatic tier in memory
};

// A plan in brief.
struct Fit {
  Footprint footprint;
  double speed = 1;
  int context = 0;
  bool has_dense_in_ram = false;
  bool has_experts_on_disk = false;
  bool falls_back = false;  // an encoder that runs on the CPU for want of VRAM. That still counts as keeping up
};

// Plans one model beside others that take so much. None if it does not fit.
using Fitter = std::function<std::optional<Fit>(const Footprint& taken)>;

bool keeps_up(const std::optional<Fit>& beside, const Fit& alone);

// A model that stays loaded beside the main one.
struct Companion {
  Footprint footprint;
  Footprint avoided;  // VRAM that its plan leaves to the main model
};

// Those of `further`, taken in order, that can be companions. Each goes in the VRAM that the main model would leave, or
// else takes a little of that model's, or else falls back to the CPU. `main` may be empty.
std::vector<std::optional<Companion>> choose_companions(const Fitter& main, std::span<const Fitter> further);

// Which of the `loaded` models must go, so that a newcomer that fits alone keeps up. They are in the order in which
// they would rather go, and none goes that could stay.
std::vector<size_t> choose_leavers(const Fitter& newcomer, const Fit& alone, std::span<const Footprint> loaded);

}  // namespace moraine
