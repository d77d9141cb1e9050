#pragma once

#include "engine/plan/plan.h"

// A roofline model of how fast a plan runs, for one sequence whose routing is uniform. Work takes the time of reading
// its weights or of its multiply-adds, and a miss in the expert cache adds the time of the CPU, PCIe or the disk.
//
// It needs no weights and runs no step: its inputs are the headers, the Machine's rates, and the constants of
// throughput.h. (StepEstimate starts from a measured run instead.) All of it is pure, and any thread may call it.
namespace moraine {

// The depth of Speeds::decode.
inline constexpr int kShortLength = 128;

// The bytes of weights that a prompt of `tokens` tokens reads from host memory. Each chunk reads an expert once however
// many of its tokens chose it. One token is a decode step.
double host_traffic(const ModelOutline& model, const Plan& plan, int tokens);

// Whether the prefill of `tokens` tokens gives each expert so many rows that most misses cross PCIe to the GPU, and are
// not computed on the CPU.
bool is_link_bound(const ModelOutline& model, const Plan& plan, int tokens);

// Bytes a second at which the device that runs the model is expected to read its own memory.
double device_read_rate(const Machine& machine, const Plan& plan);

// See HostWeights::Sizes::cpu_rows.
int most_cpu_rows(const Machine& machine, const Plan& plan, const Plan::Partition& partition);

// Speeds::first_token_seconds, were the plan's context `context`.
double predict_first_token(const ModelOutline& model, const Machine& machine, const Plan& plan, int context);

// Fills in the plan's speeds, and the rates from which each partition's MissModel and AttentionShare start.
void predict(const ModelOutline& model, const Machine& machine, Plan& plan);

// Near the start of the context.
PredictedCosts predict_round(const ModelOutline& model, const Machine& machine, const Plan& plan);

// The decode speed, in tokens a second, once a sequence has `length` tokens, whose keys and values every step reads
// from their tiers.
double predict_decode_at(const ModelOutline& model, const Machine& machine, const Plan& plan, int64_t length);

}  // namespace moraine
