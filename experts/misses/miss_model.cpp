#include "experts/misses/miss_model.h"

#include <algorithm>
#include <cmath>

namespace moraine {
namespace {

constexpr double kCopyRate = 6e9;         // bytes a second, for one thread
constexpr double kCopyPasses = 3;         // a ring's passes over RAM: the copy reads and writes, and then PCIe reads
constexpr double kFetchEfficiency = 0.9;  // of a kernel's reads, against the copy engine's
constexpr double kGain = 1.0 / 16;        // of each layer's sample, in an Estimate

double weights_a_byte(const ExpertLayer& layer) {
  return layer.expert_products() / static_cast<double>(layer.expert_bytes());
}

}  // namespace

MissModel::MissModel(const ExpertPaces& paces, const ExpertLayer& typical, bool pinned)
    : paces_(paces),
      send_rate_(pinned ? paces.link : std::min(paces.link, kCopyRate)),
      idle_send_rate_(std::clamp(paces.cpu_bytes / kCopyPasses, send_rate_, paces.link)),
      link_start_(paces.device_start / static_cast<double>(typical.expert_bytes())),
      device_token_(weights_a_byte(typical) / paces.device_products),
      fetch_(1 / (kFetchEfficiency * paces.link)),
      cpu_(1 / paces.cpu_bytes),
      cpu_token_(weights_a_byte(typical) / paces.cpu_products) {}

MissCosts MissModel::costs() const {
  return {.link_start = static_cast<float>(link_start_),
          .link = static_cast<float>(fetch_.value),
          .device_token = static_cast<float>(device_token_),
          .cpu = static_cast<float>(cpu_.value),
          .cpu_token = static_cast<float>(cpu_token_.value)};
}

// What a Load's parts cost. All but `touched` are in seconds.
struct MissModel::Prices {
  double touched;  // the chance that an expert is routed to
  // For one expert that is routed to: computing it on the CPU, computing it on the GPU, and fetching it.
  double cpu, device, fetch;
  // For any one expert: streaming it beside a busy CPU, streaming it beside an idle one, and reading it from disk.
  double send, idle_send, disk;
  // For the layer: its other work, and a round trip of its rows through the mailbox.
  double dense, mail;
};

MissModel::Prices MissModel::price(const Load& load) const {
  const auto bytes = static_cast<double>(load.layer.expert_bytes());
  const double share = static_cast<double>(load.per_token) / load.layer.shape.count;
  const double touched = load.layer.touched_share(load.per_token, load.rows);
  const double tokens = load.rows * share / touched;
  return {.touched = touched,
          .cpu = bytes * (cpu_.value + cpu_token_.value * (tokens - 1)),
          .device = bytes * device_token_ * tokens,
          .fetch = bytes * fetch_.value,
          .send = bytes / send_rate_,
          .idle_send = bytes / idle_send_rate_,
          .disk = bytes * paces_.disk_seconds,
          .dense = load.rows * (paces_.dense_products + load.keys * paces_.key_products) / paces_.device_products,
          .mail = 2.0 * sizeof(float) * load.rows * load.layer.shape.width / paces_.link};
}

// The CPU, the GPU and the disk work in parallel, so the slowest sets the time. The GPU fetches the share of the misses
// at which it and the CPU take equally long over theirs, if staging has room for so many.
double MissModel::dispatched_seconds(const Load& load, int fetchable) const {
  const Prices p = price(load);
  const double misses = load.absent * p.touched;
  const double cached = (load.layer.shape.count - load.absent) * p.touched * p.device;
  const double fetched = std::min<double>(fetchable, misses * p.cpu / (p.cpu + p.fetch + p.device));
  return p.dense +
         std::max({p.mail + (misses - fetched) * p.cpu, cached + fetched * (p.fetch + p.device), misses * p.disk});
}

// Tries every count of streamed experts, with the CPU computing the routed ones among the rest. PCIe, the disk and
// compute overlap, so the slowest sets the time. Streaming all of them leaves the CPU no work and needs no round trip
// of the rows, so it is preferred unless a split is clearly faster.
MissModel::Stream MissModel::best_stream(const Load& load) const {
  const Prices p = price(load);
  const auto stream = [&](int count) {
    const double left = (load.absent - count) * p.touched;
    const double mail = left > 0 ? p.mail : 0;
    const double link = count * (left > 0 ? p.send : p.idle_send) + mail;
    const double device = (load.layer.shape.count * p.touched - left) * p.device;
    return Stream{count, std::max({link, p.dense + std::max(device, mail + left * p.cpu), (count + left) * p.disk})};
  };
  const Stream whole = stream(load.absent);
  Stream best = whole;
  for (int count = 1; count < load.absent; ++count) best = std::ranges::min(best, stream(count), {}, &Stream::seconds);
  return is_clearly_faster(best.seconds, whole.seconds) ? best : whole;
}

uint64_t MissModel::bytes_ahead(const Load& load, int streamed) const {
  const Prices p = price(load);
  const double late = streamed * p.send - load.layer.shape.count * p.touched * p.device;
  return static_cast<uint64_t>(std::clamp(late, 0.0, p.dense) * send_rate_);
}

// One timing cannot give both of the CPU's costs. It updates the one that probably dominates, and takes the other as
// known: the cost of reading an expert if experts had few tokens each, and otherwise the cost of a further token.
void MissModel::observe_cpu(uint64_t expert_bytes, int experts, int uses, double seconds) {
  const double per_byte = seconds / static_cast<double>(expert_bytes);
  if (uses <= 2 * experts) {
    cpu_.observe((per_byte - cpu_token_.value * (uses - experts)) / experts, kGain);
  } else {
    cpu_token_.observe((per_byte - cpu_.value * experts) / (uses - experts), kGain);
  }
}

void MissModel::observe_fetch(uint64_t bytes, double seconds) {
  fetch_.observe(seconds / static_cast<double>(bytes), kGain);
}

void MissModel::relax() {
  for (Estimate* estimate : {&fetch_, &cpu_, &cpu_token_}) estimate->relax();
}

}  // namespace moraine
