#pragma once

#include "core/error.h"
#include "engine/models/host_weights.h"
#include "engine/plan/machine.h"
#include "engine/plan/model_outline.h"
#include "engine/schedule/prompt_progress.h"
#include "engine/speculate/drafter_sizes.h"
#include "engine/speculate/round_costs.h"
#include "engine/speculate/speculation_counts.h"
#include "experts/routed_experts.h"
#include "tiers/attention_share.h"
#include "tiers/format/kv_sizes.h"

// The memory plan: what goes in VRAM, in RAM and on disk, decided before any weight is read.
//
// make_plan() is a pure function of the model's headers (ModelOutline), the machine (Machine) and the settings. So
// `moraine plan` can answer for a machine that is only described, and `serve` loads exactly what `plan` showed. Loading
// takes all of a plan's device memory at the start, and nothing allocates there afterwards.
//
// Each memory has a Budget of six parts: *dense* weights (all but the routed experts), routed *experts*, the *KV*
// cache, *scratch*, perhaps a *drafter* model with all that it needs, and in RAM perhaps a *table* (HostTable).
//
// placement.cpp searches: layouts.cpp lists the ways to use the machine, sizing.cpp gives one of them its sizes, and
// prediction.cpp prices the result. scratch.cpp asks each component what it will take, drafting.cpp chooses the
// drafter, and remedies.cpp finds settings that fit when these do not.
namespace moraine {

struct Plan {
  // Bytes of one memory.
  struct Budget {
    uint64_t capacity = 0;
    uint64_t dense = 0;
    uint64_t scratch = 0;  // working memory, tables, indexes, and what the program and the driver take
    uint64_t kv = 0;
    uint64_t experts = 0;
    uint64_t table = 0;
    uint64_t drafter = 0;

    uint64_t used() const { return dense + scratch + kv + experts + table + drafter; }
    uint64_t left() const { return capacity - std::min(capacity, used()); }
  };
  // A run of layers on one device. See partition_runner.h.
  struct Partition {
    // What a decode step does with its dense weights. The first two are of all of them, wherever they are.
    struct DenseWork {
      double bytes = 0;
      double products = 0;
      double feed_forward_bytes = 0;  // in RAM, as the next two are
      double feed_forward_products = 0;
      double other_bytes = 0;
    };

    int place = 0;  // of its GPU
    LayerRun layers;
    BlockFormat format;  // with the reads of its layers
    KvPortion portion;
    int own_blocks = 0;  // of the VRAM tier. It borrows the memory of the others: see ExpertPlacement::loans
    ExpertPlacement experts;
    RoutedExperts::LayerSums expert_sums;
    AttentionPaces attention;
    DenseWork dense;
    HostWeights::Sizes host_weights;

    bool has_host_weights() const { return dense.feed_forward_bytes + dense.other_bytes > 0; }
  };

  // For one sequence. Speeds are tokens a second.
  struct Speeds {
    struct AtDepth {
      int tokens = 0;
      double decode = 0;
    };

    double decode = 0;   // near the start of the context
    double prefill = 0;  // of a prompt of `prompt` tokens
    int prompt = 0;
    std::vector<AtDepth> depths;
    int long_prompt = 0;
    double first_token_seconds = 0;  // after a new prompt of `long_prompt` tokens
    PromptCost prompt_cost;
    // See overall_speed.h for these.
    double mean_decode = 0;     // over the context that a user will reach
    double overall = 0;         // what the search makes the most of
    double fastest_decode = 0;  // the highest Merit::decode of any plan for this machine
    double decode_kept = 1;     // this plan's share of that
  };

  struct Speculation {
    static constexpr double kUsualAcceptance = 0.8;

    DrafterKind drafter = DrafterKind::kOff;
    int most_drafts = 0;
    std::optional<HostMode> experts_on_host;  // how a drafter model's routed experts are held, unless in VRAM
    std::optional<DrafterSizes> sizes;        // of a drafter model
    PredictedCosts costs;
    // The best number of drafts at kUsualAcceptance, or the fixed one, and the tokens a second with so many.
    int drafts = 0;
    double decode = 0;

    bool has_model() const { return drafter == DrafterKind::kMtp || drafter == DrafterKind::kModel; }
  };

  BlockFormat format;
  DeviceChoice choice;
  int threads = 1;
  OpLimits limits;  // `rows` is the prefill chunk
  KvSizes kv;
  // In the order in which they run. Of n, the first is on the GPU at place n - 1, and the last on the primary GPU. Any
  // further GPU is *secondary*: it caches and computes experts of the last partition.
  std::vector<Partition> partitions;
  std::vector<bool> pieces_in_ram;  // by DensePiece, beside a GPU
  bool experts_go_first = false;    // some of those have left their VRAM to experts: see Appetite::dense_share
  Speculation speculation;
  std::vector<Budget> gpus;  // by place, as they are while the KV cache has borrowed nothing
  Budget host;
  Budget disk;                      // `kv` is the disk tier's capacity, its index included
  uint64_t experts_on_disk = 0;     // left in the model's files, which `disk` does not count
  uint64_t paged_experts = 0;       // left there too, but kept by the page cache in the RAM that `host` leaves
  uint64_t table_on_disk = 0;       // the HostTable, if that too is left there
  uint64_t pin_allowance = 0;       // the pinned RAM for whose page tables each GPU's `scratch` has room
  int index_allowance = 0;          // the blocks on disk for whose index the host's `scratch` has room, at the least
  uint64_t spare_for_requests = 0;  // of the host's `scratch`: RAM that nothing else wanted
  // Set while the search runs on emulated devices. They are slower than the CPU, and are planned for as the GPUs that
  // they stand for: many times as fast, and with no cost of launching or of waiting.
  bool imitates_gpu = false;
  Speeds predicted;
  // The primary GPU in the plan that was best overall, if that was passed over for its decode.
  std::optional<Budget> passed_over;
  std::vector<std::string> warnings;  // what the user may not expect
  std::vector<std::string> notes;

  template <class... Args>
  void warn(fmt::format_string<Args...> text, Args&&... args) {
    warnings.push_back(fmt::format(text, std::forward<Args>(args)...));
  }
  template <class... Args>
  void note(fmt::format_string<Args...> text, Args&&... args) {
    notes.push_back(fmt::format(text, std::forward<Args>(args)...));
  }

  bool has_gpu() const { return !gpus.empty(); }
  // The places of the GPUs that run layers or hold experts.
  std::vector<int> gpus_in_use() const;
  std::vector<int> secondary_gpus() const;
  uint64_t experts_in_vram() const;
  // By MoE layer: how many of its experts the GPUs have room for.
  std::vector<int> held_experts() const;
  // How the host holds experts; none if the GPUs always hold them all.
  std::optional<HostMode> host_mode() const;
  bool streams_experts() const;
  // The longest sequence whose KV does not spill.
  int64_t primary_tokens() const { return int64_t{kv.primary_blocks()} * format.tokens(); }
  // The dense weights in RAM that steps read in full, which leaves out an embedding table.
  uint64_t dense_in_ram() const;
  // The VRAM on a GPU that goes from the expert cache to KV as sequences grow.
  uint64_t lendable(int place) const;
  // Whether a sequence that fills the context has all its weights and its KV in the memory of the device that runs it.
  bool holds_everything() const;
  // Whether host memory is registered with a driver, which costs memory of its own.
  bool pins() const { return choice.kind == DeviceKind::kCuda && choice.gpus.front().pin_refusal.empty(); }
  // For the primary device's workspace, which the drafter shares.
  OpLimits workspace_limits() const {
    return speculation.sizes ? larger_of(limits, speculation.sizes->limits) : limits;
  }
  uint64_t kv_bytes_per_token() const { return format.bytes() / format.tokens(); }

  // No memory is overdrawn, the budgets pay for all that is placed, and a step of every sequence is possible.
  // make_plan() checks every plan.
  void check_invariants(const ModelOutline& model) const;
};

// Why nothing fits, and settings that together do, if any do. Its message holds both.
class DoesNotFit : public Error {
 public:
  DoesNotFit(std::string reason, std::vector<std::string> settings);

  const std::string& reason() const { return reason_; }
  // Each is "KEY=VALUE".
  const std::vector<std::string>& settings() const { return settings_; }

 private:
  std::string reason_;
  std::vector<std::string> settings_;
};

// A pure function of headers, machine and settings. An explicit size is obeyed or refused. Throws DoesNotFit, or
// Fault::kBadInput for settings that no machine could follow.
Plan make_plan(const ModelOutline& model, const Machine& machine, const Config& config);
// The same without most of its notes, which take as long again, since they try other settings.
Plan make_bare_plan(const ModelOutline& model, const Machine& machine, const Config& config);

// The plan in a few lines, for the log.
std::vector<std::string> describe(const Plan& plan);

// Such as "40 s" or "12 min".
std::string format_wait(double seconds);

// Such as "4.52" or "310".
std::string format_speed(double tokens_a_second);

}  // namespace moraine
