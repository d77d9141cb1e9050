// The checks of the ops in core/ops/kv_ops.h.
#include <algorithm>

#include "engine/self_test/checks.h"

namespace moraine::self_test {
namespace {

// Only roundings to f16, at 0.05% each, set the device apart from the CPU.
constexpr double kHalfTolerance = 0.01;

}  // namespace

void check_stage_slices(Trial& trial) {
  constexpr int kBlocks = 3, kFloats = 1100;
  constexpr size_t kBytes = sizeof(float) * kFloats;
  std::vector<std::byte*> blocks;
  for (int block = 0; block < kBlocks; ++block) {
    auto* slices = trial.take_mapped<float>(2 * size_t{kFloats});
    std::ranges::copy(trial.floats(2 * size_t{kFloats}), slices);
    blocks.push_back(reinterpret_cast<std::byte*>(slices));
  }
  const ops::StageSlices stage{.ring = reinterpret_cast<std::byte*>(trial.compare(trial.rows(2, kFloats), 0).data),
                               .places = 2,
                               .stride = kBytes,
                               .blocks = trial.put(blocks),
                               .begin = 1,
                               .end = kBlocks,
                               .offset = kBytes,
                               .bytes = kBytes};
  trial.run([&] { trial.backend().run(stage); });
}

// With the heads of DeepSeek's models, which have an attention kernel of their own.
void check_expand_latents(Trial& trial, DType kv_type) {
  constexpr int kHeads = 2, kRank = 64, kPlain = 128, kRotary = 64, kValues = 128, kKeys = 32, kRows = 4;
  const KvLayout from{
      .block_tokens = kKeys, .kv_heads = 1, .head_size = kRank + kRotary, .type = kv_type, .latent_values = kRank};
  const KvLayout to{.block_tokens = kKeys, .kv_heads = kHeads, .head_size = kPlain + kRotary, .narrow_values = kValues};
  auto* latents = trial.take<std::byte>(from.slice_bytes());
  for (int key = 0; key < kKeys; ++key)
    from.write(trial.mirror_of(latents), 0, key, trial.floats(from.head_size).data());
  const ops::ExpandLatents expand{.from = from,
                                  .table = {trial.put<std::byte*>({latents}), 0},
                                  .end = kKeys,
                                  .to_latent = trial.matrix(DType::kF16, kHeads * kRank, kPlain),
                                  .from_latent = trial.matrix(DType::kQ8_0, kHeads * kValues, kRank),
                                  .to = to,
                                  .block = trial.take<std::byte>(to.slice_bytes()),
                                  .entry = trial.take<std::byte*>(1)};
  *trial.mirror_of(expand.entry) = trial.take<std::byte>(to.slice_bytes());  // of zeros, should the op not set it
  const ops::Attend attend{trial.prompt_step(kKeys - kRows, kRows),
                           {.out = trial.compare(trial.rows(kRows, kHeads * kValues), kHalfTolerance),
                            .log_sum = trial.compare(trial.rows(kRows, kHeads), kHalfTolerance).data,
                            .q = trial.rows(kRows, kHeads * to.head_size),
                            .scale = 0.02F,
                            .layout = to},
                           {{expand.entry, 0}, 0, kKeys}};
  trial.run([&] {
    trial.backend().run(expand);
    trial.backend().run(attend);
  });
}

void check_merge_reply(Trial& trial) {
  constexpr int kHeads = 8, kSize = 64;
  const Batch batch = trial.decode_step({40});
  const Mailbox mailbox = answered_mailbox(trial, size_t{kHeads} * (kSize + 1));
  const Rows q = trial.rows(1, kHeads * kSize);
  const Rows posted = trial.compare(trial.rows(1, q.width), 0);
  const ops::MergeReply merge{batch, mailbox, 0, trial.compare(trial.rows(kHeads, kSize), kHalfTolerance),
                              trial.compare(trial.rows(1, kHeads), kHalfTolerance).data};
  trial.run([&] {
    trial.backend().run(ops::PostQueries{batch, mailbox, 0, q});
    trial.backend().run(merge);
    trial.backend().upload(posted.data, mailbox.input, sizeof(float) * posted.size());
  });
}

}  // namespace moraine::self_test
