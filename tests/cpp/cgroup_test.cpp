#include "base/system/cgroup.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>

namespace anybatch {
namespace {

namespace fs = std::filesystem;

class Container : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }

  Cgroup with(const std::map<std::string, std::string>& files) const {
    for (const auto& [name, text] : files) {
      fs::create_directories((root_ / name).parent_path());
      std::ofstream(root_ / name) << text << '\n';
    }
    return Cgroup(root_);
  }

  Cgroup version_2(const std::string& group, std::map<std::string, std::string> files) const {
    files["proc/self/cgroup"] = "0::" + group;
    files["proc/self/mountinfo"] =
        "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "30 20 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";
    return with(files);
  }

  /// Only the container's own group is mounted, as Docker does it.
  Cgroup version_1(std::map<std::string, std::string> files) const {
    files["proc/self/cgroup"] = "5:cpuset:/\n4:memory:/docker/1f/job\n3:cpu,cpuacct:/docker/1f\n0::/";
    files["proc/self/mountinfo"] =
        "31 30 0:27 / /cg/cpuset ro - cgroup cgroup rw,cpuset\n"
        "32 30 0:28 /docker/1f /cg/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
        "33 30 0:29 /docker/1f /cg/memory ro - cgroup cgroup rw,memory\n"
        "34 30 0:30 / /cg/unified ro - cgroup2 cgroup2 rw";
    return with(files);
  }

 private:
  fs::path root_ = fs::path(testing::TempDir()) / ("anybatch-cgroup-" + std::to_string(getpid()));
};

TEST_F(Container, HasNoLimitsUnlessItIsGivenSome) {
  for (const Cgroup& group : {with({}), version_2("/", {{"cg/cpu.max", "max 100000"}, {"cg/memory.max", "max"}})}) {
    EXPECT_EQ(group.cpus(), std::nullopt);
    EXPECT_EQ(group.free_memory(), std::nullopt);
  }
}

TEST_F(Container, Version1SpellsNoLimitAsANumber) {
  const Cgroup group = version_1({{"cg/cpu,cpuacct/cpu.cfs_quota_us", "-1"},
                                  {"cg/cpu,cpuacct/cpu.cfs_period_us", "100000"},
                                  {"cg/memory/memory.limit_in_bytes", "9223372036854771712"},
                                  {"cg/memory/memory.usage_in_bytes", "100"}});
  EXPECT_EQ(group.cpus(), std::nullopt);
  EXPECT_EQ(group.free_memory(), std::nullopt);
}

TEST_F(Container, PageCacheCountsAsFreeButSharedMemoryDoesNot) {
  const Cgroup group = version_2("/", {{"cg/cpu.max", "250000 100000"},
                                       {"cg/memory.max", "1000"},
                                       {"cg/memory.current", "900"},
                                       {"cg/memory.stat", "file 550\nshmem 50\ninactive_file 300\nactive_file 200"}});
  EXPECT_EQ(group.cpus(), 3);
  EXPECT_EQ(group.free_memory(), 600);
}

TEST_F(Container, TheTightestOfNestedGroupsBinds) {
  const Cgroup group = version_2("/pod/app", {{"cg/pod/cpu.max", "10000 100000"},
                                              {"cg/pod/app/cpu.max", "400000 100000"},
                                              {"cg/pod/memory.max", "5000"},
                                              {"cg/pod/memory.current", "4700"},
                                              {"cg/pod/app/memory.max", "max"},
                                              {"cg/pod/app/memory.high", "1000"},
                                              {"cg/pod/app/memory.current", "100"},
                                              {"cg/other/memory.max", "1"}});
  EXPECT_EQ(group.cpus(), 1);
  EXPECT_EQ(group.free_memory(), 300);
  with({{"cg/pod/memory.current", "100"}});
  EXPECT_EQ(group.free_memory(), 900);
  with({{"cg/pod/app/memory.current", "1200"}});
  EXPECT_EQ(group.free_memory(), 0);
}

TEST_F(Container, Version1HasAFolderForEachController) {
  const Cgroup group = version_1({{"cg/cpu,cpuacct/cpu.cfs_quota_us", "100000"},
                                  {"cg/cpu,cpuacct/cpu.cfs_period_us", "50000"},
                                  {"cg/memory/job/memory.limit_in_bytes", "2000"},
                                  {"cg/memory/job/memory.usage_in_bytes", "700"},
                                  {"cg/memory/job/memory.stat", "inactive_file 1\ntotal_inactive_file 200"}});
  EXPECT_EQ(group.cpus(), 2);
  EXPECT_EQ(group.free_memory(), 1500);
  with({{"cg/memory/memory.usage_in_bytes", "800"}, {"cg/memory/memory.stat", "hierarchical_memory_limit 1000"}});
  EXPECT_EQ(group.free_memory(), 200);
}

}  // namespace
}  // namespace anybatch
