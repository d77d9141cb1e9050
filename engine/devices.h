#pragma once

#include <map>

#include "engine/emulator_factory.h"
#include "engine/plan/machine.h"
#include "engine/plan/model_outline.h"
#include "engine/runtime.h"
#include "engine/self_test/scope.h"
#include "io/gguf/model_files.h"
#include "io/probe/rate_memory.h"

namespace moraine {

// The hardware that an engine runs on. It probes the host into a Machine for the planner, and owns the
// model's back ends. A GPU is opened only when a plan wants it (see plan_with_open_gpus()). One that cannot be
// opened, or that fails its self-test, gets a `fault` in machine(), and no plan uses it.
//
// A GPU's *number* is its CUDA ordinal, or an emulated device's index. The CPU's is 0. See DeviceChoice::number().
//
// A *rate* is a bandwidth in bytes a second: of RAM (host), of PCIe (link) or of the disk. RateMemory keeps measured
// rates between runs.
//
// It has no lock. The thread that loads the model uses it first, and afterwards the step thread measures through it.
class Devices {
 public:
  // `emulator`, if given, makes the emulated device that the settings ask for. Without a `runtime`, it makes its own.
  Devices(const Config& config, SelfTestScope scope, EmulatorFactory emulator = {},
          std::shared_ptr<Runtime> runtime = {});

  // From now on, machine() is what this company leaves. Until then it is the whole machine. No GPU may be open yet.
  void join(const Company& company);

  // The machine's rates are remembered or measured ones, or else assumed.
  Machine& machine() { return machine_; }
  const std::string& processor() const { return processors_.model; }
  const cpu::Kernels& kernels() const { return kernels_; }
  cpu::Team& team() { return team_; }
  Runtime& runtime() { return *runtime_; }
  // Call it only once a plan has succeeded, for a GPU that has been opened.
  Backend& backend(int number) { return *backends_.at(number); }
  // Opening a GPU takes time and VRAM, so a card counts as idle until this is called. Returns whether it has changed
  // machine().
  bool open(int number);
  // Closes the back ends, which must hold nothing, and probes the memories again.
  void reopen();

  // Each learn_*() measures its rate unless that is already known, and then takes a few tenths of a second.
  void learn_host_rate();
  void learn_disk_rate(const ModelFiles& model);
  void learn_link_rate(int number, const std::function<double()>& measure);
  // See Machine::Host::expert_rates. It takes a few milliseconds for a small model.
  void learn_decode_rate(const ModelOutline& model);
  // A GPU's PCIe bandwidth.
  double link_rate(int number) const;
  // Both measure RAM's bandwidth even if it is remembered: measure_*() over up to 2 GiB, and sample_*() over less.
  double measure_host_rate();
  double sample_host_rate();

  // Takes the remembered rate of the model's disk, if there is one, and never measures.
  void recall_disk_rate(const ModelFiles& model);

 private:
  void list_gpus();
  uint64_t sample_bytes() const;
  double measure_host_rate(uint64_t bytes);
  Machine::Gpu* gpu_at(int number);
  void recall(Rate& rate, const std::string& key) const;
  std::string host_key() const;
  std::string link_key(const Machine::Gpu& gpu) const;

  Config config_;
  SelfTestScope scope_;
  EmulatorFactory emulator_;
  std::shared_ptr<Runtime> runtime_;
  const Processors& processors_;
  const cpu::Kernels& kernels_;
  RateMemory rates_;
  Machine machine_;
  cpu::Team& team_;
  std::map<int, std::unique_ptr<Backend>> backends_;  // by DeviceChoice::number; null for one that could not be opened
};

}  // namespace moraine
