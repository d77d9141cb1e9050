#pragma once

#include "core/error.h"
#include "engine/plan/machine.h"
#include "engine/plan/model_outline.h"
#include "engine/speculate/drafter_sizes.h"
#include "engine/speculate/round_costs.h"
#include "engine/speculate/speculation_counts.h"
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
// placement.cpp chooses the sizes, drafting.cpp the drafter, scratch.cpp asks each component what it will take,
// prediction.cpp prices the result, and remedies.cpp finds settings that fit when these do not.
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
  // Tokens a second, for one sequence.
  struct Speeds {
    double decode = 0;   // near the start of the context
    double prefill = 0;  // of a prompt of `prompt` tokens
    int prompt = 0;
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
  ExpertPlacement experts;
  AttentionPaces attention;
  Speculation speculation;
  std::optional<Budget> device;  // of the primary GPU
  std::vector<Budget> further;   // of the secondary GPUs; one that holds no experts is not used
  Budget host;
  Budget disk;                      // `kv` is the disk tier's capacity, its index included
  uint64_t experts_on_disk = 0;     // left in the model's files, which `disk` does not count
  uint64_t table_on_disk = 0;       // the HostTable, if that too is left there
  uint64_t pin_allowance = 0;       // the pinned RAM for whose page tables each GPU's `scratch` has room
  uint64_t spare_for_requests = 0;  // of the host's `scratch`: RAM that nothing else wanted
  Speeds predicted;
  std::vector<std::string> warnings;  // what the user may not expect
  std::vector<std::string> notes;

  uint64_t experts_in_vram() const {
    uint64_t bytes = device ? device->experts : 0;
    for (const Budget& gpu : further) bytes += gpu.experts;
    return bytes;
  }
  // The places in choice.gpus of the secondary GPUs that hold experts.
  std::vector<int> further_in_use() const {
    std::vector<int> places;
    for (int i = 0; i < std::ssize(further); ++i) {
      if (further[i].experts > 0) places.push_back(i + 1);
    }
    return places;
  }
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

// The plan in a few lines, for the log.
std::vector<std::string> describe(const Plan& plan);

// Such as "4.52" or "310".
std::string format_speed(double tokens_a_second);

}  // namespace moraine
