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

std::vector<std::optional<Companion>> choose_companions(const Fitter& main, std::span<const Fitter> further) {
  const std::optional<Fit> main_alone = main && !further.empty() ? main({}) : std::nullopt;
  const Footprint main_vram = main_alone ? Footprint{.gpus = main_alone->footprint.gpus} : Footprint();
  Footprint taken;
  const auto settle = [&](const Fitter& fitter) -> std::optional<Companion> {
    const std::optional<Fit> alone = fitter({});
    if (!alone) return std::nullopt;
    std::optional<Companion> on_cpu;
    for (const Footprint& avoided : {main_vram, Footprint()}) {
      const std::optional<Fit> fit = fitter(taken + avoided);
      if (!fit || !keeps_up(fit, *alone)) continue;
      if (main_alone && !keeps_up(main(taken + fit->footprint), *main_alone)) continue;
      if (!fit->falls_back) return Companion{fit->footprint, avoided};
      on_cpu = {fit->footprint, avoided};
    }
    return on_cpu;
  };
  std::vector<std::optional<Companion>> chosen;
  for (const Fitter& fitter : further) {
    if (const std::optional<Companion>& companion = chosen.emplace_back(settle(fitter))) taken += companion->footprint;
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
