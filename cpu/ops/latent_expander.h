#pragma once

#include "core/ops/kv_ops.h"
#include "core/pages.h"
#include "cpu/kernels.h"

namespace moraine::cpu {

// ops::ExpandLatents, in float and on one thread. Only the emulated GPU runs it in a model: on the CPU a prompt's
// tokens must get the bits that they would get in decode, so MLA stays absorbed there.
class LatentExpander {
 public:
  static size_t workspace_bytes(const OpLimits& limits);

  LatentExpander(const Kernels& kernels, const OpLimits& limits)
      : kernels_(kernels), memory_(allocate_pages(workspace_bytes(limits))) {}

  void run(const ops::ExpandLatents& op);

 private:
  const Kernels& kernels_;
  Buffer memory_;
};

}  // namespace moraine::cpu
