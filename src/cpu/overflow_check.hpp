#pragma once

#include "cpu/routines/routine.hpp"

namespace anybatch::cpu {

/// Searches what a kernel has just stored, while it is in cache, for values that are infinite in f16.
class OverflowCheck {
 public:
  explicit OverflowCheck(const LoopNest& nest);

  /// `failed` is indexed by the sample's number in the run. Records this check there, unless an earlier one has failed.
  void run(const SampleRange& range, std::span<std::optional<int>> failed) const;

 private:
  bool overflows(const float* results, std::size_t loop) const;

  int number_;
  LoopNest stores_;  ///< The loops along which the kernel's store moves.
};

}  // namespace anybatch::cpu
