#pragma once

#include "core/ops/kv_ops.h"

// The device's side of the Mailbox, as the emulated device runs it: ops::PostMisses and ops::AddReply.
namespace moraine::cpu {

void post_misses(const Batch& batch, const Mailbox& mailbox, int layer, Rows x, Routes routes,
                 const ExpertTable& table);
void add_reply(const Batch& batch, const Mailbox& mailbox, int layer, Rows out);
void post_queries(const ops::PostQueries& op);
void merge_reply(const ops::MergeReply& op);

}  // namespace moraine::cpu
