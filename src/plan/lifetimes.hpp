#pragma once

#include "plan/plan.hpp"

namespace anybatch {

/// When each scratch buffer of a plan is in use, which is the same at all sizes.
class Lifetimes {
 public:
  /// `longest_joint` is that of the Target.
  Lifetimes(const Plan& plan, std::size_t longest_joint);

  /// Assigns arena offsets so that buffers with disjoint lifetimes share memory. Gives the size of the arena.
  int64_t place(std::vector<Buffer>& buffers) const;

 private:
  struct Event {
    int buffer;
    bool begins;
  };

  std::vector<Event> events_;  ///< In the order of the kernels.
};

}  // namespace anybatch
