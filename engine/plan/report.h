#pragma once

#include <string>
#include <vector>

#include "engine/plan/plan.h"

// What a reader of a plan is told beyond its members.
namespace moraine {

// A GPU's budget with its lendable VRAM on the side that the user has in mind: the KV cache's if they have stated a
// context, and otherwise the experts'.
Plan::Budget shown_budget(const Plan& plan, int place, const Config& config);

struct ShownRate {
  std::string name;
  Rate rate;
  bool is_flops = false;  // and not bytes a second
};

// Every rate on which the predictions rest.
std::vector<ShownRate> rates_behind(const Machine& machine, const Plan& plan);

// Why a plan is too slow to converse with, as the end of a sentence. Empty if it is not.
std::string why_slow(const ModelOutline& model, const Plan& plan);

// Such as "about 19 tokens a second, 17 at 8192 tokens and 9.1 at 32768".
std::string describe_decode(const Plan::Speeds& speeds);

}  // namespace moraine
