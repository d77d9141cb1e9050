#include "engine/schedule/pass_slice.h"

#include <gtest/gtest.h>

#include <random>

#include "engine/models/model_file.h"
#include "tests/support/paths.h"

namespace moraine::test::pass_slice_test {
namespace {

TEST(PassSlice, SlicesOfAnyLengthTakeEachRowThroughEachLegOnceAndInOrder) {
  std::mt19937 random(19);
  for (const char* name : {"mixtral", "deepseek4-odd", "qwen3next-odd", "deepseek2-odd-new"}) {
    const ModelFile file(fixture(std::string("models/") + name + ".gguf"));
    const ModelShape& shape = file.model->shape();
    for (int trial = 0; trial < 50; ++trial) {
      const int rows = 1 + static_cast<int>(random() % 3000), chunk = 32 + static_cast<int>(random() % 1000);
      int leg = 0, row = 0, visit = 0;
      SliceRequest request;
      for (bool is_over = false; !is_over;) {
        request.most_parts = 1 + random() % 5;
        const PassSlice slice(shape, rows, chunk, request);
        ASSERT_EQ(slice.is_first(), request.first_part == 0);
        ASSERT_EQ(slice.first_visit(), visit) << "experts were visited twice, or not at all";
        visit = slice.end_visit();
        for (const PassSlice::Part& part : slice.parts()) {
          ASSERT_EQ(std::pair(part.leg, part.first_row), std::pair(leg, row));
          ASSERT_LE(part.rows, shape.legs[leg].is_whole ? rows : chunk);
          row = (row + part.rows) % rows;
          leg += static_cast<int>(row == 0);
        }
        request.first_part += slice.parts().size();
        is_over = slice.is_last();
      }
      ASSERT_EQ(leg, std::ssize(shape.legs));
    }
  }
}

}  // namespace
}  // namespace moraine::test::pass_slice_test
