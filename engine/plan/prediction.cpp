#include "engine/plan/prediction.h"

#include <cmath>

namespace moraine {
namespace {

constexpr int kPromptTokens = 512;
constexpr int kShortLength = 128;

// The share of a bus that real work gets. Page faults read a file in small pieces, with few in flight.
constexpr double kHostEfficiency = 0.8, kLinkEfficiency = 0.8, kDiskEfficiency = 0.8, kFaultEfficiency = 0.5;
constexpr double kBothEfficiency = 0.9;      // of RAM's bandwidth, when the CPU and PCIe read together
constexpr double kSecondarySeconds = 30e-6;  // not measured: a layer's copies to and from secondary GPUs
constexpr double kGpuStartSeconds = 15e-6;   // not measured: two short kernels
constexpr double kHandoffSeconds = 15e-6;    // not measured: three short kernels, and a round trip through the mailbox
// Attention multiplies floats, at this many times the cost of a weight's int8 product.
constexpr double kAttentionCost = 2;

// What one processor does in a second.
struct Throughput {
  double bytes;     // of weights read
  double products;  // multiply-adds, where a weight serves many tokens
  double layers;    // that it would pass through if they were empty: launches and barriers

  // A roofline with a rounded corner: reading memory and multiplying overlap, though never fully.
  double seconds(double read, double multiplied) const { return std::hypot(read / bytes, multiplied / products); }
};

// Not measured: a large GeForce or a mid-range data-centre card, from what other engines reach.
constexpr Throughput kGpuThroughput{800e9, 25e12, 20e3};

// Measured at 3.5 GHz. AMX's figure has its gain over AVX-512 in a whole prefill, which is less than its kernel's gain.
Throughput core_throughput(std::string_view isa) {
  if (isa == "amx") return {16e9, 155e9};
  if (isa == "avx512") return {16e9, 110e9};
  return isa == "avx2" ? Throughput{14e9, 70e9} : Throughput{1e9, 4e9};
}

Throughput cpu_throughput(const Machine::Host& host, int threads) {
  const Throughput core = core_throughput(host.isa);
  const int cores = std::min(threads, host.cores);
  return {std::min(cores * core.bytes, kHostEfficiency * host.bandwidth.value), cores * core.products, 50e3};
}

Throughput device_throughput(const Machine& machine, const Plan& plan) {
  if (plan.choice.kind == DeviceKind::kCuda) return kGpuThroughput;
  return cpu_throughput(machine.host, plan.device ? 1 : plan.threads);
}

// One layer's routed experts in a step of `rows` tokens.
struct ExpertWork {
  double bytes;
  double products;
  double absent;  // the share of both that falls to the host
};

// The rows that an MoE layer computes. The model's last feed-forward gets only the row whose logits are wanted.
int rows_in(const ModelOutline& model, size_t layer, int rows) {
  return model.shape.ends_with_experts && layer + 1 == model.layers.size() ? 1 : rows;
}

int absent_from(const ModelOutline& model, const Plan& plan, size_t layer) {
  int absent = model.layers[layer].shape.count;
  for (const std::vector<int>& slots : plan.experts.slots) absent -= slots[layer];
  return absent;
}

ExpertWork expert_work(const ModelOutline& model, const Plan& plan, size_t index, int rows) {
  const ModelShape& shape = model.shape;
  const ExpertLayer& layer = model.layers[index];
  rows = rows_in(model, index, rows);
  const double count = layer.shape.count;
  const double touched = layer.touched_share(shape.experts_per_token, rows);
  return {touched * count * static_cast<double>(layer.expert_bytes()),
          rows * shape.experts_per_token * layer.expert_products(), absent_from(model, plan, index) / count};
}

// The time that a layer's misses add to its dense work, when the CPU and PCIe share them as they do in a real step.
double shared_seconds(const ModelOutline& model, const Plan& plan, ExpertPaces paces, size_t index, int rows) {
  const ExpertLayer& layer = model.layers[index];
  const bool pinned = plan.experts.host == HostMode::kPinned;
  paces.disk_seconds = 0;
  const MissModel misses(paces, layer, pinned);
  const MissModel::Load load{layer, rows, model.shape.experts_per_token, absent_from(model, plan, index)};
  const auto piece = static_cast<int>(plan.experts.piece_bytes / layer.expert_bytes());
  double seconds = misses.dispatched_seconds(load, pinned ? 2 * piece : 0);
  if (piece > 0 && rows > 1) seconds = std::min(seconds, misses.best_stream(load).seconds);
  return seconds - rows * paces.dense_products / paces.device_products;
}

// The mean seconds of disk time for each byte of experts, in a step that needs `bytes` of them from the host.
double disk_seconds(const Machine& machine, const Plan& plan, double bytes) {
  if (plan.experts_on_disk == 0) return 0;
  const auto in_ram = static_cast<double>(plan.host.experts);
  const auto on_disk = static_cast<double>(plan.experts_on_disk);
  const bool paged = plan.experts.host == HostMode::kMmap;
  // In a step that reads more than RAM holds, the kernel evicts each expert before its next use.
  const double missed = paged && bytes > in_ram ? 1 : on_disk / (on_disk + in_ram);
  return missed / ((paged ? kFaultEfficiency : kDiskEfficiency) * machine.disk.bandwidth.value);
}

// The time to read a step's rows of a table that is left in its file, as if none were in the page cache. A prompt's
// later chunks are read ahead, but the first is not.
double table_seconds(const ModelOutline& model, const Machine& machine, const Plan& plan, int rows) {
  constexpr double kLatency = 100e-6;  // not measured: an NVMe drive's
  constexpr double kPageBytes = 4096, kSmallReadEfficiency = 0.25;
  if (plan.table_on_disk == 0) return 0;
  const HostTable& table = model.shape.table;
  const double bytes = 1.0 * rows * table.rows_per_token() * (kPageBytes + static_cast<double>(table.row_bytes()));
  return kLatency * static_cast<double>(table.lookups.size()) +
         bytes / (kSmallReadEfficiency * machine.disk.bandwidth.value);
}

// The time of a step of `rows` tokens that each attend to `keys` keys, without the time to read that KV. It is the sum
// of the dense work on the device, of each MoE layer, and of reading experts from disk. In an MoE layer the hits and
// the misses are computed at once, so the slower of the two counts.
double step_seconds(const ModelOutline& model, const Machine& machine, const Plan& plan, int rows, double keys) {
  const ModelShape& shape = model.shape;
  const Throughput device = device_throughput(machine, plan);
  const Throughput host = cpu_throughput(machine.host, plan.threads);
  const auto layers = static_cast<double>(shape.layers);
  const double listed = std::min<double>(keys, shape.selecting.listed);
  const double attention = kAttentionCost * (keys * shape.key_products + listed * shape.selecting.products);
  double seconds =
      layers / device.layers + device.seconds(static_cast<double>(model.dense_bytes_a_step()),
                                              rows * (static_cast<double>(model.dense_weights) + attention));
  const ExpertPaces paces = expert_paces(model, machine, plan);
  double host_bytes = 0;
  for (const int l : expert_visits(model.layers)) {
    const auto [bytes, products, absent] = expert_work(model, plan, l, rows);
    // The CPU and PCIe read the same RAM, so its bandwidth bounds them together.
    const double missing = plan.device && absent > 0
                               ? std::max(shared_seconds(model, plan, paces, l, rows_in(model, l, rows)),
                                          absent * bytes / (kBothEfficiency * machine.host.bandwidth.value))
                               : absent * host.seconds(bytes, products);
    seconds += std::max(missing, (1 - absent) * device.seconds(bytes, products));
    if (plan.experts.slots.size() > 1) seconds += kSecondarySeconds;
    host_bytes += absent * bytes;
  }
  return seconds + host_bytes * disk_seconds(machine, plan, host_bytes) + table_seconds(model, machine, plan, rows);
}

}  // namespace

double host_traffic(const ModelOutline& model, const Plan& plan, int tokens) {
  double bytes = 0;
  for (int done = 0; done < tokens; done += plan.limits.most_rows()) {
    if (!plan.device) bytes += static_cast<double>(model.dense_bytes_a_step());
    for (const int l : expert_visits(model.layers)) {
      const ExpertWork work = expert_work(model, plan, l, std::min(plan.limits.most_rows(), tokens - done));
      bytes += work.absent * work.bytes;
    }
  }
  return bytes;
}

bool is_link_bound(const ModelOutline& model, const Plan& plan, int tokens) {
  constexpr int kManyTokens = 8;
  const int rows = std::min(tokens, plan.limits.most_rows());
  return plan.experts.piece_bytes > 0 && rows * model.shape.experts_per_token >= kManyTokens * model.shape.experts;
}

double device_read_rate(const Machine& machine, const Plan& plan) { return device_throughput(machine, plan).bytes; }

ExpertPaces expert_paces(const ModelOutline& model, const Machine& machine, const Plan& plan) {
  const Throughput host = cpu_throughput(machine.host, plan.threads);
  return {.link = plan.device ? plan.choice.gpus.front().link.value : 1,
          .cpu_bytes = host.bytes,
          .cpu_products = host.products,
          .device_products = device_throughput(machine, plan).products,
          .device_start = plan.choice.kind == DeviceKind::kCuda ? kGpuStartSeconds : 0,
          .disk_seconds = disk_seconds(machine, plan, 0),
          .dense_products = static_cast<double>(model.dense_weights) / model.shape.layers,
          .key_products = kAttentionCost * model.shape.key_products / model.shape.layers};
}

AttentionPaces attention_paces(const ModelOutline& model, const Machine& machine, const Plan& plan) {
  const auto bytes = static_cast<double>(plan.format.shareable_bytes());
  const double products = kAttentionCost * plan.format.shareable_products();
  const double link = kLinkEfficiency * plan.choice.gpus.front().link.value;
  const double vram = device_throughput(machine, plan).seconds(bytes, products);
  const auto is_shareable = [](const KvRead& read) { return read.shareable_products > 0; };
  const double queries_and_results = 2.0 * sizeof(float) * model.shape.heads * model.shape.head_size;
  return {.vram = vram,
          .link = std::max(bytes / link, vram),
          .cpu = cpu_throughput(machine.host, plan.threads).seconds(bytes, products),
          .handoff = static_cast<double>(std::ranges::count_if(plan.format.reads(), is_shareable)) *
                     (kHandoffSeconds + queries_and_results / link)};
}

double predict_decode_at(const ModelOutline& model, const Machine& machine, const Plan& plan, int64_t length) {
  const auto block_bytes = static_cast<double>(plan.format.bytes());
  const double share_read = static_cast<double>(plan.format.bytes_needed(length)) / block_bytes;
  const double share_streamed = static_cast<double>(plan.format.bytes_streamed()) / block_bytes;
  const auto take = [&](int blocks) {
    const int64_t tokens = std::min(length, int64_t{blocks} * plan.format.tokens());
    length -= tokens;
    return static_cast<double>(tokens * plan.kv_bytes_per_token());
  };
  const double device_rate = device_read_rate(machine, plan);
  const double host_rate = plan.device ? kLinkEfficiency * plan.choice.gpus.front().link.value : device_rate;
  const auto keys = static_cast<double>(length);
  const double in_vram = take(plan.kv.device_blocks());
  const double on_host = take(plan.kv.host_blocks);

  // The CPU's share is balanced to take as long as the GPU's, so it only takes work away. It needs all KV in memory.
  double by_cpu = 0;  // in blocks
  double seconds = 0;
  if (plan.device && plan.format.shareable_bytes() > 0 && on_host > 0 && length == 0) {
    const AttentionPaces paces = attention_paces(model, machine, plan);
    const auto host_blocks = static_cast<int>(on_host / block_bytes);
    by_cpu = AttentionShare(paces).choose({1, static_cast<int>(in_vram / block_bytes), host_blocks}, host_blocks);
    if (by_cpu > 0) seconds += paces.handoff;
  }
  const double shared_products = by_cpu * plan.format.shareable_products();
  seconds +=
      step_seconds(model, machine, plan, 1, by_cpu > 0 ? keys - shared_products / model.shape.key_products : keys);
  seconds += share_read * in_vram / device_rate;
  seconds += (share_read * on_host - by_cpu * static_cast<double>(plan.format.shareable_bytes())) / host_rate;
  // Blocks on disk are streamed whole, since the keys are selected on the device.
  seconds +=
      share_streamed * take(plan.kv.disk_blocks) / std::min(host_rate, kDiskEfficiency * machine.disk.bandwidth.value);
  return 1 / seconds;
}

Plan::Speeds predict_speeds(const ModelOutline& model, const Machine& machine, const Plan& plan) {
  const int prompt = std::min(kPromptTokens, plan.kv.context);
  double seconds = 0;
  for (int done = 0; done < prompt; done += plan.limits.most_rows()) {
    const int rows = std::min(plan.limits.most_rows(), prompt - done);
    seconds += step_seconds(model, machine, plan, rows, done + rows / 2.0);
  }
  return {predict_decode_at(model, machine, plan, std::min(kShortLength, plan.kv.context)), prompt / seconds, prompt};
}

void predict(const ModelOutline& model, const Machine& machine, Plan& plan) {
  plan.experts.paces = expert_paces(model, machine, plan);
  if (plan.device) plan.attention = attention_paces(model, machine, plan);
  plan.predicted = predict_speeds(model, machine, plan);
}

PredictedCosts predict_round(const ModelOutline& model, const Machine& machine, const Plan& plan) {
  ModelOutline trunk = model;
  trunk.shape.ends_with_experts = false;  // Every row is an output.
  PredictedCosts costs;
  for (int rows = 1; rows <= kMostVerifiedRows; ++rows)
    costs.step[rows] = step_seconds(trunk, machine, plan, rows, kShortLength);
  if (!plan.speculation.sizes) return costs;
  Plan of_drafter = plan;
  of_drafter.experts = plan.speculation.sizes->experts;
  of_drafter.experts_on_disk = of_drafter.table_on_disk = 0;
  costs.draft = step_seconds(*model.drafter, machine, of_drafter, 1, kShortLength);
  return costs;
}

}  // namespace moraine
