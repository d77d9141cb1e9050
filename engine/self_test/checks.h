#pragma once

#include "engine/self_test/scope.h"
#include "engine/self_test/trial.h"

namespace moraine::self_test {

struct Check {
  std::string name;  // names the op, for the user
  std::function<void(Trial&)> run;
};

// Between them they launch every plain kernel in the scope. The first checks are of the mailbox, and fail if kernels do
// not keep their order.
std::vector<Check> checks_for(const SelfTestScope& scope);

std::vector<Check> tuned_checks_for(const SelfTestScope& scope, const DeviceInfo& device);

// fusion.cpp: each pattern of fused launches must give the same bits as its ops do one by one.
std::vector<Check> fusion_checks_for(const SelfTestScope& scope);

// long_contexts.cpp
void check_stage_slices(Trial& trial);
void check_expand_latents(Trial& trial, DType kv_type);
void check_merge_reply(Trial& trial);

// A mailbox of one layer for `floats` values each way, whose host has already answered step 1.
Mailbox answered_mailbox(Trial& trial, size_t floats);

// A layer of a hybrid step: the device posts to the host, computes, waits for the host's answer, and goes on.
void check_handoff(Trial& trial, const Batch& batch);

}  // namespace moraine::self_test
