#include "cpu/probe/expert_probe.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>

#include "core/clock.h"
#include "core/pages.h"
#include "cpu/ops/expert_runner.h"

namespace moraine::cpu {

double measure_expert_pace(Team& team, const Kernels& kernels, const ExpertTable& shape, int per_token, uint64_t bytes,
                           std::chrono::microseconds length) {
  const std::chrono::microseconds warm_up = length / 4;
  const auto room = [&](DType type) {
    return round_up<size_t>(bytes_of(type, int64_t{shape.width} * shape.hidden), 32);
  };
  const size_t up_room = shape.activation.has_up() ? room(shape.up_type) : 0;
  const size_t expert = room(shape.gate_type) + up_room + room(shape.down_type);
  const size_t count = std::max<size_t>(bytes / expert, per_token);
  const Buffer weights = allocate_pages(count * expert);
  std::memset(weights.get(), 0, count * expert);  // No kernel's speed depends on the values.

  std::vector<ExpertAddress> addresses(per_token);
  const ExpertTable table{.addresses = addresses.data(),
                          .count = per_token,
                          .width = shape.width,
                          .hidden = shape.hidden,
                          .gate_type = shape.gate_type,
                          .up_type = shape.up_type,
                          .down_type = shape.down_type,
                          .activation = shape.activation};
  std::vector<int32_t> chosen(per_token);
  std::iota(chosen.begin(), chosen.end(), 0);
  std::vector<float> shares(per_token, 1), x(shape.width, 1), out(shape.width);
  ExpertRunner runner(team, kernels,
                      {.rows = 1,
                       .sequences = 1,
                       .input_cols = std::max(shape.width, shape.hidden),
                       .width = shape.width,
                       .experts = per_token,
                       .experts_per_token = per_token,
                       .expert_hidden = shape.hidden});

  std::vector<double> samples;
  size_t next = 0;
  for (const auto start = Clock::now(); samples.size() < 3 || Clock::now() - start < warm_up + length;) {
    for (ExpertAddress& address : addresses) {
      const std::byte* gate = &weights[next++ % count * expert];
      address = {gate, gate + room(shape.gate_type), gate + room(shape.gate_type) + up_room};
    }
    const auto begin = Clock::now();
    runner.run({out.data(), 1, shape.width}, {x.data(), 1, shape.width}, {chosen.data(), shares.data(), per_token},
               table);
    if (begin - start >= warm_up) samples.push_back(seconds_since(begin));
  }
  const auto median = samples.begin() + std::ssize(samples) / 2;
  std::ranges::nth_element(samples, median);
  return *median / static_cast<double>(per_token * expert);
}

}  // namespace moraine::cpu
