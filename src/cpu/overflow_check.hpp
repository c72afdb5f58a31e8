#pragma once

#include "cpu/routine.hpp"

namespace anybatch::cpu {

/// Searches what a kernel has just stored, while it is in cache, for values that are infinite in f16.
class OverflowCheck {
 public:
  explicit OverflowCheck(const LoopNest& nest);

  /// Notes the check in `failed`, which counts the samples of the run, where no earlier one has failed.
  void run(const SampleRange& range, std::span<std::optional<int>> failed) const;

 private:
  bool overflows(const float* results, std::size_t loop) const;

  int number_;
  LoopNest stores_;  ///< The loops along which the kernel's store moves.
};

}  // namespace anybatch::cpu
