#pragma once

#include "cuda/device/mailbox.cuh"

namespace moraine::cuda {

// A Sequel as device code: what the last block of a mat-vec does in place of a launch of its own.
struct Epilogue {
  Handoff* handoff;
  ops::Activate activate;  // none if it has no rows
  Mail mail;
  Rows replied;

  Epilogue(const Queue& queue, const Sequel& sequel) : handoff(queue.handoff) {
    if (sequel.activate != nullptr) activate = *sequel.activate;
    if (sequel.reply == nullptr) return;
    mail = {queue, *sequel.reply};
    replied = sequel.reply->out;
  }

  // Every thread of the grid calls it, when its own work is done.
  __device__ __forceinline__ void run() const {
    if (activate.gate.count == 0 && mail.slot == nullptr) return;
    if (!is_last_block(handoff)) return;
    if (mail.slot != nullptr) {
      if (mail.await()) mail.add_reply(Workers::of_block(), replied);
      return;
    }
    fill(Workers::of_block(), activate.gate, [&](int i) {
      const float4 gate = reinterpret_cast<const float4*>(activate.gate.data)[i];
      const auto* ups = reinterpret_cast<const float4*>(activate.up.data);
      const float4 up = ups == nullptr ? float4{1, 1, 1, 1} : ups[i];
      const Activation& curve = activate.activation;
      return float4{curve(gate.x, up.x), curve(gate.y, up.y), curve(gate.z, up.z), curve(gate.w, up.w)};
    });
  }
};

}  // namespace moraine::cuda
