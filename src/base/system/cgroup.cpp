#include "base/system/cgroup.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>

namespace anybatch {
namespace fs = std::filesystem;
namespace {

using std::int64_t;

/// Version 1 spells "no limit" as a number near 2^63.
constexpr int64_t unlimited = int64_t{1} << 62;

bool lists(const std::string& names, const std::string& name) {
  return (',' + names + ',').find(',' + name + ',') != std::string::npos;
}

/// This process's group in the hierarchy that has `controller`. Version 2 has one hierarchy, which names none.
std::optional<fs::path> own_group(const fs::path& root, const std::string& controller) {
  std::ifstream lines(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, group)) {
    if (lists(controllers, controller)) return group;
  }
  return std::nullopt;
}

/// The folders of this process's group and of those above it, as far as they are mounted.
std::vector<fs::path> groups_of(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const bool unified = line.find(" - cgroup2 ") != std::string::npos;
    const bool separate = line.find(" - cgroup ") != std::string::npos;
    if (!unified && !(separate && lists(line.substr(line.rfind(' ') + 1), controller))) continue;
    std::string skipped;
    std::string top_group;
    std::string mount_point;
    std::istringstream(line) >> skipped >> skipped >> skipped >> top_group >> mount_point;
    const fs::path below = own_group(root, unified ? "" : controller).value_or("").lexically_relative(top_group);
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / fs::path(mount_point).relative_path());
    for (const fs::path& name : below) {
      if (name != ".") folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

/// Nothing for a file that is absent, or that says "max" or -1.
std::optional<int64_t> number_from(std::istream&& text) {
  int64_t number = 0;
  return text >> number && number >= 0 && number < unlimited ? std::optional(number) : std::nullopt;
}

std::optional<int64_t> number_in(const fs::path& file) { return number_from(std::ifstream(file)); }

std::optional<int64_t> statistic(const fs::path& group, const std::string& wanted) {
  std::ifstream lines(group / "memory.stat");
  for (std::string name, value; lines >> name >> value;) {
    if (name == wanted) return number_from(std::istringstream(value));
  }
  return std::nullopt;
}

template <class T>
std::optional<T> least(std::optional<T> a, std::optional<T> b) {
  return a && b ? std::min(a, b) : std::max(a, b);
}

std::optional<int> cpus_of(const fs::path& group) {
  int64_t quota = number_in(group / "cpu.cfs_quota_us").value_or(0);
  int64_t period = number_in(group / "cpu.cfs_period_us").value_or(0);
  if (period == 0) std::ifstream(group / "cpu.max") >> quota >> period;
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<int64_t>((quota + period - 1) / period, 1 << 16));
}

std::optional<int64_t> free_memory_of(const fs::path& group) {
  // Past memory.high a process is throttled. The hierarchical limit also tells of groups that are not mounted.
  const std::optional<int64_t> used_v1 = number_in(group / "memory.usage_in_bytes");
  const std::optional<int64_t> limit =
      used_v1 ? least(number_in(group / "memory.limit_in_bytes"), statistic(group, "hierarchical_memory_limit"))
              : least(number_in(group / "memory.max"), number_in(group / "memory.high"));
  if (!limit) return std::nullopt;
  int64_t used = used_v1 ? *used_v1 : number_in(group / "memory.current").value_or(0);
  for (const std::string cache : {"active_file", "inactive_file"}) {
    used -= statistic(group, used_v1 ? "total_" + cache : cache).value_or(0);
  }
  return *limit - std::clamp<int64_t>(used, 0, *limit);
}

int64_t free_on_machine() {
  std::ifstream figures("/proc/meminfo");
  std::string name;
  int64_t kilobytes = 0;
  while (figures >> name >> kilobytes) {
    if (name == "MemAvailable:") return kilobytes * 1024;
    figures.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

}  // namespace

Cgroup::Cgroup(const fs::path& root) : cpu_groups_(groups_of(root, "cpu")), memory_groups_(groups_of(root, "memory")) {}

std::optional<int> Cgroup::cpus() const {
  std::optional<int> cpus;
  for (const fs::path& group : cpu_groups_) cpus = least(cpus, cpus_of(group));
  return cpus;
}

std::optional<int64_t> Cgroup::free_memory() const {
  std::optional<int64_t> bytes;
  for (const fs::path& group : memory_groups_) bytes = least(bytes, free_memory_of(group));
  return bytes;
}

int64_t free_memory() {
  static const Cgroup container;
  // Reading the files takes longer than a small plan runs, and a loop whose state grows asks on every trip.
  thread_local std::chrono::steady_clock::time_point stale_at;
  thread_local int64_t bytes = 0;
  if (std::chrono::steady_clock::now() < stale_at) return bytes;
  bytes = free_on_machine();
  bytes = std::min(bytes, container.free_memory().value_or(bytes));
  stale_at = std::chrono::steady_clock::now() + std::chrono::milliseconds(10);
  return bytes;
}

}  // namespace anybatch
