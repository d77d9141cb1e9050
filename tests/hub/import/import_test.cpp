#include <gtest/gtest.h>

#include <random>

#include "hub/import/importer.h"
#include "hub/import/safetensors.h"
#include "tests/support/errors.h"
#include "tests/support/paths.h"

namespace moraine::test::import_test {
namespace {

using testing::ElementsAre;

constexpr std::string_view kHeader = R"({"b":{"dtype":"BF16","shape":[2,3],"data_offsets":[4,16]},)"
                                     R"("__metadata__":{"format":"pt"},)"
                                     R"("none":{"dtype":"F16","shape":[0,9],"data_offsets":[4,4]},)"
                                     R"("a":{"dtype":"F32","shape":[],"data_offsets":[0,4]}}  )";

std::string file_with(std::string_view header, size_t weight_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header).append(weight_bytes, '\0');
}

std::vector<Safetensor> parse(const std::string& file) { return parse_safetensors(file, file.size(), "FILE"); }

auto parsing_with(std::string_view from, std::string_view to, size_t weight_bytes = 16) {
  std::string header(kHeader);
  header.replace(header.find(from), from.size(), to);
  return [file = file_with(header, weight_bytes)] { parse(file); };
}

TEST(Safetensors, GivesTensorsInTheOrderOfTheFile) {
  const std::vector<Safetensor> tensors = parse(file_with(kHeader, 16));
  ASSERT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors[0].name, "a");
  EXPECT_EQ(tensors[2].type, DType::kBF16);
  EXPECT_THAT(tensors[2].shape, ElementsAre(2, 3));
  EXPECT_EQ(tensors[2].offset, 8 + kHeader.size() + 4);
  EXPECT_EQ(tensors[2].bytes, 12);
}

TEST(Safetensors, NamesWhatIsWrong) {
  EXPECT_THAT(parsing_with("BF16", "F8_E4M3"), IsRefused("FILE", "b.dtype", "F8_E4M3"));
  EXPECT_THAT(parsing_with("BF16", "Q8_0"), IsRefused("b.dtype"));
  EXPECT_THAT(parsing_with("[2,3]", "[2,4]"), IsRefused("b.data_offsets", "16 bytes"));
  EXPECT_THAT(parsing_with("[2,3]", "[-2,-3]"), IsRefused("b.shape[0]"));
  EXPECT_THAT(parsing_with("[2,3]", "[2,3.0]"), IsRefused("b.shape[1]"));
  EXPECT_THAT(parsing_with("[2,3]", "[2,4611686018427387907]"), IsRefused("b.shape"));  // 12 bytes, modulo 2^64
  EXPECT_THAT(parsing_with("[2,3]", std::string(100'000, '[')), IsRefused("deeper"));
  EXPECT_THAT(parsing_with("[4,16]", "[16,4]"), IsRefused("b.data_offsets[1]"));
  EXPECT_THAT(parsing_with("[4,16]", "[4]"), IsRefused("b.data_offsets"));
  EXPECT_THAT(parsing_with("[4,16]", "[2,14]"), IsRefused("'b' overlaps"));
  EXPECT_THAT(parsing_with("[4,16]", "[8,20]", 20), IsRefused("'b' follows bytes"));
  EXPECT_THAT(parsing_with("pt", "pt", 15), IsRefused("'b' runs past the end"));
  EXPECT_THAT(parsing_with("pt", "pt", 17), IsRefused("after its last tensor"));
}

TEST(Safetensors, ADamagedHeaderIsRefusedOrStaysWithinTheFile) {
  constexpr std::string_view kLetters("0123456789,-:[]{}\"\\e.\0\xff", 23);
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string file = file_with(kHeader, 16);
    for (int left = 1 + random() % 2; left > 0; --left)
      file[random() % file.size()] = kLetters[random() % kLetters.size()];
    if (round % 8 == 0) file.resize(random() % file.size());
    try {
      for (const Safetensor& tensor : parse(file)) {
        int64_t weights = 1;
        for (const int64_t size : tensor.shape) weights *= size;
        ASSERT_LE(tensor.offset + bytes_of(tensor.type, weights), file.size());
      }
      ++accepted;
    } catch (const Error& error) {
      ASSERT_EQ(error.fault(), Fault::kBadInput);
    }
  }
  EXPECT_GT(accepted, 100);
}

TEST(Importer, JudgesAModelByItsConfigAlone) {
  const TempDir folder;
  const auto checking = [&](std::string_view more) {
    const std::string config = fmt::format(
        R"({{"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32,
             "vocab_size": 32000, "max_position_embeddings": 32768, {}}})",
        more);
    return [path = folder.write("config.json", config)] { check_importable(path); };
  };
  EXPECT_NO_THROW(checking(R"("model_type": "mistral", "sliding_window": null)")());
  EXPECT_THAT(checking(R"("model_type": "mistral")"), IsRefused("sliding_window", "4096"));
  EXPECT_THAT(checking(R"("model_type": "mpnet")"), IsRefused("mpnet", "qwen3_moe", "xlm-roberta"));
  EXPECT_NO_THROW(checking(R"("model_type": "bert")")());
}

TEST(Importer, NeedsOneCopyOfTheWeightsAndTheTextFiles) {
  for (const char* name : {"config.json", "model.safetensors", "model-00001-of-00002.safetensors", "tokenizer.json",
                           "model.safetensors.index.json", "generation_config.json", "chat_template.jinja",
                           "modules.json", "1_Pooling/config.json"}) {
    EXPECT_TRUE(is_needed_for_import(name)) << name;
  }
  for (const char* name : {"README.md", "pytorch_model.bin", "consolidated.safetensors", "adapter_model.safetensors",
                           "original/model.safetensors", "onnx/config.json", "tokenizer.model",
                           "2_Dense/model.safetensors", "onnx/1_Pooling/config.json"}) {
    EXPECT_FALSE(is_needed_for_import(name)) << name;
  }
}

}  // namespace
}  // namespace moraine::test::import_test
