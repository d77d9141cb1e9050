#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "cpu/kernels.h"
#include "cpu/threads/team.h"
#include "engine/plan/machine.h"
#include "engine/schedule/step_thread.h"
#include "io/probe/processors.h"
#include "tiers/disk/shared_folder.h"

namespace moraine {

// What all the engines of a process share: the CPU's team, the step thread, the lock on kv.dir, and the account of the
// memory that they hold.
//
// Free memory does not tell what is left for a further model, since a loaded one has yet to touch much of its share. So
// each memory is sized while no model holds any of it, and the models' footprints are taken from that.
class Runtime {
 public:
  explicit Runtime(const Config& config);

  const Processors& processors() const { return processors_; }
  int cores() const { return cores_; }
  const cpu::Kernels& kernels() const { return kernels_; }
  cpu::Team& team() { return team_; }
  StepThread& steps() { return steps_; }
  const std::shared_ptr<disk::SharedFolder>& kv_folder() const { return kv_folder_; }

  // Any thread may call these.
  Footprint held() const;
  void take(const Footprint& footprint);
  void give_back(const Footprint& footprint);
  // Each turns what is free just now into what would be with no model loaded.
  uint64_t whole_ram(uint64_t free, bool is_unified);
  void find_whole(Machine::Gpu& opened);
  // Gives a card that is not open the figures that it had when it last was.
  void recall(Machine::Gpu& closed) const;

 private:
  struct Card {
    uint64_t memory = 0;
    uint64_t driver_reserve = 0;
  };

  const Processors processors_;
  const int cores_;
  const cpu::Kernels& kernels_;
  cpu::Team team_;
  const std::shared_ptr<disk::SharedFolder> kv_folder_ = std::make_shared<disk::SharedFolder>();

  mutable std::mutex mutex_;  // guards the next three
  Footprint held_;
  uint64_t ram_ = 0;
  std::map<int, Card> cards_;

  StepThread steps_;  // last, so that it ends first
};

}  // namespace moraine
