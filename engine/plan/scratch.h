#pragma once

#include "engine/plan/plan.h"

namespace moraine {

// The largest arguments of a model's ops, for steps of this size.
OpLimits limits_for(const ModelOutline& model, int chunk, int sequences, int context, int pass = 0);

// The RAM that a model's headers and vocabulary take.
uint64_t header_bytes(int vocabulary);

// What a plan takes besides weights and KV tiers, at its largest step. With no GPU, both are host memory.
uint64_t device_scratch(const ModelOutline& model, const Plan& plan, const Plan::Partition& partition);
uint64_t host_scratch(const ModelOutline& model, const Plan& plan);

// What a secondary GPU takes besides its experts, if it holds any.
uint64_t secondary_scratch(const Plan& plan, const Machine::Gpu& gpu);

// A memory's budget, with the KV and the scratch that follow from the plan's present sizes.
Plan::Budget gpu_budget(const ModelOutline& model, const Plan& plan, int place);
Plan::Budget host_budget(const ModelOutline& model, const Plan& plan);

// The part of host_scratch() that is for a server's clients.
struct ClientRoom {
  uint64_t request_bytes = 0;  // the budget that all requests draw on
  int connections = 0;
};
ClientRoom client_room(const Plan& plan);
// For a machine with so much RAM, and no decoder.
ClientRoom least_client_room(uint64_t ram);
// Enlarges a finished plan's memory for requests, out of RAM that nothing else wants. While sizes are being chosen,
// requests have only what they need.
void give_spare_ram_to_requests(Plan& plan);

// The part of host_scratch() that a process needs once, however many models it has loaded.
uint64_t process_bytes(uint64_t ram, int threads, DeviceKind device);
// The part of what a plan has `used` of a GPU that is the model's alone.
uint64_t footprint_on(const Machine::Gpu& gpu, uint64_t used, DeviceKind device);
Fit fit_of(const Plan& plan);

// The bytes of weights and of the host's KV tier that are registered with a GPU's driver. Small buffers are within the
// driver's reserves.
uint64_t pinned_bytes(const ModelOutline& model, const Plan& plan);

}  // namespace moraine
