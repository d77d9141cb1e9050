#pragma once

#include <memory>
#include <span>

#include "core/backend.h"
#include "cpu/threads/topology.h"
#include "experts/expert_layer.h"

namespace moraine {

// By layer, or empty: experts that only a GPU holds, in ascending order.
using OmittedExperts = std::vector<std::vector<int>>;

// The routed experts, read from the files into anonymous huge pages, with each matrix aligned to 16 bytes. It depends
// on no device and no plan, so it can outlive a failed load; see KeptCopy.
class ExpertCopy {
 public:
  // The most that a copy takes which omits so many experts of each layer, whichever they are.
  static uint64_t bytes_for(std::span<const ExpertLayer> layers, std::span<const int> omitted = {});

  // Puts each row on the NUMA node that `topology`, if given, names for it.
  ExpertCopy(std::span<const ExpertLayer> layers, const cpu::Topology* topology, OmittedExperts omitted = {});

  std::span<std::byte> memory() const { return {memory_.get(), bytes_}; }
  // Whether it is of these layers of its model.
  bool has_layers(std::span<const ExpertLayer> layers) const {
    return layers.size() == addresses_.size() && layers.front().block == first_block_;
  }
  const OmittedExperts& omitted() const { return omitted_; }
  // Null for an omitted expert.
  const AddressTables& addresses() const { return addresses_; }

 private:
  int first_block_;
  OmittedExperts omitted_;
  uint64_t bytes_;
  Buffer memory_;
  AddressTables addresses_;
};

// Reading the copy can take minutes, so whoever may load a model under a second plan keeps it here. Empty until then.
using KeptCopy = std::shared_ptr<const ExpertCopy>;

}  // namespace moraine
