#pragma once

#include "plan/plan.hpp"

namespace anybatch {

/// When each scratch buffer of a plan is in use, which is the same at all sizes.
class Lifetimes {
 public:
  /// `longest_joint` is that of the Target. If kernels overlap, `last_beside` has the last that each may run with.
  Lifetimes(const Plan& plan, std::size_t longest_joint, std::span<const std::size_t> last_beside = {});

  /// Gives each scratch buffer that has any `bytes` an offset, so that those with disjoint lifetimes share memory.
  /// Returns the size of the arena.
  int64_t place(std::span<const int64_t> bytes, std::span<int64_t> offsets) const;
  /// The same for one sample, in the buffers themselves.
  int64_t place(std::vector<Buffer>& buffers) const;

 private:
  struct Event {
    int buffer;
    bool begins;
  };

  std::vector<Event> events_;  ///< In the order of the kernels.
};

}  // namespace anybatch
