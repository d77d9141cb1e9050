#pragma once

#include "core/ops/arguments.h"
#include "core/ops/mailbox.h"

// The ops that bring a long context's keys to attention, or attention to them. See op.h.
namespace moraine::ops {

// Copies one layer's slices of the blocks [begin, end) of a sequence, which lie in pinned RAM, to a ring on the device.
// Block i goes to place i % places.
struct StageSlices {
  std::byte* ring = nullptr;
  int places = 0;
  size_t stride = 0;                   // between places; a multiple of 16, as `offset` is
  std::byte* const* blocks = nullptr;  // the sequence's row of the block table
  int begin = 0;
  int end = 0;
  size_t offset = 0;  // of the slice in its block
  size_t bytes = 0;   // of the slice, which is padded to a multiple of 16 on both sides

  MORAINE_HD std::byte* place_of(int block) const { return ring + block % places * stride; }

  void each_buffer(auto&& visit) { visit(ring, places * stride), visit(blocks, end); }
};

// Turns the latents [begin, end) of an MLA cache into keys and values for each head, in f16. A head's key is the latent
// times its part of `to_latent`, followed by the rotary values that all heads share. They fill a single block of the
// layout `to`, so no multiple of to.block_tokens may lie between `begin` and `end`. Each part of a key is a multiple of
// 8 long.
struct ExpandLatents {
  static constexpr int kMostKeys = 8192;

  KvLayout from;
  BlockTable table;
  int slot = 0;
  int begin = 0;
  int end = 0;
  Matrix to_latent;    // [heads][rank] rows, of the key's plain values: as ProjectHeads takes it for queries
  Matrix from_latent;  // [heads][value size] rows, of the rank
  KvLayout to;
  std::byte* block = nullptr;
  std::byte** entry = nullptr;  // gets the block's address, for the table that attention reads

  void each_buffer(auto&& visit) {
    visit(table), visit(to_latent), visit(from_latent), visit(block, to.slice_bytes()), visit(entry, 1);
  }
};

// Hands a layer's queries to the CPU, which attends to keys in host RAM, and does not wait. See Mailbox.
struct PostQueries {
  Batch batch;
  Mailbox mailbox;
  int layer = 0;
  Rows q;

  void each_buffer(auto&& visit) {
    visit(batch), visit(q), visit(mailbox.slots, layer + 1), visit(mailbox.input, q.size());
  }
};

// Waits for the answer to the last PostQueries, and merges it by log-sum-exp into an Attention's results. The reply is
// laid out as `out` followed by `log_sum`. A wait that times out merges nothing.
struct MergeReply {
  Batch batch;
  Mailbox mailbox;
  int layer = 0;
  Rows out;  // a row for each head of each token
  float* log_sum = nullptr;

  MORAINE_HD const float* reply_log_sum() const { return mailbox.reply + int64_t{out.count} * out.width; }

  void each_buffer(auto&& visit) {
    visit(batch), visit(mailbox.reply, out.size() + out.count), visit(out), visit(log_sum, out.count);
  }
};

}  // namespace moraine::ops
