#pragma once

#include <chrono>

#include "core/ops/arguments.h"
#include "cpu/kernels.h"
#include "cpu/threads/team.h"

namespace moraine::cpu {

// Times the CPU's experts as in decode, `per_token` at a time, and returns the seconds for each byte of weights. The
// experts have the sizes and types of `shape`, and fill `bytes` of memory, so that the processor's caches help as much
// as they would with the real model. It warms up for a quarter of `length`, which by default outlasts the time for
// which another team's workers keep polling.
double measure_expert_pace(Team& team, const Kernels& kernels, const ExpertTable& shape, int per_token, uint64_t bytes,
                           std::chrono::microseconds length = std::chrono::milliseconds(160));

}  // namespace moraine::cpu
