#pragma once

#include "engine/plan/layouts.h"

// Gives one layout its sizes. A size is *explicit* if the settings give it, and is then obeyed or refused. It is
// *automatic* if they say "auto". All of it is pure.
//
// VRAM goes first to scratch, to explicit sizes and to the KV that the Appetite asks for, then to the dense weights,
// then to experts, and what is left to more KV. RAM goes to the dense weights that VRAM lacks, to experts, and to KV.
namespace moraine {

// What a plan takes ahead of the weights, and so at the expense of decoding a short text. placement.cpp searches for
// it.
struct Appetite {
  int chunk = 0;                // tokens in a prefill step
  int pass = 0;                 // tokens in a prompt's pass; 0 for none
  int sequences = 1;            // at once
  int64_t kv_tokens = 0;        // that an automatic primary tier holds at the least
  uint64_t piece_bytes = 0;     // ExpertPlacement::piece_bytes, if a few experts are not more
  uint64_t most_pinned_kv = 0;  // for an automatic host tier beside a GPU, whose page tables take VRAM
};

// A plan without predictions. Throws Fault::kDoesNotFit with what is needed and what is there.
Plan size_plan(const PlanInputs& inputs, const Layout& layout, const Appetite& appetite);

}  // namespace moraine
