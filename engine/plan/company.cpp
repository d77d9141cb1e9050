#include "engine/plan/company.h"

#include <algorithm>

#include "core/check.h"

namespace moraine {

uint64_t Footprint::vram() const {
  uint64_t all = 0;
  for (const auto& [number, bytes] : gpus) all += bytes;
  return all;
}

Footprint& Footprint::operator+=(const Footprint& other) {
  host += other.host;
  for (const auto& [number, bytes] : other.gpus) gpus[number] += bytes;
  return *this;
}

Footprint& Footprint::operator-=(const Footprint& other) {
  MORAINE_CHECK(host >= other.host, "more RAM is given back than was taken");
  host -= other.host;
  for (const auto& [number, bytes] : other.gpus) {
    MORAINE_CHECK(on_gpu(number) >= bytes, "more of GPU {} is given back than was taken", number);
    gpus[number] -= bytes;
  }
  return *this;
}

bool keeps_up(const std::optional<Fit>& beside, const Fit& alone) {
  constexpr double kSpeedKept = 0.85;
  return beside && beside->speed >= kSpeedKept * alone.speed && beside->context >= alone.context / 2 &&
         (!beside->has_dense_in_ram || alone.has_dense_in_ram) &&
         (!beside->has_experts_on_disk || alone.has_experts_on_disk);
}

std::vector<std::optional<Footprint>> choose_companions(const Fitter& main, std::span<const Fitter> further) {
  const std::optional<Fit> main_alone = main && !further.empty() ? main({}) : std::nullopt;
  std::vector<std::optional<Footprint>> chosen;
  Footprint taken;
  for (const Fitter& fitter : further) {
    const std::optional<Fit> alone = fitter({});
    const std::optional<Fit> fit = alone ? fitter(taken) : std::nullopt;
    const bool stays =
        alone && fit && keeps_up(fit, *alone) && (!main_alone || keeps_up(main(taken + fit->footprint), *main_alone));
    chosen.push_back(stays ? std::optional(fit->footprint) : std::nullopt);
    if (stays) taken += fit->footprint;
  }
  return chosen;
}

// Each in turn stays if it can, from the one that would least like to go.
std::vector<size_t> choose_leavers(const Fitter& newcomer, const Fit& alone, std::span<const Footprint> loaded) {
  Footprint all;
  for (const Footprint& each : loaded) all += each;
  if (loaded.empty() || keeps_up(newcomer(all), alone)) return {};

  std::vector<size_t> leavers;
  Footprint staying;
  for (size_t i = loaded.size(); i-- > 0;) {
    if (keeps_up(newcomer(staying + loaded[i]), alone)) {
      staying += loaded[i];
    } else {
      leavers.push_back(i);
    }
  }
  std::ranges::reverse(leavers);
  return leavers;
}

}  // namespace moraine
