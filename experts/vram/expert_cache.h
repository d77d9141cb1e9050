#pragma once

#include <filesystem>

#include "core/clock.h"
#include "experts/vram/cache_policy.h"
#include "experts/vram/expert_sender.h"
#include "experts/vram/gpu_slots.h"
#include "experts/vram/slot_loans.h"

namespace moraine {

// The cache of routed experts in VRAM, over all GPUs. It carries out a CachePolicy's moves while steps run. Only the
// step thread changes it, and the mailbox thread reads home() during a step.
//
// A *slot* is room for one expert of one layer on one GPU, and an expert's *home* is the slot that holds it, if any.
//
// Victims lose their homes between steps, when nothing reads them. Their slots are then filled over PCIe on the side
// queues, behind the running step. On the primary GPU a newcomer's home follows its bytes on that queue, so the expert
// serves from the next layer that looks. On the other GPUs it serves from the next step.
class ExpertCache {
 public:
  struct Gpu {
    Backend* backend;
    std::vector<int> slots;  // by layer
  };
  struct Home {
    int gpu = -1;  // none
    int slot = 0;
  };

  // The bytes of the table of homes, which it takes once on the primary GPU and once in pinned RAM.
  static uint64_t home_bytes(std::span<const ExpertLayer> layers);

  // Takes the VRAM. `hot_set` names the file that remembers what is popular. `fixed` is as in ExpertPlacement.
  ExpertCache(std::span<const ExpertLayer> layers, const std::vector<Gpu>& gpus, int experts_per_token,
              std::filesystem::path hot_set, std::vector<int> fixed = {});
  ~ExpertCache();

  // The experts that never leave their slots. They are the most popular.
  OmittedExperts fixed_experts() const;
  // Brings in the first experts, before any step. Without a `store` the GPUs hold every expert.
  void fill(HostStore* store);

  const GpuSlots& slots(int gpu) const { return gpus_[gpu].slots; }
  ExpertSender& sender() { return *gpus_.front().sender; }
  // Whether any layer has both slots and experts without one, or may come to.
  bool adapts() const { return adapts_; }
  CachePolicy& policy() { return policy_; }

  // ExpertDispatch::homes, in the primary GPU's memory and on the host. They agree unless begin_step() was given a
  // budget.
  const int32_t* device_homes(int layer) const { return device_homes_ + first_expert_[layer]; }
  std::span<const int32_t> homes(int layer) const { return {homes_ + first_expert_[layer], where_[layer].size()}; }
  // An expert's home, as the host knows it. It does not change during a step.
  Home home(int layer, int expert) const { return where_[layer][expert]; }

  // Call it before a step is enqueued. With a `budget` of bytes it picks new experts, unless the last ones are still
  // being uploaded. With no budget it waits for those uploads.
  void begin_step(std::optional<uint64_t> budget);
  // After begin_step() without a budget: empties the primary GPU's slots of the last layers, and lends their memory to
  // this step. It takes whole layers until it has `wanted` bytes, and nothing unless that gives from `least` to `most`.
  // send() brings their experts back, once the side queue has been told to follow the memory's last use.
  std::span<std::byte> lend(uint64_t least, uint64_t wanted, uint64_t most);
  // Before any step: allows `count` loans to the KV cache, and returns their addresses. See slot_loans.h.
  std::vector<std::byte*> offer_loans(int count, uint64_t block_bytes);
  // Between steps: from now on the first `count` loans are out. Slots that come back are filled as decoding goes on.
  void set_loans(int count);
  // After begin_step(): whether the primary GPU has every expert. If so, slots(0).table() addresses them by expert.
  bool is_whole();
  // The bytes that send() will upload to the primary GPU.
  uint64_t bytes_to_send() const;
  // Starts the uploads, once the step has been launched. Returns how many experts it sent.
  int send();
  // Call it once the device has drained.
  void end_step(bool succeeded);

  // After fill(), between steps: an expert has a home exactly if the policy gives it that slot and its upload is over,
  // and the table that the primary GPU gets says the same.
  void check_invariants() const;

 private:
  struct Holder {
    Backend* backend;
    std::vector<int> counts;
    GpuSlots slots;
    std::optional<ExpertSender> sender;
  };

  void fill(Holder& gpu, int index, bool from_store);
  Home locate(int layer, int slot) const;
  static int32_t table_entry(Home home);
  void set_home(int layer, int expert, Home home);
  void set_lent_slots(int layer, int count);
  void finish_moves();
  void remember();

  std::span<const ExpertLayer> layers_;
  std::filesystem::path hot_set_;
  std::vector<int> fixed_;
  CachePolicy policy_;  // it numbers a layer's slots through the GPUs, the primary one's first
  std::vector<Holder> gpus_;
  bool adapts_ = false;

  std::vector<std::vector<Home>> where_;  // by layer and expert
  std::vector<int> first_expert_;         // by layer: where its entries start in `homes_`
  Buffer host_memory_;
  Buffer device_memory_;
  int32_t* homes_ = nullptr;
  int32_t* numbers_ = nullptr;  // pinned: numbers_[i] is i, for uploading a home
  int32_t* device_homes_ = nullptr;
  bool stale_ = true;  // device_homes_ must be uploaded

  bool is_addressed_ = false;  // see is_whole()
  std::vector<SlotLoan> loans_;
  int loans_out_ = 0;
  std::vector<int> lent_slots_;  // by layer: how many of the primary GPU's last slots the KV cache has
  std::vector<CachePolicy::Move> moves_;
  enum class Moves { kChosen, kSending, kSent } state_ = Moves::kSent;
  std::optional<Clock::time_point> unsaved_since_;
};

}  // namespace moraine
