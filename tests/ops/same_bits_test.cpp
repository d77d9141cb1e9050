// A decoded row's results have the same bits alone as beside any other rows, on every back end.
#include "tests/ops/cache.h"
#include "tests/ops/harness.h"

namespace moraine::test::same_bits_test {
namespace {

class RowsApart : public OpTest {
 protected:
  // `run` computes `count` rows from `first` on, into their places in `out`.
  void expect_same(int rows, int width, const std::function<void(Rows out, int first, int count)>& run,
                   std::initializer_list<int> counts) {
    backend().announce(Decoding::kAllRows);
    const auto results = [&](int at_once) {
      const Array out = on_device(std::vector<float>(size_t{1} * rows * width));
      for (int first = 0; first < rows; first += at_once) {
        const int count = std::min(at_once, rows - first);
        run({out.rows(width).row(first), count, width}, first, count);
      }
      return out.read();
    };
    const std::vector<float> alone = results(1);
    for (const int count : counts) EXPECT_TRUE(results(count) == alone) << count << " rows at once";
  }
};
MORAINE_OP_SUITE(RowsApart);

TEST_P(RowsApart, Products) {
  constexpr int kRows = 19, kInputs = 1024, kOutputs = 16;
  const Array x = on_device(normals(kRows * kInputs));
  for (const DType type : {DType::kQ4_K, DType::kQ8_0, DType::kF16}) {
    SCOPED_TRACE(info(type).name);
    const Weights matrix = weights(type, kOutputs, kInputs), of_heads = weights(type, kOutputs, kInputs / 2);
    const auto part = [&](int first, int count) { return Rows{x.rows(kInputs).row(first), count, kInputs}; };
    const auto project = [&](Rows out, int first, int count) {
      backend().run(ops::Project{part(first, count), std::array{Projection{out.data, matrix.matrix}}});
    };
    const auto project_heads = [&](Rows out, int first, int count) {
      backend().run(ops::ProjectHeads{out, part(first, count), of_heads.matrix, 2});
    };
    expect_same(kRows, kOutputs, project, {2, 4, 7, kRows});
    expect_same(kRows, kOutputs, project_heads, {7});
  }
}

TEST_P(RowsApart, Attention) {
  constexpr int kHeads = 8, kDrafted = 4;
  const Step step = replayed_step({254, 255, 256, 257, 700, 701, 702, -1, 62, 63, 64, 65}, 1, kDrafted);
  for (const KvLayout& layout :
       {KvLayout{32, 2, 64}, KvLayout{32, 1, 96, 0, DType::kF16, 64}, latent_layout(64, 96, 64)}) {
    Cache cache(layout, step, random);
    for (int slot = 0; slot < std::ssize(cache.lengths); ++slot) {
      for (int i = 0; i < cache.lengths[slot] * cache.heads(); ++i) {
        cache.write(slot, i % cache.heads(), i / cache.heads(), normals(layout.head_size));
      }
    }
    const BlockTable table = cache.upload(backend());
    const Array q = on_device(normals(step.rows() * kHeads * layout.head_size)),
                log_sums = poisoned(step.rows() * kHeads);
    for (const int window : {0, 100}) {
      const auto attend = [&](Rows out, int first, int count) {
        Batch batch = step.batch();
        batch.rows = count;
        batch.rows_per_sequence = std::min(count, kDrafted);
        batch.positions += first;
        batch.slots += first;
        const Rows queries{q.rows(kHeads * layout.head_size).row(first), count, kHeads * layout.head_size};
        backend().run(ops::Attend{batch,
                                  {.out = out,
                                   .log_sum = log_sums.data(),
                                   .q = queries,
                                   .scale = 0.2F,
                                   .layout = layout,
                                   .window = window,
                                   .is_always_dense = window == 0},
                                  {table, 0, 1024}});
      };
      expect_same(step.rows(), kHeads * layout.value_size(), attend, {2, kDrafted, step.rows()});
    }
  }
}

// Each pattern that a GPU fuses, at widths that take several warps, pieces and rounds, against its ops one by one.
TEST_P(RowsApart, FusedOrNot) {
  constexpr int kStreams = 4, kMixed = (2 + kStreams) * kStreams, kExperts = 384, kPerToken = 6;
  for (const auto& [width, rows, type] : {std::tuple{96, 1, DType::kQ8_0},
                                          {1280, 1, DType::kF32},
                                          {1280, 3, DType::kBF16},
                                          {768, 4, DType::kQ4_K},
                                          {768, 5, DType::kF32}}) {
    const int tokens = rows, size = width;
    const Step step = replayed_step(std::vector<int32_t>(rows, 3));
    const Array residual = on_device(normals(rows * kStreams * width)), gains = on_device(normals(kStreams * width));
    const Weights mixing = weights(type, kMixed, kStreams * width), router = weights(DType::kF32, kExperts, width),
                  dense = weights(type, 44, width);
    const auto results = [&](bool recorded) {
      std::vector<Array<float>> all;
      const auto made = [&](int cols) {
        return all.emplace_back(on_device(std::vector<float>(tokens * cols, 1))).rows(cols);
      };
      const Rows wide = made(kStreams * size), mixed = made(kMixed), read = made(size), normed = made(size),
                 cleared = made(size), twice = made(size), gate = made(44), up = made(44), thrice = made(size),
                 shares = made(kPerToken);
      const Array logits = poisoned(tokens * kExperts);
      const Array picks = on_device(std::vector<int32_t>(tokens * kPerToken));
      const auto enqueue = [&] {
        backend().run(ops::RmsNorm{wide, residual.rows(wide.width), gains.data(), 1e-6F});
        backend().run(ops::Project{wide, std::array{Projection{mixed.data, mixing.matrix}}});
        backend().run(ops::ReadHyperResidual{
            read, {residual.rows(wide.width), kStreams, mixed}, {gains.data(), gains.data(), 1e-6F, 3}});
        backend().run(ops::RmsNorm{normed, read, gains.data(), 1e-6F});
        backend().clear(cleared.data, sizeof(float) * cleared.size());
        backend().run(ops::RmsNorm{twice, normed, gains.data(), 1e-6F});
        backend().run(ops::Project{
            twice, std::array{Projection{gate.data, dense.matrix}, Projection{up.data, dense.matrix, gains.data()}}});
        backend().run(ops::Activate{gate, up, {}});
        backend().run(ops::RmsNorm{thrice, twice, gains.data(), 1e-6F});
        backend().run(ops::Project{thrice, std::array{Projection{logits.data(), router.matrix}}});
        backend().run(ops::Route{
            step.batch(), {picks.data(), shares.data, kPerToken}, logits.rows(kExperts), {.normalises = false}});
      };
      backend().announce(Decoding::kAllRows);
      recorded ? issue(step, enqueue) : enqueue();
      std::vector<std::vector<float>> values(all.size());
      std::ranges::transform(all, values.begin(), &Array<float>::read);
      return std::pair(values, picks.read());
    };
    EXPECT_TRUE(results(true) == results(false)) << rows << " rows of " << width;
  }
}

}  // namespace
}  // namespace moraine::test::same_bits_test
