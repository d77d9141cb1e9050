#include "engine/plan/known_gpus.h"

#include <gtest/gtest.h>

#include <random>

#include "core/units.h"

namespace moraine::test::known_gpus_test {
namespace {

TEST(KnownGpus, AreFoundAsPeopleAndDriversWriteThem) {
  const auto found = [](std::string_view name) {
    const KnownGpu* gpu = find_known_gpu(name);
    return gpu == nullptr ? "" : gpu->name;
  };
  for (const char* name : {"4090", "rtx4090", "RTX-4090", "NVIDIA GeForce RTX 4090"}) EXPECT_EQ(found(name), "4090");
  EXPECT_EQ(found("RTX 4070Ti SUPER"), "4070 Ti Super");
  EXPECT_EQ(found("NVIDIA A100-SXM4-40GB"), "A100");
  EXPECT_EQ(found("NVIDIA A100 80GB PCIe"), "A100");
  EXPECT_EQ(found("NVIDIA L40S"), "L40S");
  EXPECT_EQ(found("NVIDIA GH200 480GB"), "GH200");
  EXPECT_EQ(found("NVIDIA RTX PRO 6000 Blackwell Workstation Edition"), "6000 PRO");
  for (const char* name : {"", "40900", "RTX 4090 Laptop GPU", "RTX 4090M", "A1000", "Radeon 7900 XTX"})
    EXPECT_EQ(found(name), "") << name;
}

TEST(KnownGpus, HaveTheBandwidthOfTheirSize) {
  EXPECT_EQ(find_known_gpu("A100", 39 * kGiB)->gigabytes_a_second, 1555);
  EXPECT_EQ(find_known_gpu("A100", 79 * kGiB)->gigabytes_a_second, 1935);
}

TEST(KnownGpus, HaveTheMemoryThatANameStatesOrImplies) {
  for (const auto& [name, size] : {std::pair("NVIDIA GeForce RTX 4090", 24),
                                   {"RTX 4090 48G", 48},
                                   {"RTX 2080 Ti 22GB", 22},
                                   {"rtx 4060ti 16gb", 16},
                                   {"NVIDIA A100-SXM4-80GB", 80},
                                   {"NVIDIA A100-PCIE-40GB", 40},
                                   {"NVIDIA H100 80GB HBM3", 79},
                                   {"NVIDIA GH200 144G HBM3e", 143},
                                   {"L4 24GB", 22},
                                   {"NVIDIA RTX 6000 Ada Generation", 48},
                                   {"NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 95}}) {
    EXPECT_EQ(memory_named(name), size * kGiB) << name;
  }
}

TEST(KnownGpus, HaveNoMemoryWhereTheNameLeavesDoubt) {
  for (const char* name : {"RTX 3060", "A100", "2x RTX 3090", "RTX 3090 x4", "RTX 3090 + RTX 4090", "RTX 5090 D v2",
                           "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA A40-8Q", "RTX 4070 TiS", "NVIDIA GH200 480GB",
                           "RTX 4090 0GB", "RTX 4090 99999999999GB", "DGX Spark", "Voodoo 2"}) {
    EXPECT_EQ(memory_named(name), std::nullopt) << name;
  }
}

TEST(KnownGpus, TakeAnyNameAndGiveMemoryOnlyToAKnownCard) {
  constexpr std::array kParts = {"RTX",
                                 "4090",
                                 "A",
                                 "100",
                                 "H",
                                 "Ti",
                                 "PRO",
                                 "6000",
                                 "GB",
                                 "G",
                                 "48",
                                 "0",
                                 "999",
                                 " ",
                                 " ",
                                 "-",
                                 "x",
                                 "2",
                                 "é",
                                 "\xff",
                                 "SXM",
                                 "Ada",
                                 "99999999999999999999"};
  std::mt19937 random(1);
  int sized = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string name;
    for (auto parts = random() % 6; parts > 0; --parts) name += kParts[random() % kParts.size()];
    const std::optional<uint64_t> memory = memory_named(name);
    if (!memory) continue;
    ++sized;
    const KnownGpu* known = find_known_gpu(name, *memory);
    ASSERT_NE(known, nullptr) << name;
    EXPECT_TRUE(*memory > 0 && *memory <= 2 * kGiB * known->gibibytes && !names_unusable_gpu(name)) << name;
  }
  EXPECT_GT(sized, 10);
}

TEST(KnownGpus, AreToldFromThoseThatCannotBeUsed) {
  for (const char* name : {"Tesla P40", "Tesla V100-SXM2-32GB", "GTX 1080 Ti", "RX 7900 XTX", "MI300X", "TITAN Xp"})
    EXPECT_TRUE(names_unusable_gpu(name)) << name;
  for (const char* name : {"GTX 1660 Super", "Titan RTX", "Tesla T4", "NVIDIA A40", "RTX PRO 4000", ""})
    EXPECT_FALSE(names_unusable_gpu(name)) << name;
}

}  // namespace
}  // namespace moraine::test::known_gpus_test
