#include "engine/plan/prediction.h"

#include <cmath>

#include "engine/plan/throughput.h"
#include "experts/vram/gpu_slots.h"

namespace moraine {
namespace {

using Partition = Plan::Partition;

constexpr int kPromptTokens = 512, kLongPrompt = 32768;

constexpr double kBothEfficiency = 0.9;      // of RAM's bandwidth, when the CPU and PCIe read together
constexpr double kSecondarySeconds = 30e-6;  // not measured: a layer's copies to and from secondary GPUs
constexpr double kHandoverSeconds = 40e-6;   // not measured: one GPU is waited for, and the next one's graph launched
constexpr double kGpuStartSeconds = 15e-6;   // not measured: two short kernels
constexpr double kMailboxSeconds = 15e-6;    // not measured: three short kernels, and a round trip through the mailbox
// Not measured: a GPU multiplies a chunk as though it had so many rows more, since a short one cannot fill its cores.
constexpr double kIdleRows = 128;
// Measured at 4 to 8: the same for the CPU, which unpacks each weight once a chunk.
constexpr double kCpuIdleRows = 6;
// Attention multiplies floats, at this many times the cost of a weight's int8 product.
constexpr double kAttentionCost = 2;

// Whether the device is priced as a GPU: a real one, or an emulated one while plans are compared.
bool is_gpu(const Plan& plan) { return plan.choice.kind == DeviceKind::kCuda || plan.imitates_gpu; }

// One of those fixed times, which shrink to what breaks a tie where a GPU is only imitated.
double delay(const Plan& plan, double seconds) { return plan.imitates_gpu ? 1e-5 * seconds : seconds; }

// One step of one sequence.
struct Load {
  int rows = 1;
  double keys = 0;  // that a row attends to, on average
  bool decodes = true;
  bool all_are_outputs = false;
};

// The rows that an MoE layer computes. The model's last feed-forward gets only the row whose logits are wanted.
int rows_in(const ModelOutline& model, const ExpertLayer& layer, const Load& load) {
  return model.shape.ends_with_experts && !load.all_are_outputs && &layer == &model.layers.back() ? 1 : load.rows;
}

// By MoE layer of the partition: the experts that no GPU has, once the KV cache holds `tokens`.
std::vector<int> absent_experts(const ModelOutline& model, const Plan& plan, const Partition& partition,
                                double tokens) {
  const std::span<const ExpertLayer> layers = model.layers_in(partition.layers);
  const ExpertPlacement& experts = partition.experts;
  std::vector<int> absent = experts.held(layers.size());
  for (size_t l = 0; l < layers.size(); ++l) absent[l] = layers[l].shape.count - absent[l];
  const double loans = std::min<double>(tokens / plan.format.tokens() - partition.own_blocks, experts.loans);
  if (loans <= 0) return absent;

  const std::vector<int>& slots = experts.slots.front();
  const double share = loans * static_cast<double>(experts.loan_bytes) / static_cast<double>(slot_bytes(layers, slots));
  double lost = 0;
  for (size_t l = 0; l < layers.size(); ++l) {
    const auto whole = static_cast<int>(lost += share * slots[l]);
    absent[l] = std::min(absent[l] + whole, layers[l].shape.count);
    lost -= whole;
  }
  return absent;
}

// The mean seconds of disk time for each byte of experts, in a step that needs `bytes` of them from the host, while the
// GPUs lack `absent` bytes.
double disk_seconds(const ModelOutline& model, const Machine& machine, const Plan& plan, double bytes, double absent) {
  const std::optional<HostMode> mode = plan.host_mode();
  if (!mode || is_copy(mode)) return 0;
  const uint64_t unread = model.expert_bytes() - plan.experts_in_vram() - plan.experts_on_disk;
  const auto in_ram = static_cast<double>((plan.experts_on_disk > 0 ? unread : plan.host.experts) + plan.paged_experts);
  if (absent <= in_ram) return 0;
  const bool paged = mode == HostMode::kMmap;
  // In a step that reads more than RAM holds, the kernel evicts each expert before its next use.
  const double missed = paged && bytes > in_ram ? 1 : 1 - in_ram / absent;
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

// Without the disk, which a whole step pays for at once.
ExpertPaces expert_paces(const ModelOutline& model, const Machine& machine, const Plan& plan,
                         const Partition& partition) {
  const Throughput host = cpu_throughput(machine.host, plan.threads, Reading::kExperts);
  return {.link = plan.has_gpu() ? plan.choice.gpus[partition.place].link.value : 1,
          .cpu_bytes = host.bytes,
          .cpu_products = host.products,
          .device_products = device_throughput(machine, plan, partition, Reading::kExperts).products,
          .device_start = plan.choice.kind == DeviceKind::kCuda ? kGpuStartSeconds : 0,
          .dense_products = static_cast<double>(model.dense_weights) / model.shape.layers,
          .key_products = kAttentionCost * model.shape.key_products / model.shape.layers};
}

// The time that a layer's misses add to its dense work, when the CPU and PCIe share them as they do in a real step.
double miss_seconds(const ExpertPaces& paces, const ExpertPlacement& experts, const MissModel::Load& load) {
  const bool pinned = experts.host == HostMode::kPinned;
  const MissModel misses(paces, load.layer, pinned);
  const auto piece = static_cast<int>(experts.piece_bytes / load.layer.expert_bytes());
  double seconds = misses.dispatched_seconds(load, pinned ? 2 * piece : 0);
  if (piece > 0 && load.rows > 1) seconds = std::min(seconds, misses.best_stream(load).seconds);
  return seconds - load.rows * paces.dense_products / paces.device_products;
}

struct ExpertTime {
  double seconds = 0;
  double host_bytes = 0;  // that the step reads
  double absent_bytes = 0;
};

// In an MoE layer the hits and the misses are computed at once, so the slower of the two counts.
void add_experts(const ModelOutline& model, const Machine& machine, const Plan& plan, const Partition& partition,
                 const Load& load, ExpertTime& total) {
  const std::span<const ExpertLayer> layers = model.layers_in(partition.layers);
  const Throughput device = device_throughput(machine, plan, partition, Reading::kExperts);
  const Throughput host = cpu_throughput(machine.host, plan.threads, Reading::kExperts);
  const ExpertPaces paces = expert_paces(model, machine, plan, partition);
  const int per_token = model.shape.experts_per_token;
  const auto price = [&](const ExpertLayer& layer, int rows, int absent) {
    const auto expert = static_cast<double>(layer.expert_bytes());
    const double bytes = layer.touched_share(per_token, rows) * layer.shape.count * expert;
    const double products = rows * per_token * layer.expert_products();
    const double share = 1.0 * absent / layer.shape.count;
    // The CPU and PCIe read the same RAM, so its bandwidth bounds them together.
    const double both = std::max(kBothEfficiency * machine.host.bandwidth.value, host.bytes);
    const double missing =
        plan.has_gpu() && absent > 0
            ? std::max(miss_seconds(paces, partition.experts, {layer, rows, per_token, absent}), share * bytes / both)
            : share * host.weight_seconds(bytes, products, rows);
    const double secondary = partition.experts.slots.size() > 1 ? delay(plan, kSecondarySeconds) : 0;
    // A GPU gains no more from a few misses than their dispatch costs it.
    const double computed = is_gpu(plan) && rows == 1 ? 1 : 1 - share;
    return ExpertTime{std::max(missing, computed * device.weight_seconds(bytes, products, rows)) + secondary,
                      share * bytes, absent * expert};
  };

  // Most layers are alike.
  std::vector<std::pair<std::tuple<uint64_t, int, int>, ExpertTime>> known;
  const std::vector<int> absent = absent_experts(model, plan, partition, load.keys);
  for (size_t l = 0; l < layers.size(); ++l) {
    const int rows = rows_in(model, layers[l], load);
    const std::tuple key(layers[l].expert_bytes(), rows, absent[l]);
    auto found = std::ranges::find_if(known, [&](const auto& entry) { return entry.first == key; });
    if (found == known.end()) found = known.emplace(found, key, price(layers[l], rows, absent[l]));
    total.seconds += layers[l].passes * found->second.seconds;
    total.host_bytes += layers[l].passes * found->second.host_bytes;
    total.absent_bytes += found->second.absent_bytes;
  }
}

// The partition's share of the model's attention.
double attention_share(const Plan& plan, const Partition& partition) {
  if (plan.partitions.size() == 1) return 1;
  return static_cast<double>(partition.format.reads().size()) / static_cast<double>(plan.format.reads().size());
}

// The partition's dense layers and attention, which a pass takes a chunk at a time. The CPU spares it `cpu_products`.
double dense_seconds(const ModelOutline& model, const Machine& machine, const Plan& plan, const Partition& partition,
                     const Load& load, double cpu_products) {
  const ModelShape& shape = model.shape;
  const Partition::DenseWork& dense = partition.dense;
  const Throughput device = device_throughput(machine, plan, partition, Reading::kDense);
  const double chunks = std::max(1.0 * load.rows / plan.limits.rows, 1.0);
  const double listed = std::min<double>(load.keys, shape.selecting.listed);
  const double attention =
      (load.keys * shape.key_products + listed * shape.selecting.products) * attention_share(plan, partition);
  const bool uses_cpu = load.decodes && load.rows <= partition.host_weights.cpu_rows;
  const double rows = load.rows + (load.decodes ? 0 : chunks * (is_gpu(plan) ? kIdleRows : kCpuIdleRows));
  double seconds = chunks * partition.layers.layers() / device.layers +
                   device.weight_seconds(chunks * (dense.bytes - dense.feed_forward_bytes - dense.other_bytes),
                                         rows * (dense.products - (uses_cpu ? dense.feed_forward_products : 0)), rows,
                                         load.rows * kAttentionCost * std::max(attention - cpu_products, 0.0));
  if (!plan.has_gpu()) return seconds;

  const double link = link_throughput(machine, plan, partition);
  seconds += chunks * (dense.other_bytes + (uses_cpu ? 0 : dense.feed_forward_bytes)) / link;
  if (uses_cpu) {
    seconds += partition.host_weights.feed_forwards * delay(plan, kMailboxSeconds) +
               cpu_throughput(machine.host, plan.threads, Reading::kDense)
                   .weight_seconds(dense.feed_forward_bytes, load.rows * dense.feed_forward_products, load.rows);
  }
  if (partition.layers.first.layer == 0) return seconds;
  return seconds + delay(plan, kHandoverSeconds) + 2.0 * sizeof(float) * load.rows * shape.residual_width() / link;
}

AttentionPaces attention_paces(const ModelOutline& model, const Machine& machine, const Plan& plan,
                               const Partition& partition) {
  const auto bytes = static_cast<double>(partition.format.shareable_bytes());
  const double products = kAttentionCost * partition.format.shareable_products();
  const double link = link_throughput(machine, plan, partition);
  const double vram = device_throughput(machine, plan, partition, Reading::kDense).seconds(bytes, products);
  const auto is_shareable = [](const KvRead& read) { return read.shareable_products > 0; };
  const double queries_and_results = 2.0 * sizeof(float) * model.shape.heads * model.shape.head_size;
  return {.vram = vram,
          .link = std::max(bytes / link, vram),
          .cpu = cpu_throughput(machine.host, plan.threads, Reading::kDense).seconds(bytes, products),
          .handoff = static_cast<double>(std::ranges::count_if(partition.format.reads(), is_shareable)) *
                     (delay(plan, kMailboxSeconds) + queries_and_results / link)};
}

// Attention over the partition's KV in its tiers, and its dense layers. Whatever memory cannot hold is priced as on
// disk, even where the tiers end before that.
double attention_and_dense_seconds(const ModelOutline& model, const Machine& machine, const Plan& plan,
                                   const Partition& partition, const Load& load) {
  const BlockFormat& format = partition.format;
  const double blocks = load.keys / format.tokens();
  const double in_vram = std::min<double>(blocks, plan.kv.device_blocks());
  const double on_host = std::min<double>(blocks - in_vram, plan.kv.host_blocks);
  const double on_disk = blocks - in_vram - on_host;
  const double device_rate = device_throughput(machine, plan, partition, Reading::kDense).bytes;
  const double host_rate = plan.has_gpu() ? link_throughput(machine, plan, partition) : device_rate;
  const double dense = dense_seconds(model, machine, plan, partition, load, 0);
  // Blocks on disk are streamed whole, since the keys are selected on the device. So are a prompt's, for each chunk.
  const auto streamed = static_cast<double>(format.bytes_streamed());
  const double from_disk = on_disk * streamed / std::min(host_rate, kDiskEfficiency * machine.disk.bandwidth.value);
  if (!load.decodes) {
    const double chunks = std::max(1.0 * load.rows / plan.limits.rows, 1.0);
    return dense + chunks * (from_disk + streamed * (in_vram / device_rate + on_host / host_rate));
  }
  const auto needed = static_cast<double>(format.bytes_needed(std::llround(load.keys)));
  const double reading = from_disk + in_vram * needed / device_rate + on_host * needed / host_rate;
  if (!plan.has_gpu() || format.shareable_bytes() == 0 || on_host < 1 || on_disk > 0) return dense + reading;

  // The CPU's share is balanced to take as long as the GPU's, so it only takes work away. It needs all KV in memory. On
  // a GPU it is not counted on to do better than VRAM would.
  const AttentionPaces paces = attention_paces(model, machine, plan, partition);
  const auto host_blocks = static_cast<int>(on_host);
  const double by_cpu = AttentionShare(paces).choose({1, static_cast<int>(in_vram), host_blocks}, host_blocks);
  const double shared = dense_seconds(model, machine, plan, partition, load, by_cpu * format.shareable_products()) +
                        reading - by_cpu * static_cast<double>(format.shareable_bytes()) / host_rate;
  const double least = is_gpu(plan) ? dense + blocks * needed / device_rate : 0;
  return std::min(dense + reading, paces.handoff + std::max(shared, least));
}

// The partitions take their turns, so a step is the sum of theirs, and of reading experts from disk.
double step_seconds(const ModelOutline& model, const Machine& machine, const Plan& plan, const Load& load) {
  double seconds = table_seconds(model, machine, plan, load.rows);
  ExpertTime experts;
  for (const Partition& partition : plan.partitions) {
    seconds += attention_and_dense_seconds(model, machine, plan, partition, load);
    add_experts(model, machine, plan, partition, load, experts);
  }
  return seconds + experts.seconds +
         experts.host_bytes * disk_seconds(model, machine, plan, experts.host_bytes, experts.absent_bytes);
}

// The prefill of `tokens`. A few of its steps stand for them all.
double prompt_seconds(const ModelOutline& model, const Machine& machine, const Plan& plan, int tokens) {
  constexpr int kSamples = 6;
  const int rows = std::min(tokens, plan.limits.most_rows());
  const int samples = std::min(ceil_div(tokens, rows), kSamples);
  double seconds = 0;
  for (int i = 0; i < samples; ++i) {
    seconds += step_seconds(model, machine, plan, {rows, (i + 0.5) * tokens / samples, /*decodes=*/false});
  }
  return seconds / samples * tokens / rows;
}

Plan::Speeds predict_speeds(const ModelOutline& model, const Machine& machine, const Plan& plan) {
  const int context = plan.kv.context;
  Plan::Speeds speeds{.decode = predict_decode_at(model, machine, plan, std::min(kShortLength, context)),
                      .prompt = std::min(kPromptTokens, context),
                      .long_prompt = std::min(kLongPrompt, context)};
  speeds.prefill = speeds.prompt / prompt_seconds(model, machine, plan, speeds.prompt);
  speeds.first_token_seconds = predict_first_token(model, machine, plan, context);
  const int rows = plan.limits.most_rows();
  const auto token_at = [&](double keys) {
    return step_seconds(model, machine, plan, {rows, keys, /*decodes=*/false}) / rows;
  };
  speeds.prompt_cost = {token_at(0), std::max(token_at(speeds.long_prompt) - token_at(0), 0.0) / speeds.long_prompt};
  for (const int depth : {8192, 32768, 131072}) {
    if (depth < context) speeds.depths.push_back({depth, predict_decode_at(model, machine, plan, depth)});
  }
  speeds.depths.push_back({context, predict_decode_at(model, machine, plan, context)});
  return speeds;
}

}  // namespace

double host_traffic(const ModelOutline& model, const Plan& plan, int tokens) {
  const std::vector<int> held = plan.held_experts();
  double bytes = 0;
  for (int done = 0; done < tokens; done += plan.limits.most_rows()) {
    const Load load{std::min(plan.limits.most_rows(), tokens - done)};
    bytes += static_cast<double>(plan.has_gpu() ? plan.dense_in_ram() : model.dense_bytes_a_step());
    for (const int l : expert_visits(model.layers)) {
      const ExpertLayer& layer = model.layers[l];
      bytes += layer.touched_share(model.shape.experts_per_token, rows_in(model, layer, load)) *
               static_cast<double>((layer.shape.count - held[l]) * layer.expert_bytes());
    }
  }
  return bytes;
}

bool is_link_bound(const ModelOutline& model, const Plan& plan, int tokens) {
  constexpr int kManyTokens = 8;
  const int rows = std::min(tokens, plan.limits.most_rows());
  if (plan.dense_in_ram() > 0 && model.layers.empty()) return rows > 1;
  return plan.streams_experts() && rows * model.shape.experts_per_token >= kManyTokens * model.shape.experts;
}

double device_read_rate(const Machine& machine, const Plan& plan) {
  return device_throughput(machine, plan, plan.partitions.back(), Reading::kDense).bytes;
}

int most_cpu_rows(const Machine& machine, const Plan& plan, const Partition& partition) {
  const Partition::DenseWork& dense = partition.dense;
  const Throughput cpu = cpu_throughput(machine.host, plan.threads, Reading::kDense);
  const double over_link = dense.feed_forward_bytes / link_throughput(machine, plan, partition);
  int rows = plan.limits.sequences;
  while (rows > 0 && cpu.seconds(dense.feed_forward_bytes, rows * dense.feed_forward_products) >= over_link) --rows;
  return rows;
}

double predict_decode_at(const ModelOutline& model, const Machine& machine, const Plan& plan, int64_t length) {
  return 1 / step_seconds(model, machine, plan, {.keys = static_cast<double>(length)});
}

double predict_first_token(const ModelOutline& model, const Machine& machine, const Plan& plan, int context) {
  return prompt_seconds(model, machine, plan, std::min(kLongPrompt, context));
}

void predict(const ModelOutline& model, const Machine& machine, Plan& plan) {
  const auto absent = static_cast<double>(model.expert_bytes() - plan.experts_in_vram());
  for (Partition& partition : plan.partitions) {
    partition.experts.paces = expert_paces(model, machine, plan, partition);
    partition.experts.paces.disk_seconds = disk_seconds(model, machine, plan, 0, absent);
    if (plan.has_gpu()) partition.attention = attention_paces(model, machine, plan, partition);
  }
  plan.predicted = predict_speeds(model, machine, plan);
}

PredictedCosts predict_round(const ModelOutline& model, const Machine& machine, const Plan& plan) {
  PredictedCosts costs;
  for (int rows = 1; rows <= kMostVerifiedRows; ++rows) {
    costs.step[rows] =
        step_seconds(model, machine, plan, {.rows = rows, .keys = kShortLength, .all_are_outputs = true});
  }
  if (!plan.speculation.sizes) return costs;

  const ModelOutline& drafter = *model.drafter;
  const DrafterSizes& sizes = *plan.speculation.sizes;
  Plan of_drafter = plan;
  of_drafter.kv = sizes.kv;
  of_drafter.partitions = {
      {.layers = drafter.shape.all_layers(),
       .format = sizes.format,
       .experts = sizes.experts,
       .dense = {static_cast<double>(drafter.dense_bytes_a_step()), static_cast<double>(drafter.dense_weights)}}};
  of_drafter.experts_on_disk = of_drafter.table_on_disk = 0;
  of_drafter.host.experts = drafter.expert_bytes();
  costs.draft = step_seconds(drafter, machine, of_drafter, {.keys = kShortLength});
  return costs;
}

}  // namespace moraine
