#include <sched.h>

#include <fstream>
#include <thread>

#include "core/units.h"
#include "io/config/machine_file.h"
#include "io/probe/disk_probe.h"
#include "io/probe/processors.h"
#include "io/probe/rate_memory.h"
#include "tests/support/errors.h"
#include "tests/support/paths.h"

namespace moraine::test::probe_test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// A machine with 64 GiB available, of which 1 GiB is free and the rest is page cache.
class Limits : public testing::Test {
 protected:
  Limits() {
    root_.write("proc/meminfo", "MemTotal: 99999999 kB\nMemFree:  1048576 kB\nMemAvailable:   67108864 kB\n");
  }

  void join(std::string_view groups) const { root_.write("proc/self/cgroup", groups); }
  void set(const std::string& file, std::string_view text) const { root_.write("sys/fs/cgroup/" + file, text); }
  void set(const std::string& file, uint64_t number) const { set(file, fmt::format("{}\n", number)); }
  HostLimits probe() const { return probe_host_limits(root_.path()); }

  TempDir root_;
};

TEST_F(Limits, WithoutALimitThePageCacheIsAvailable) {
  join("0::/job\n");
  set("job/memory.max", "max\n");
  set("job/memory.high", "max\n");
  set("job/memory.current", 5 * kGiB);
  set("job/cpu.max", "max 100000\n");
  EXPECT_EQ(probe().available_memory, 64 * kGiB);
  EXPECT_FALSE(probe().memory_is_capped);
  EXPECT_EQ(probe().cpu_quota, std::nullopt);
}

TEST_F(Limits, Version2CountsFileCacheAsAvailableButNotSharedMemory) {
  join("0::/job\n");
  set("job/memory.max", 16 * kGiB);
  set("job/memory.current", 15 * kGiB);
  set("job/memory.stat", fmt::format("anon {0}\nfile {1}\nshmem {0}\ninactive_file {2}\nactive_file {3}\n", 2 * kGiB,
                                     13 * kGiB, 8 * kGiB, 3 * kGiB));
  EXPECT_EQ(probe().available_memory, 12 * kGiB);
  EXPECT_TRUE(probe().memory_is_capped);
  set("job/memory.high", 10 * kGiB);
  EXPECT_EQ(probe().available_memory, 6 * kGiB);
  set("job/memory.high", kGiB);
  EXPECT_EQ(probe().available_memory, 0);
}

TEST_F(Limits, AParentsLimitIsSharedWithItsOtherChildren) {
  join("0::/slice/job:1\n");
  set("slice/job:1/memory.max", 16 * kGiB);
  set("slice/job:1/memory.current", kGiB);
  EXPECT_EQ(probe().available_memory, 15 * kGiB);
  set("slice/memory.max", 32 * kGiB);
  set("slice/memory.current", 28 * kGiB);
  EXPECT_EQ(probe().available_memory, 4 * kGiB);
}

TEST_F(Limits, Version1HasAHierarchyForEachController) {
  join("5:cpuset:/other\n4:cpu,cpuacct:/batch/job\n3:memory:/batch/job\n0::/\n");
  set("memory/batch/job/memory.limit_in_bytes", "9223372036854771712\n");
  set("cpu/batch/job/cpu.cfs_quota_us", "-1\n");
  set("cpu/batch/job/cpu.cfs_period_us", 100000);
  set("cpu/other/cpu.cfs_quota_us", 1000);
  set("cpu/other/cpu.cfs_period_us", 100000);
  EXPECT_FALSE(probe().memory_is_capped);
  EXPECT_EQ(probe().cpu_quota, std::nullopt);

  set("memory/batch/memory.limit_in_bytes", 8 * kGiB);
  set("memory/batch/memory.usage_in_bytes", 7 * kGiB);
  set("memory/batch/memory.stat",
      fmt::format("inactive_file 0\nactive_file 0\ntotal_inactive_file {}\ntotal_active_file {}\n", 4 * kGiB, kGiB));
  set("cpu/batch/cpu.cfs_quota_us", 300000);
  set("cpu/batch/cpu.cfs_period_us", 100000);
  EXPECT_EQ(probe().available_memory, 6 * kGiB);
  EXPECT_EQ(probe().cpu_quota, 3);
}

TEST_F(Limits, AContainerMayShowTheHostsPathAndMountItsOwnGroup) {
  join("3:memory:/docker/0123abcd\n");
  set("memory/memory.limit_in_bytes", 2 * kGiB);
  EXPECT_EQ(probe().available_memory, 2 * kGiB);
}

TEST_F(Limits, TheTightestQuotaSetsTheThreads) {
  join("0::/slice/job\n");
  set("slice/cpu.max", "125000 50000\n");
  set("slice/job/cpu.max", "800000 100000\n");
  EXPECT_EQ(probe().cpu_quota, 2.5);
  EXPECT_EQ(usable_cores({.cores = 16}, probe()), 2);
  EXPECT_EQ(usable_cores({.cores = 1}, probe()), 1);
  set("slice/job/cpu.max", "10000 100000\n");
  EXPECT_EQ(usable_cores({.cores = 16}, probe()), 1);
}

TEST(Processors, OnlyThoseInTheAffinityMaskCount) {
  const int last = probe_processors().cpus.back();
  std::jthread([last] {
    cpu_set_t mask{};
    CPU_SET(last, &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
    const Processors processors = probe_processors();
    EXPECT_EQ(processors.cpus, std::vector{last});
    EXPECT_EQ(processors.cores, 1);
  });
}

TEST(FolderProbe, AFolderNeedNotExistAndIsNotMade) {
  const TempDir root;
  const FolderSpace space = probe_folder(root.path() / "a/b");
  EXPECT_EQ(space.fault, "");
  EXPECT_GT(space.free, 0);
  EXPECT_TRUE(std::filesystem::is_empty(root.path()));
}

TEST(FolderProbe, NamesAFolderThatCannotBeMade) {
  const TempDir root;
  std::filesystem::create_symlink(root.path() / "unmounted", root.path() / "link");
  for (const auto& obstacle : {root.write("file", ""), root.path() / "link"}) {
    EXPECT_THAT(probe_folder(obstacle).fault, HasSubstr(obstacle.native()));
    EXPECT_THAT(probe_folder(obstacle / "kv").fault, HasSubstr(obstacle.native()));
  }
}

TEST(ReadRate, ASparseFileTellsNothing) {
  const TempDir folder;
  const auto path = folder.write("hollow", "");
  std::filesystem::resize_file(path, kGiB);
  EXPECT_EQ(measure_read_rate(File(path)), std::nullopt);
}

class Rates : public testing::Test {
 protected:
  TempDir folder_;
  RateMemory rates_{folder_.path() / "rates"};
  RateMemory::Time start_{500000h};
};

TEST_F(Rates, AreTrustedLongerOnceAnotherMeasurementAgrees) {
  rates_.remember("ram", 100e9, start_);
  EXPECT_EQ(rates_.recall("ram", start_ + 9min), 100e9);
  EXPECT_EQ(rates_.recall("link", start_), std::nullopt);
  EXPECT_EQ(rates_.recall("ram", start_ + 11min), std::nullopt);
  EXPECT_EQ(rates_.recall("ram", start_ - 1min), std::nullopt);

  rates_.remember("ram", 101e9, start_ + 1min);
  EXPECT_EQ(rates_.recall("ram", start_ + 12min), std::nullopt) << "the same busy spell";
  rates_.remember("ram", 105e9, start_ + 1h);
  EXPECT_EQ(rates_.recall("ram", start_ + 2h), 105e9);
  rates_.remember("ram", 50e9, start_ + 4h);
  EXPECT_EQ(rates_.recall("ram", start_ + 5h), std::nullopt);
}

TEST_F(Rates, ADamagedOrUnwritableFileIsOnlyUnknown) {
  rates_.remember("ram", 100e9, start_);
  const auto file = std::filesystem::directory_iterator(folder_.path() / "rates")->path();
  for (const char* text : {"", "fast", "0 1800000000 600", "1e9 1800000000", "1e9 1800000000 99999999999"}) {
    std::ofstream(file) << text;
    EXPECT_EQ(rates_.recall("ram", start_), std::nullopt) << text;
  }
  const RateMemory blocked(file / "below");
  EXPECT_EQ(blocked.remember("ram", 1e9, start_), 1e9);
  EXPECT_EQ(blocked.recall("ram", start_), std::nullopt);
}

MachineFile machine_of(std::string_view text) { return read_machine_file(TempDir().write("machine.toml", text)); }

TEST(MachineFiles, GiveEverySizeAndRate) {
  const MachineFile machine = machine_of(R"(
    [host]
    memory = "1000GiB"
    cores = 64
    bandwidth = "200GB/s"
    isa = "AMX"
    [[gpu]]
    memory = "80 GB"
    link = "25GB/s"
    display = true
    bandwidth = "1000GB/s"
    name = " RTX 4090 "
    [[gpu]]
    memory = 1024
    name = 3090
    [disk]
    free = "2.5TiB"
    bandwidth = "3GB/s")");
  EXPECT_THAT(machine, testing::FieldsAre(1000 * kGiB, 64, 200e9, testing::SizeIs(2), 2560 * kGiB, 3e9, "amx", false));
  EXPECT_THAT(machine.gpus.at(0), testing::FieldsAre(80'000'000'000, 25e9, true, 1e12, "RTX 4090"));
  EXPECT_THAT(machine.gpus.at(1), testing::FieldsAre(1024, std::nullopt, false, std::nullopt, "3090"));
}

TEST(MachineFiles, NeedOnlyTheHostsMemory) {
  EXPECT_THAT(machine_of("host.memory = '8G'"),
              testing::FieldsAre(8 * kGiB, 8, std::nullopt, testing::IsEmpty(), 0, std::nullopt, "avx2", false));
  EXPECT_EQ(machine_of("host.memory = '8G'\n[gpu]\nmemory = '1G'").gpus.size(), 1);
}

TEST(MachineFiles, AUnifiedGpuHasTheHostsMemory) {
  for (const std::string gpu : {"", "gpu.name = 'GB10'"}) {
    EXPECT_EQ(machine_of("host = {memory = '8G', unified = true}\n" + gpu).gpus.at(0).memory, 8 * kGiB);
  }
}

TEST(MachineFiles, AMistakeIsNamedWithItsLine) {
  for (const auto& [line, cause] : {std::pair{"host.core = 4", "did you mean host.cores?"},
                                    {"gpus = []", "did you mean gpu?"},
                                    {"host.cores = 0", "host.cores is not a whole number"},
                                    {"host.cores = 2.5", "host.cores is not a whole number"},
                                    {"host.bandwidth = '0GB/s'", "host.bandwidth is not a rate"},
                                    {"gpu.memory = '50%'", "gpu.memory is not a size"},
                                    {"gpu.memory = 'auto'", "gpu.memory is not a size"},
                                    {"gpu.memory = -1", "gpu.memory is not a size"},
                                    {"gpu = [{link = '1GB/s'}]", "gpu.memory is missing"},
                                    {"gpu = {memory = 1, display = 'yes'}", "gpu.display is not true or false"},
                                    {"gpu = {memory = 1, name = ''}", "gpu.name is not a name"},
                                    {"gpu = {memory = 1, name = true}", "gpu.name is not a name"},
                                    {"host.isa = 'sse'", "host.isa is not one of"},
                                    {"gpu = [{}, {}]\nhost.unified = true", "only one GPU"},
                                    {"gpu = [8]", "gpu is not a section"},
                                    {"disk = '1TB'", "disk is not a section"},
                                    {"[disk", "machine.toml"}}) {
    const std::string text = std::string("host.memory = '8G'\n") + line;
    EXPECT_THAT([&] { machine_of(text); }, IsRefused("line 2", cause)) << line;
  }
  EXPECT_THAT([] { machine_of(""); }, IsRefused("host.memory is missing"));
}

}  // namespace
}  // namespace moraine::test::probe_test
