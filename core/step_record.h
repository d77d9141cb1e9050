#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/clock.h"

// What happened in one turn of the engine's loop: who did what when, and how many bytes crossed each bus.
namespace moraine {

// Each activity's enumerator, and its label on a timeline. "Only in detail" refers to Recorder::detailed().
#define MORAINE_ACTIVITIES(X)                                                         \
  X(Device, "model")        /* from a step's first op to its last, stalls included */ \
  X(Layer, "layer")         /* one layer, stalls included; only in detail */          \
  X(Attention, "attention") /* over paged KV, wherever it is; only in detail */       \
  X(CpuExperts, "experts")                                                            \
  X(CpuAttention, "attention over KV in RAM")                                         \
  X(AwaitHost, "waiting for the host")                                                \
  X(FurtherGpus, "waiting for further GPUs")                                          \
  X(Fetch, "fetching experts")                                                        \
  X(AwaitLink, "waiting for streamed experts")                                        \
  X(Upload, "uploading experts") /* beside the device's work; only in detail */       \
  X(KvCopy, "copying KV")                                                             \
  X(ExpertDisk, "reading experts")                                                    \
  X(Table, "looking up table rows")                                                   \
  X(KvDisk, "reading or writing KV")                                                  \
  X(Draft, "drafting")                                                                \
  X(Schedule, "scheduling")                                                           \
  X(Launch, "running the step") /* as the loop's thread sees it */                    \
  X(Deliver, "sampling, and sending tokens")

enum class Activity : uint8_t {
#define MORAINE_ROW(Name, text) k##Name,
  MORAINE_ACTIVITIES(MORAINE_ROW)
#undef MORAINE_ROW
};

inline constexpr std::array kActivityNames = {
#define MORAINE_ROW(Name, text) text,
    MORAINE_ACTIVITIES(MORAINE_ROW)
#undef MORAINE_ROW
};

constexpr const char* name(Activity activity) { return kActivityNames[static_cast<size_t>(activity)]; }

struct Span {
  static constexpr int kNoLayer = -1;

  Activity activity = Activity::kDevice;
  bool stalls = false;  // the device computes nothing meanwhile
  int layer = kNoLayer;
  int64_t begin = 0;  // begin and end are in nanoseconds; see host_time()
  int64_t end = 0;
};

// The kinds of bytes that a step moves. "Link" stands for PCIe.
enum Traffic : uint8_t {
  kCpuExpertBytes,   // expert weights that the CPU read from RAM
  kLinkExpertBytes,  // experts fetched, streamed, or uploaded to the primary GPU's cache
  kDiskExpertBytes,  // experts read from the model's files
  kPrimaryKvBytes,   // KV that attention read from the primary tier
  kInPlaceKvBytes,   // KV that attention read from host RAM over PCIe, with no copy
  kCpuKvBytes,       // KV in host RAM that the CPU attended to, beside a GPU
  kStagedKvBytes,    // KV that was copied from host RAM for attention
  kStreamedKvBytes,  // KV that was read from disk for attention
  kLinkPagingBytes,  // KV blocks that changed tiers over PCIe
  kDiskPagingBytes,  // KV blocks read from the disk tier
  kDiskSavingBytes,  // KV blocks written to the disk tier
  kStepBytes,        // a step's inputs, tables and results, over PCIe
  kTrafficCount
};
using ByTraffic = std::array<uint64_t, kTrafficCount>;

struct StepRecord {
  std::vector<Span> spans;
  ByTraffic bytes{};
};

}  // namespace moraine
