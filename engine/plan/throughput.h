#pragma once

#include <cmath>

#include "engine/plan/plan.h"

// What the speed model takes each processor and each bus to do.
namespace moraine {

// The share of a bus that real work gets. Page faults read a file in small pieces, with few in flight.
inline constexpr double kMemoryEfficiency = 0.8, kLinkEfficiency = 0.8, kDiskEfficiency = 0.8, kFaultEfficiency = 0.5;

// What one processor does in a second.
struct Throughput {
  double bytes = 0;          // of weights read
  double products = 0;       // multiply-adds, where a weight serves many tokens
  double layers = 0;         // that it would pass through if they were empty: launches and barriers
  bool is_measured = false;  // `bytes` is of decode, and so has paid for one row's multiply-adds

  // A roofline with a rounded corner: reading memory and multiplying overlap, though never fully.
  double seconds(double read, double multiplied) const { return std::hypot(read / bytes, multiplied / products); }
  // For weights that each serve `rows` tokens, at `multiplied` in all. `others` are further multiply-adds.
  double weight_seconds(double read, double multiplied, double rows, double others = 0) const {
    return seconds(read, (is_measured ? multiplied * std::max(1 - 1 / rows, 0.0) : multiplied) + others);
  }
};

// Which of a model's weights are read. Their types and shapes differ, and so may the CPU's speed.
enum class Reading { kExperts, kDense };

Throughput cpu_throughput(const Machine::Host& host, int threads, Reading reading);
// Of the device that runs the partition.
Throughput device_throughput(const Machine& machine, const Plan& plan, const Plan::Partition& partition,
                             Reading reading);

// Bytes a second that work gets of the partition's PCIe link, which can be no faster than the RAM behind it.
double link_throughput(const Machine& machine, const Plan& plan, const Plan::Partition& partition);

}  // namespace moraine
