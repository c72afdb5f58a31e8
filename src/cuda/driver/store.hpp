#pragma once

#include <filesystem>
#include <mutex>
#include <optional>

#include "plan/backend.hpp"

namespace anybatch::cuda {

/// The suffix of a tuning result's key. Such an entry is data; all others are code.
constexpr std::string_view timing_suffix = ".timing";

/// Compiled kernels and tuning results: those that came with an engine file, and those in the user's cache folder.
/// Threads and processes may share it. A damaged entry counts as missing, and is written anew.
class Store {
 public:
  /// ANYBATCH_CACHE_DIR, else anybatch in the user's cache folder.
  static std::filesystem::path usual_folder();

  Store(KernelCache given, std::filesystem::path folder) : entries_(std::move(given)), folder_(std::move(folder)) {}

  std::optional<std::string> find(const std::string& key);
  void put(const std::string& key, const std::string& value);

  /// Marks an entry that was found or put as one for the engine file.
  void keep(const std::string& key);
  KernelCache kept() const;

 private:
  mutable std::mutex mutex_;
  KernelCache entries_;
  KernelCache kept_;
  std::filesystem::path folder_;
};

}  // namespace anybatch::cuda
