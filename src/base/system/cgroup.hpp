#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace anybatch {

/// The limits that a container puts on this process, by cgroups v1 or v2. A group is bound by those above it too.
class Cgroup {
 public:
  /// `root` is where /proc and /sys are.
  explicit Cgroup(const std::filesystem::path& root = "/");

  /// The CPU quota, rounded up. Nothing if there is none.
  std::optional<int> cpus() const;
  /// The memory limit, less what is in use now and cannot be reclaimed. Nothing if there is none.
  std::optional<std::int64_t> free_memory() const;

 private:
  std::vector<std::filesystem::path> cpu_groups_;
  std::vector<std::filesystem::path> memory_groups_;
};

/// What the system could give this process now without swapping, within its container's limit.
std::int64_t free_memory();

}  // namespace anybatch
