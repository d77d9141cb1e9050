#pragma once

#include <span>

#include "core/step_record.h"
#include "engine/speculate/speculation_counts.h"
#include "experts/expert_counts.h"

// Where the time of steps went. Each moment belongs to one *share*: to the processor that computes, or else to what the
// processors wait for. "Link" is PCIe, and "further" GPUs are the secondary ones.
namespace moraine {

enum Share : uint8_t {
  kGpuShare,
  kOverlapShare,
  kCpuExpertShare,
  kCpuDenseShare,
  kFurtherGpuShare,
  kLinkExpertShare,
  kLinkKvShare,
  kLinkStepShare,
  kDiskExpertShare,
  kDiskKvShare,
  kTableShare,
  kHandoffShare,
  kHostShare,
  kShareCount
};

struct ShareInfo {
  const char* key;
  const char* resource;  // that it loads
  const char* label;
};

inline constexpr std::array<ShareInfo, kShareCount> kShares = {{
    {"gpu", "gpu", "GPU compute"},
    {"overlap", "both", "GPU and CPU at once"},
    {"cpu_experts", "cpu", "CPU: experts"},
    {"cpu_dense", "cpu", "CPU: attention and dense layers"},
    {"further_gpus", "gpu", "Further GPUs"},
    {"link_experts", "link", "Link: experts"},
    {"link_kv", "link", "Link: KV"},
    {"link_step", "link", "Link: inputs and results"},
    {"disk_experts", "disk", "Disk: experts"},
    {"disk_kv", "disk", "Disk: KV"},
    {"table", "disk", "Disk or RAM: rows of the lookup table"},
    {"handoff", "waiting", "Waiting: handoff to the CPU"},
    {"host", "waiting", "Waiting: between steps"},
}};

using Shares = std::array<double, kShareCount>;  // seconds

// The time and the traffic of some steps, summed. Times are seconds.
struct Balance {
  uint64_t steps = 0;
  uint64_t tokens = 0;
  double wall = 0;  // by the loop's own clock, and not a sum of the shares
  Shares shares{};
  double attention = 0;  // the part of the device's compute that is attention over paged KV; only while capturing
  double attention_overlap = 0;  // the part of overlap() in which the CPU attends, and computes no experts
  ByTraffic bytes{};
  ExpertCounts experts;
  SpeculationCounts speculation;

  double gpu_busy() const { return shares[kGpuShare] + overlap(); }
  double cpu_busy() const { return shares[kCpuExpertShare] + shares[kCpuDenseShare] + overlap(); }
  double overlap() const { return shares[kOverlapShare]; }
  // The time in which neither the primary GPU nor the CPU computes.
  double wait() const { return std::reduce(shares.begin() + kFurtherGpuShare, shares.end()); }
  double speed() const { return wall > 0 ? static_cast<double>(tokens) / wall : 0; }

  // The bytes that crossed PCIe. Without a GPU, the KV that is counted here was only copied within RAM.
  uint64_t link_bytes() const;
  uint64_t disk_read_bytes() const {
    return bytes[kDiskExpertBytes] + bytes[kStreamedKvBytes] + bytes[kDiskPagingBytes];
  }

  Balance& operator+=(const Balance& more);
};

// Turns the overlapping spans of a StepRecord into a Balance.
class Tally {
 public:
  // `link` is PCIe's rate in bytes a second, and 0 if the CPU runs the model.
  explicit Tally(double link) : link_(link) {}

  // The balance from `begin` to `end`, in nanoseconds of host_time(). A moment that no span covers is in no share.
  // Unless `layers` is empty, the time that falls within each layer is added to it too.
  Balance operator()(const StepRecord& record, int64_t begin, int64_t end, std::span<Shares> layers = {});

 private:
  struct Edge {
    int64_t time;
    int32_t span;
    int32_t change;
  };

  double link_;
  std::vector<Edge> edges_;
};

}  // namespace moraine
